"""Samples GRPO's completions from the distribution that `generate` would, with less work."""
