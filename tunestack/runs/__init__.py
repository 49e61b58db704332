"""Finds, follows, stops and fetches runs once they have been started."""
