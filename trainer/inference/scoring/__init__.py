"""Has a model answer the held-out rows, and scores its answers."""
