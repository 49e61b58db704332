"""Holds the commands, by subject. Each parses its arguments and has the work done elsewhere."""
