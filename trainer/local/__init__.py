"""Holds what the command line does with a model. No pod needs it, so the image leaves it out."""
