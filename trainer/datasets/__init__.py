"""Reads the user's data files as examples of one form, with no training library."""
