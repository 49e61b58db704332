"""Samples completions from the distribution that `generate` would, with less work."""
