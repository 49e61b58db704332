"""Sizes a stored model: from its config where the arithmetic is known, and otherwise from its files."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trainer.sizing.from_weights import shape_from_weights
from trainer.sizing.model_shape import ModelShape, UnknownShape, roughly, shape_of, stored_bits
from tunestack.plan.forecast.model_files import Header, ModelFiles

AT_ONCE = 16  # files, of which a large model has over a hundred
# The names under which quantisation packs several values into each integer.
PACKED = re.compile(r"(\.qweight|\.weight|\.weight_packed|_blocks)$")
INTEGER_BITS = {"U8": 8, "I8": 8, "I32": 32}


def measure(config: Mapping[str, Any], files: ModelFiles) -> tuple[ModelShape, int]:
    """Returns the model's shape, and the bytes of its files."""
    width = 2 if (config.get("dtype") or config.get("torch_dtype")) in ("bfloat16", "float16") else 4
    try:
        shape = shape_of(config)
    except UnknownShape as reason:
        return _from_files(config, files, width, reason)
    return shape, shape.parameters * width


def _from_files(
    config: Mapping[str, Any], files: ModelFiles, width: int, why: UnknownShape
) -> tuple[ModelShape, int]:
    names = _shards(files, "model.safetensors")
    with ThreadPoolExecutor(AT_ONCE) as pool:
        headers = list(pool.map(files.header, names))
    if None in headers and len(names) > 1:
        raise UnknownShape(f"{names[headers.index(None)]} is missing")
    tensors = {key: tensor for header in headers for key, tensor in (header or {}).items()}
    stored = sum(end - start for start, end in (tensor["data_offsets"] for tensor in tensors.values()))
    if tensors:
        bits = stored_bits(config) or 4  # MXFP4's, which are unpacked when they load
        weights = dict(_unpacked(key, tensor, bits) for key, tensor in tensors.items())
        with suppress(UnknownShape):
            return shape_from_weights(config, weights), stored
        return roughly(config, sum(map(math.prod, weights.values()))), stored
    if stored := sum(files.size(name) or 0 for name in _shards(files, "pytorch_model.bin")):
        return replace(roughly(config, stored // width), stored_bits=None), stored
    raise UnknownShape(f"{why}, and it has no weights to count")


def _shards(files: ModelFiles, single: str) -> list[str]:
    index = files.file(f"{single}.index.json")
    return sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index else [single]


def _unpacked(key: str, tensor: Header, bits: int) -> tuple[str, Sequence[int]]:
    sizes = [int(size) for size in tensor["shape"]]
    if tensor["dtype"] not in INTEGER_BITS or not PACKED.search(key) or len(sizes) < 2:
        return key, sizes
    each = INTEGER_BITS[tensor["dtype"]] // bits
    if key.endswith("_blocks"):
        return key.removesuffix("_blocks"), [*sizes, each]
    rows, columns = sizes[0], math.prod(sizes[1:])
    if columns == 1:  # bitsandbytes keeps no shape here, so the matrix is taken to be about square
        columns = math.gcd(rows, 2 ** (rows.bit_length() // 2))
        rows //= columns
    unpacked = [columns, rows * each] if "qweight" in key else [rows, columns * each]
    return PACKED.sub(".weight", key), unpacked
