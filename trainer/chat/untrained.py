"""Finds an end-of-turn token that a base model has in its vocabulary, but was never trained to produce."""

import json
import struct
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from huggingface_hub import HfFileSystem, try_to_load_from_cache
from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase
from transformers.utils.hub import cached_file

from trainer.errors import BadInput
from trainer.runs.folder import ADAPTER_CONFIG
from trainer.sources.locations import ModelSource, resolve_model

# The last two are those of a model with tied embeddings.
OUTPUT_LAYERS = "lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight"
NUMBER_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
NEIGHBOURS = 8
ALIKE = 0.98


def learnable_stop(source: ModelSource, tokenizer: PreTrainedTokenizerBase, token: str) -> str:
    """Returns `token`, or the model's own EOS if `token` is untrained.

    Tokens that never occur in training all get the same gradient, so their rows of the output layer end up
    alike, and no hidden state makes one likelier than the others. Only those few rows are read.
    """
    token_id = tokenizer.get_added_vocab()[token]
    listed = json_of(source, "generation_config.json").get("eos_token_id")
    listed = json_of(source, "config.json").get("eos_token_id") if listed is None else listed
    stops = [listed] if isinstance(listed, int) else listed or []
    if token_id in stops or (token == tokenizer.eos_token and not stops):
        return token
    first = max(0, token_id - NEIGHBOURS)
    rows = _output_rows(source, first, token_id + NEIGHBOURS + 1)
    if rows is None or token_id - first >= len(rows):
        return token
    lengths = np.linalg.norm(rows, axis=1)
    directions = rows / np.maximum(lengths, 1e-12)[:, None]
    alike = directions @ directions[token_id - first] > ALIKE
    if alike.sum() == 1 and lengths[token_id - first] > 1e-3 * lengths.max():  # like none but itself
        return token
    return str(
        tokenizer.eos_token if token != tokenizer.eos_token else tokenizer.convert_ids_to_tokens(stops[0])
    )


def json_of(source: ModelSource, name: str) -> dict[str, Any]:
    path = cached_file(
        source.path, name, revision=source.revision, _raise_exceptions_for_missing_entries=False
    )
    return dict(json.loads(Path(path).read_bytes())) if path else {}


def config_of(source: ModelSource) -> dict[str, Any]:
    """Returns the config.json of the model or of an adapter's base, or {} if that is out of reach."""
    adapter = json_of(source, ADAPTER_CONFIG)
    if base := adapter.get("base_model_name_or_path"):
        with suppress(BadInput):
            source = resolve_model(base, adapter.get("revision"))
    return json_of(source, "config.json")


def _open(source: ModelSource, name: str) -> IO[bytes]:
    if source.revision is None:
        return Path(source.path, name).open("rb")
    if isinstance(cached := try_to_load_from_cache(source.path, name, revision=source.revision), str):
        return Path(cached).open("rb")
    remote: IO[bytes] = HfFileSystem().open(f"{source.path}@{source.revision}/{name}", "rb", block_size=2**18)
    return remote


def _output_layer(names: dict[str, Any]) -> str | None:
    return next((name for layer in OUTPUT_LAYERS for name in names if name.endswith(layer)), None)


def _output_rows(source: ModelSource, first: int, last: int) -> NDArray[np.float32] | None:
    shards = json_of(source, "model.safetensors.index.json").get("weight_map", {})
    try:
        file = _open(source, shards.get(_output_layer(shards), "model.safetensors"))
    except FileNotFoundError:  # an adapter, whose template is settled already, or weights in another format
        return None
    with file:
        (header_size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(header_size))
        layer = header.get(_output_layer(header))
        if layer is None or layer["dtype"] not in NUMBER_TYPES:
            return None
        number, (height, width) = np.dtype(NUMBER_TYPES[layer["dtype"]]), layer["shape"]
        file.seek(8 + header_size + layer["data_offsets"][0] + first * width * number.itemsize)
        rows = np.frombuffer(file.read(max(0, min(last, height) - first) * width * number.itemsize), number)
    if layer["dtype"] == "BF16":  # the upper half of a float32
        rows = (rows.astype(np.uint32) << 16).view(np.float32)
    return rows.astype(np.float32).reshape(-1, width)
