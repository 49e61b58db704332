"""Environments and experiments: their types, their loading, and the machine catalog."""
