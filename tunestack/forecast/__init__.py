"""What a run will need, take and cost, from its model's config.json and its data: no weights, no torch."""
