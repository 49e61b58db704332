"""Goes once nothing imports it."""

from trainer.storage.client import download as download
