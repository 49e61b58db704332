"""A recipe's rows, prepared once on each node and shared by its ranks."""

from __future__ import annotations

import hashlib
import json
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset
from filelock import FileLock
from numpy.typing import NDArray

from trainer.data.encoding import Encoder, has_stand_in_template
from trainer.data.writing import Counts, RowWriter
from trainer.errors import BadInput, Problem
from trainer.recipe import Recipe
from trainer.records.files import DataFile, data_files
from trainer.sources import scratch

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Counts", "Prepared", "prepare"]


@dataclass(frozen=True)
class Prepared:
    train: Dataset
    eval: Dataset | None
    fingerprint: str
    """Of the rows and their split: the same wherever, and from whatever files, they were made."""
    counts: Counts
    """Of `data.train`, before any rows were held out."""
    eval_counts: Counts | None
    """Of `data.eval`."""

    def summary(self) -> list[str]:
        lines = [
            f"{len(self.train):,} row{'s' * (len(self.train) > 1)} to train on"
            + (f", {len(self.eval):,} to evaluate on" if self.eval else "")
        ]
        for key, counts in (("data.train", self.counts), ("data.eval", self.eval_counts or Counts())):
            if counts.cut:
                lines.append(f"{key}: {counts.cut:,} of {counts.read:,} rows cut to train.max_length")
            lines += [
                f"{key}: {n:,} of {counts.read:,} rows dropped for {why} (first: {counts.first_dropped[why]})"
                for why, n in counts.dropped.items()
            ]
        return lines


def prepare(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, cache: Path | None = None) -> Prepared:
    """The rows in file order. A stand-in template that no row used is taken off the tokenizer again."""
    files = _files(recipe)
    folder = (cache or scratch() / "data") / _cache_key(recipe, tokenizer, files)
    folder.mkdir(parents=True, exist_ok=True)
    done = folder / "prepared.json"
    with FileLock(folder / "lock"):
        if not done.exists():
            done.with_suffix(".part").write_text(json.dumps(_write(recipe, tokenizer, files, folder)))
            done.with_suffix(".part").rename(done)
    facts = json.loads(done.read_text())
    if not facts["templated"] and has_stand_in_template(tokenizer):
        tokenizer.chat_template = None

    rows = {key: Dataset.from_file(str(folder / f"{key}.arrow")) for key in files}
    if recipe.data.eval_fraction:
        held_out = np.load(folder / "held_out.npy")
        rows = {
            key: rows["train"].select(np.flatnonzero(chosen), keep_in_memory=True)
            for key, chosen in (("train", ~held_out), ("eval", held_out))
        }
    if recipe.task == "grpo":
        rows = {key: each.with_transform(partial(_unpacked, facts["columns"])) for key, each in rows.items()}
    counts = {key: Counts(**each) for key, each in facts["counts"].items()}
    return Prepared(
        rows["train"], rows.get("eval"), facts["fingerprint"], counts["train"], counts.get("eval")
    )


def _files(recipe: Recipe) -> dict[str, list[DataFile]]:
    files: dict[str, list[DataFile]] = {}
    problems: list[Problem] = []
    for key, location in recipe.data.locations():
        try:
            if key in ("train", "eval"):
                files.setdefault(key, []).extend(data_files(location, key))
        except BadInput as error:
            problems += error.problems
    if problems:
        raise BadInput(*problems)
    return files


def _cache_key(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, files: dict[str, list[DataFile]]) -> str:
    package = Path(__file__).parents[1]
    folders = "chat", "data", "records"
    code = [path.read_bytes() for name in folders for path in sorted((package / name).glob("*.py"))]
    states = [(key, file, file.path.stat()) for key, each in files.items() for file in each]
    parts = (
        code,
        (recipe.task, recipe.train.max_length, recipe.data),
        [(key, file, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for key, file, state in states],
        (tokenizer.chat_template, tokenizer.special_tokens_map),
        _vocabulary(tokenizer),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> Any:
    if not tokenizer.is_fast:
        return sorted(tokenizer.get_vocab().items())
    tokenizer.backend_tokenizer.no_truncation()  # a tokenizer.json may have been saved with either turned on
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer.to_str()


def _write(
    recipe: Recipe, tokenizer: PreTrainedTokenizerBase, files: dict[str, list[DataFile]], folder: Path
) -> dict[str, Any]:
    encoder = Encoder(tokenizer, recipe.task, recipe.train.max_length)
    writers = {key: RowWriter(recipe, key, encoder) for key in files}
    for key, writer in writers.items():
        writer.write(files[key], folder / f"{key}.arrow")
    if problems := [problem for writer in writers.values() for problem in writer.problems]:
        raise BadInput(*problems)
    digest = hashlib.sha256(b"".join(writer.digest.digest() for writer in writers.values()))
    if recipe.data.eval_fraction:
        held_out = _held_out(np.array(writers["train"].positions, np.uint64), recipe.data.eval_fraction)
        np.save(folder / "held_out.npy", held_out)
        digest.update(held_out.tobytes())
    return {
        "fingerprint": digest.hexdigest()[:16],
        "counts": {key: asdict(writer.counts) for key, writer in writers.items()},
        "columns": list({name: None for writer in writers.values() for name in writer.columns}),
        "templated": "templated" in encoder.forms,
    }


def _held_out(positions: NDArray[np.uint64], fraction: float) -> NDArray[np.bool_]:
    """Chosen by a hash of each row's place, so that runs with other seeds are evaluated on the same rows."""
    if len(positions) < 2:
        raise BadInput(
            Problem("there is only one row, so none can be held out; remove it", "data.eval_fraction")
        )
    positions = positions * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):  # SplitMix64
        positions = (positions ^ (positions >> np.uint64(shift))) * np.uint64(factor)
    count = min(max(1, round(fraction * len(positions))), len(positions) - 1)
    held_out = np.zeros(len(positions), np.bool_)
    held_out[np.argpartition(positions, count)[:count]] = True
    return held_out


def _unpacked(columns: list[str], batch: dict[str, list[str]]) -> dict[str, list[Any]]:
    rows = [json.loads(text) for text in batch["json"]]
    return {name: [row.get(name) for row in rows] for name in columns}
