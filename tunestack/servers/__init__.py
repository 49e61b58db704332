"""Observes an environment's servers, reads their output, and talks to them."""
