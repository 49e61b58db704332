"""Takes a finished run's model to an environment's storage, and pins it in that environment's file."""
