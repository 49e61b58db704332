"""Builds the servers of an environment's `serve` block, and works out what they take of its pools."""
