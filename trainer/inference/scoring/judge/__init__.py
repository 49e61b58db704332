"""Asks the model of `eval.judge` about answers. Nothing here imports torch."""
