"""Holds what runs in a server's pod beside the engine, and what starts the engine on a CPU."""
