"""Writes a model's card, without torch."""
