"""Exports a run for llama.cpp and Ollama, and holds the file against the trained model."""
