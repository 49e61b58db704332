"""Has a model answer prompts, and scores its answers."""
