"""Reads a model's small files and its weights' headers from a folder, the hub or a bucket."""

import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol, TypeVar

from stacks.cloud.errors import CloudError
from trainer.errors import BadInput
from trainer.location import BucketPath
from trainer.runs.folder import read_json, write_json
from trainer.runs.time_limit import within
from trainer.sizing.from_weights import shape_from_weights
from trainer.sizing.model_shape import ModelShape, UnknownShape, roughly, shape_of, stored_bits
from trainer.sources.hub import hub_errors

T = TypeVar("T")
Header = dict[str, Any]
"""For each tensor, its `dtype`, `shape` and `data_offsets`."""

ANSWER_SECONDS = 4
DOWNLOAD_SECONDS = 20
HEADER_BYTES = 10**8  # the format's limit


class NoForecast(Exception):
    """The reason why a run can't be forecast."""


class ModelFiles(Protocol):
    """A stored model's files, read without its weights. Each method returns None for a missing one."""

    def file(self, name: str) -> Path | None: ...
    def header(self, name: str) -> Header | None: ...
    def size(self, name: str) -> int | None: ...


class RemoteService:
    """The hub or Google as a remote service, which isn't asked again once it has failed to answer."""

    def __init__(self, name: str, offline: bool) -> None:
        self.name, self.why_offline = name, f"{name} isn't asked offline" if offline else ""

    def ask(self, seconds: float, work: Callable[[], T], missing: str) -> T:
        """`missing` begins the reason, if there is no answer."""
        try:
            if not self.why_offline:
                return within(seconds, work)
        except BadInput as refusal:
            raise NoForecast(refusal.problems[0].message) from None
        except CloudError as refusal:
            if refusal.status:
                raise NoForecast(str(refusal)) from None
            self.why_offline = f"{self.name} can't be reached"
        except ValueError:  # The file is at fault.
            raise
        except Exception as error:  # whatever its HTTP library raises
            self.why_offline = f"{self.name} can't be reached ({type(error).__name__})"
        raise NoForecast(f"{missing}, and {self.why_offline}")


@dataclass(frozen=True)
class FolderModelFiles:
    """A model's files in a local folder."""

    path: Path

    def file(self, name: str) -> Path | None:
        return file if (file := self.path / name).is_file() else None

    def header(self, name: str) -> Header | None:
        if not (path := self.file(name)):
            return None
        with path.open("rb") as file:
            return _header(lambda _, count: file.read(count))

    def size(self, name: str) -> int | None:
        return file.stat().st_size if (file := self.file(name)) else None


class HubModelFiles:
    """A model's files on the hub. What is read stays in the hub's cache, for an offline forecast."""

    def __init__(self, model: str, hub_id: str, revision: str | None, service: RemoteService) -> None:
        self.model, self.service = model, service
        self.id, self.revision, self.commit = hub_id, revision, ""

    def file(self, name: str) -> Path | None:
        import huggingface_hub as hub
        from huggingface_hub.utils.tqdm import disable_progress_bars

        try:
            with hub_errors("model", self.model):
                found = hub.try_to_load_from_cache(self.id, name, revision=self.revision)
        except BadInput as refusal:
            raise NoForecast(refusal.problems[0].message) from None
        if found is None:
            self.size(name)  # one try: a download would retry for half a minute
            with disable_progress_bars():
                found = self._ask(lambda: hub.hf_hub_download(self.id, name, revision=self.revision))
        if not isinstance(found, str):
            return None
        self.commit = Path(found).parent.name
        return Path(found)

    def header(self, name: str) -> Header | None:
        import huggingface_hub as hub

        def fetch() -> Header:
            try:
                found = hub.parse_safetensors_file_metadata(self.id, name, revision=self.commit)
            except hub.errors.SafetensorsParsingError as error:
                raise ValueError(error) from None
            return {key: vars(tensor) for key, tensor in found.tensors.items()}

        if isinstance(whole := hub.try_to_load_from_cache(self.id, name, revision=self.commit), str):
            return FolderModelFiles(Path(whole).parent).header(Path(whole).name)
        kept = hub.cached_assets_path("tunestack", self.id, self.commit) / f"{Path(name).name}.json"
        if not (header := read_json(kept)) and (header := self._ask(fetch)):
            write_json(kept, header)
        return header

    def size(self, name: str) -> int | None:
        import huggingface_hub as hub

        def fetch() -> int | None:
            url = hub.hf_hub_url(self.id, name, revision=self.revision)
            return hub.get_hf_file_metadata(url, timeout=ANSWER_SECONDS).size

        return self._ask(fetch, ANSWER_SECONDS)

    def _ask(self, work: Callable[[], T], seconds: float = DOWNLOAD_SECONDS) -> T | None:
        from huggingface_hub.errors import RemoteEntryNotFoundError

        def explained() -> T | None:
            with hub_errors("model", self.model), suppress(RemoteEntryNotFoundError):
                return work()
            return None

        return self.service.ask(seconds, explained, f"'{self.model}' isn't in the hub's local cache")


class BucketModelFiles:
    """A model's files in a Cloud Storage bucket."""

    def __init__(self, location: BucketPath, service: RemoteService) -> None:
        self.url, self.service, self.copies = location.text, service, TemporaryDirectory()
        self.bucket, self.folder = location.bucket, location.name

    def file(self, name: str) -> Path | None:
        if (content := self._ask(name, lambda blob, limits: blob.download_as_bytes(**limits))) is None:
            return None
        (copy := Path(self.copies.name, name)).write_bytes(content)
        return copy

    def header(self, name: str) -> Header | None:
        def fetch(blob: Any, limits: dict[str, Any]) -> Header:
            return _header(lambda at, count: blob.download_as_bytes(start=at, end=at + count - 1, **limits))

        return self._ask(name, fetch)

    def size(self, name: str) -> int | None:
        return self._ask(name, lambda blob, _: int(blob.size))

    def _ask(self, name: str, work: Callable[[Any, dict[str, Any]], T]) -> T | None:
        def explained() -> T | None:
            from stacks.cloud import buckets
            from trainer.storage.client import PROMPTLY

            with buckets.translate_errors(self.bucket, "roles/storage.objectViewer"):
                blob = buckets.bucket(self.bucket).get_blob(f"{self.folder}/{name}".lstrip("/"), **PROMPTLY)
                return work(blob, PROMPTLY) if blob else None

        return self.service.ask(DOWNLOAD_SECONDS, explained, f"{self.url} is in a bucket")


def _header(read: Callable[[int, int], bytes]) -> Header:
    """`read` is given the start and the length of each part of a safetensors file, in order."""
    if not 0 < (length := int.from_bytes(read(0, 8), "little")) <= HEADER_BYTES:
        raise ValueError("it is no safetensors file")
    return {key: tensor for key, tensor in json.loads(read(8, length)).items() if key != "__metadata__"}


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
