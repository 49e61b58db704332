"""Runs `task: generate`, in which a model answers prompts and nothing is trained."""
