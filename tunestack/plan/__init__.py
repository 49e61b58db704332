"""Tells what a deploy would do before it is paid for: the forecast, the preflight checks and the review."""
