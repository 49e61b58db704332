"""Reports a run: its progress, its trackers, its sample answers and its result."""
