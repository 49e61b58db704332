"""Fetches a hub model's weights through the environment's bucket, before transformers asks for them."""

import json
import os
from pathlib import Path

from huggingface_hub import HfApi, hf_hub_download

from trainer import variables
from trainer.sources import hub_cache
from trainer.sources.locations import ModelSource

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in the order in which transformers prefers them


def fetch_weights(source: ModelSource) -> None:
    if not (source.revision and os.environ.get(variables.HUB_CACHE_URL)):
        return
    exists = HfApi().file_exists
    for single in WEIGHTS:
        if exists(source.path, single, revision=source.revision):
            hub_cache.fetch(source.path, source.revision, [single])
            return
        if exists(source.path, f"{single}.index.json", revision=source.revision):
            index = Path(hf_hub_download(source.path, f"{single}.index.json", revision=source.revision))
            shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
            hub_cache.fetch(source.path, source.revision, shards)
            return
