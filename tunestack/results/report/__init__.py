"""Builds one HTML page that compares runs."""
