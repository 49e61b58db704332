"""A data set on the hub, as an experiment names it."""

from urllib.parse import urlencode


def hub_location(path: str, config: str | None, split: str, key: str = "train") -> str:
    """What is the default anyway is left out."""
    options = {
        "config": config != "default" and config,
        "split": (split, key) != ("train", "train") and split,
    }
    query = urlencode({name: value for name, value in options.items() if value})
    return f"hf://{path}?{query}" if query else f"hf://{path}"
