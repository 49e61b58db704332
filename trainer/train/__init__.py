"""Runs the training: its inputs, its loop with evaluation and checkpoints, resuming, and its result."""
