"""TRL's trainers, made independent of the hardware: a file for each task."""
