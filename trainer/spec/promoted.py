"""Defines a promoted model: its folder in an environment's storage, its record, and the pin that names it.

The record holds no row's text, since it is also committed to the workspace and shown in reviews.
"""

import hashlib
import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, StringConstraints

from trainer.spec.section import Count, Section

PROMOTED = "promoted"  # holds a folder for each model, named by its digest: in the bucket, or on the claim
MODEL_JSON = "model.json"  # in that folder: the record, which is written last
CHECK_JSON = "check.json"  # the requests by which a replica is checked, with the run's answers
RUN, BASE, MERGED = "run", "base", "merged"  # the run's folder, an adapter's base, and the two as one
DIGEST_LENGTH = 12
RUN_ID = r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}/[0-9a-f]{1,64}"
DIGEST = rf"[0-9a-f]{{{DIGEST_LENGTH}}}"
PIN = rf"{RUN_ID}@{DIGEST}"
WIDTHS = {"fp32": 4, "bf16": 2, "fp16": 2}

# No part is empty or begins with a dot, so the name can't lead out of the folder.
FileName = Annotated[str, StringConstraints(pattern=r"^[^./][^/]*(/[^./][^/]*)*$")]


class Checksum(Section):
    """A file's size and hash."""

    bytes: int
    sha256: str

    @classmethod
    def of(cls, path: Path) -> "Checksum":
        with path.open("rb") as file:
            return cls(bytes=path.stat().st_size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


class ModelSize(Section):
    """The dimensions that decide whether a model fits a replica."""

    parameters: Annotated[int, Field(gt=0, le=10**15)]
    cached_values: Count
    """Of the keys and values of one token, in all layers."""
    heads: Count
    key_heads: Count
    positions: Annotated[int, Field(gt=0)]
    longest: Count
    """The tokens of the longest request of its check, with the answer."""


class AdapterOnBase(Section):
    """An adapter that vLLM applies to its base model as it serves."""

    rank: Count
    hub_id: str | None = None
    """Of the base. Without it, that is in the model's folder."""
    revision: str | None = None


class Benchmark(Section):
    """A benchmark's figure before training and after, and whether it fell beyond noise."""

    before: float
    after: float
    finding: Literal["better", "worse", "within noise"]


class PromotedModel(Section):
    """The record of a promoted model: its files, how an engine loads them, and what the run measured."""

    format: Literal[1]
    run: Annotated[str, StringConstraints(pattern=f"^{RUN_ID}$")]
    weights: str
    """A digest of the run's `model/`, which is equal for two promotions of one result."""
    served: Literal["run/model", "merged"]
    adapter: AdapterOnBase | None = None
    precision: Literal["bf16", "fp16", "fp32"]
    takes_fp16: bool = True
    trust_remote_code: bool = False
    template_arguments: dict[str, Any] = Field(default_factory=dict)
    parsers: tuple[str, ...] = ()
    """vLLM's arguments that tell reasoning and tool calls from text."""
    is_chat: bool = True
    size: ModelSize
    verdict: str | None = None
    """Of the run, against its start."""
    scores: dict[str, float] = Field(default_factory=dict)
    scored_rows: int = 0
    benchmarks: dict[str, Benchmark] = Field(default_factory=dict)
    checked_answers: Count
    """How many of the run's answers a replica must match."""
    files: dict[FileName, Checksum] = Field(default_factory=dict)

    def as_json(self) -> dict[str, Any]:
        """Leaves out the keys at their default, so that a later release's keys change no digest."""
        return self.model_dump(mode="json", exclude_defaults=True)

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.as_json(), sort_keys=True).encode()).hexdigest()[:DIGEST_LENGTH]

    @property
    def pin(self) -> str:
        return f"{self.run}@{self.digest}"

    @property
    def loaded(self) -> dict[str, Checksum]:
        """The files that a replica reads."""
        with_base = self.adapter and not self.adapter.hub_id
        folders = f"{self.served}/", *([f"{BASE}/"] if with_base else [])
        return {name: each for name, each in self.files.items() if name.startswith((*folders, CHECK_JSON))}


def digest_in(pin: str) -> str:
    return pin.rpartition("@")[2]


def promoted_path(pin: str) -> str:
    """Returns the folder of a pin's model, or of a digest's, relative to the bucket or the claim."""
    return f"{PROMOTED}/{digest_in(pin)}"
