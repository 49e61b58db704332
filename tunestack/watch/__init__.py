"""Runs once they have been started: finding them, following them, stopping them, and bringing them home."""
