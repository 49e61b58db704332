"""Forecasts a run's memory, time and cost from its model's config and its data, without weights or torch."""
