"""Prepares a recipe's training and held-out rows once on each node, and caches them for its ranks."""

from __future__ import annotations

import hashlib
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cache as memoized
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from datasets import Dataset
from filelock import FileLock

from trainer.data import selection
from trainer.data.encoding import Encoder, has_stand_in_template
from trainer.data.eyes import Eyes, HasImages, stored_state
from trainer.data.questions import Question, question_count, read_questions
from trainer.data.writing import RowWriter
from trainer.errors import BadInput, Problem
from trainer.recipe import Recipe
from trainer.recipe.images import Images
from trainer.records import reading
from trainer.records.files import DataFile, listing
from trainer.records.reader import Counts, note_lines
from trainer.records.rows import counted, listed
from trainer.sources.cache import scratch
from trainer.sources.locations import ModelSource, resolve_model

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["Counts", "Prepared", "prepare"]

BLIND_FIX = "name a model with a vision tower and its processor files, or leave the images out"
MOST_PASSED_OVER = 100  # that are named for one reason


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
    passed_over: dict[str, dict[str, str]] = field(default_factory=dict)
    """For `train` and `eval`, the files in their folders that weren't read, each with the reason."""
    shares: list[tuple[str, int]] = field(default_factory=list)
    """Each entry of `data.train`, with its rows in an epoch."""
    overlap: int = 0
    """How many held-out rows are also trained on."""
    questions: list[Question] = field(default_factory=list)
    """The held-out rows that the model answers."""
    eyes: Eyes | None = None
    """What turns the rows' images into the model's inputs, if they have any."""

    def inventory(self) -> list[str]:
        """Returns a line for each file, read or not, and for each source's share."""
        lines = []
        for key, counts in (("train", self.counts), ("eval", self.eval_counts or Counts())):
            for name, rows in counts.files.items():
                note = f" ({counts.file_notes[name]})" if name in counts.file_notes else ""
                lines.append(
                    f"{name}: {counted(rows, 'row')}{' to evaluate on' if key == 'eval' else ''}{note}"
                )
            reasons: dict[str, list[str]] = {}
            for name, why in self.passed_over.get(key, {}).items():
                reasons.setdefault(why, []).append(name)
            for why, names in reasons.items():
                further = (
                    [counted(len(names) - MOST_PASSED_OVER, "more file")] if names[MOST_PASSED_OVER:] else []
                )
                lines += [f"{name}: passed over, as {why}" for name in names[:MOST_PASSED_OVER] + further]
            if counts.unused:
                lines.append(f"data.{key}: not used: {listed(counts.unused)}")
        for path, rows in self.shares if len(self.shares) > 1 or self._resampled else ():
            lines.append(f"{path}: {rows / len(self.train):.1%} of an epoch, {counted(rows, 'row')}")
        return [*lines, f"the rows' fingerprint is {self.fingerprint}"]

    @property
    def _resampled(self) -> bool:
        held_out = len(self.eval) if self.eval and not self.eval_counts else 0
        return len(self.train) + held_out != self.counts.read - sum(self.counts.dropped.values())

    def summary(self) -> list[str]:
        lines = [
            f"{counted(len(self.train), 'row')} to train on"
            + (f", {len(self.eval):,} to evaluate on" if self.eval else "")
        ]
        for key, counts in (("data.train", self.counts), ("data.eval", self.eval_counts or Counts())):
            if counts.read and "label" in self.train.column_names:
                good = counts.read - sum(counts.dropped.values()) - counts.bad
                lines.append(f"{key}: {counted(good, 'answer')} marked good, {counts.bad:,} bad")
            if counts.images:
                lines.append(f"{key}: {counted(counts.images, 'image')}")
            if counts.cut:
                lines.append(f"{key}: {counts.cut:,} of {counts.read:,} rows cut to train.max_length")
            lines += [
                f"{key}: {n:,} of {counts.read:,} rows dropped for {why} (first: {counts.first_dropped[why]})"
                for why, n in counts.dropped.items()
            ]
            lines += [f"warning: {line}" for line in note_lines(key, counts)]
        if self.eval and self.overlap:
            lines.append(
                f"{self.overlap:,} of {len(self.eval):,} held-out rows are also trained on, "
                "so the evaluation flatters the model"
            )
        return lines


def prepare(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    cache: Path | None = None,
    processors: Sequence[ModelSource] | None = None,
) -> Prepared:
    """Returns the rows in file order. A fallback template that no row used is taken off the tokenizer.

    `processors` are the places to look for the image processor in; by default, the recipe's model.
    """
    files, passed_over = _files(recipe)
    folder = (cache or scratch() / "data") / _cache_key(recipe, tokenizer, files)
    folder.mkdir(parents=True, exist_ok=True)
    done = folder / "prepared.json"

    @memoized
    def eyes() -> Eyes | None:
        places = [resolve_model(recipe.model)] if processors is None else processors
        return Eyes.find(places, tokenizer, recipe.images.processor, folder / "images")

    def write() -> dict[str, Any]:
        try:
            return _write(recipe, tokenizer, files, folder, None)
        except HasImages as first:  # So a run of text alone never loads a processor.
            if not eyes():
                message = f"has an image, but '{recipe.model}' takes none; {BLIND_FIX}"
                raise BadInput(Problem(message, file=first.args[0], line=first.args[1])) from None
        return _write(recipe, tokenizer, files, folder, eyes()) | {"images": stored_state(folder / "images")}

    with FileLock(folder / "lock"):
        stored = json.loads(done.read_text()).get("images") if done.exists() else None
        if not done.exists() or (stored and stored != stored_state(folder / "images")):
            shutil.rmtree(folder / "images", ignore_errors=True)
            done.with_suffix(".part").write_text(json.dumps(write(), default=str))
            done.with_suffix(".part").rename(done)
    facts = json.loads(done.read_text())
    if recipe.images != Images() and "images" not in facts:
        raise BadInput(Problem("has no effect, as no row has an image; remove it", "images"))
    if not facts["templated"] and has_stand_in_template(tokenizer):
        tokenizer.chat_template = None

    rows = {key: Dataset.from_file(str(folder / f"{key}.arrow")) for key in files}
    sources, fingerprint, shares = recipe.data.sources("train"), facts["fingerprint"], facts["kept"]
    weights = [source.weight for source in sources]
    if recipe.data.eval_fraction or set(weights) != {1}:
        held_out = np.zeros(len(rows["train"]), np.bool_)
        if recipe.data.eval_fraction:
            held_out = np.load(folder / "held_out.npy")
            rows["eval"] = rows["train"].select(np.flatnonzero(held_out), keep_in_memory=True)
        trained = np.flatnonzero(~held_out)
        of_sources = np.split(trained, np.searchsorted(trained, np.cumsum(shares)[:-1]))
        if set(weights) != {1}:
            of_sources = selection.weighted(of_sources, weights, recipe.train.seed)
            trained = np.concatenate(of_sources)
            fingerprint = hashlib.sha256(fingerprint.encode() + trained.astype("<i8").tobytes()).hexdigest()[
                :16
            ]
        rows["train"], shares = rows["train"].select(trained, keep_in_memory=True), list(map(len, of_sources))
    if recipe.task_spec.rows == "prompt":
        rows = {key: each.with_transform(partial(_unpacked, facts["columns"])) for key, each in rows.items()}
    counts = {key: Counts(**each) for key, each in facts["counts"].items()}
    return Prepared(
        rows["train"],
        rows.get("eval"),
        fingerprint,
        counts["train"],
        counts.get("eval"),
        passed_over,
        [(source.path, share) for source, share in zip(sources, shares, strict=True)],
        facts["overlap"],
        [Question(**each) for each in facts["questions"]],
        eyes() if "images" in facts else None,
    )


def _files(recipe: Recipe) -> tuple[dict[str, list[DataFile]], dict[str, dict[str, str]]]:
    """Returns the files to read for each key, and those that neither key reads."""
    files: dict[str, list[DataFile]] = {}
    others: dict[str, dict[str, str]] = {}
    problems: list[Problem] = []
    trained = {source.path for source in recipe.data.sources("train")}
    for key in "train", "eval":
        for entry, source in enumerate(recipe.data.sources(key)):
            try:
                found = listing(source.path, key, entry, source.path in trained)
            except BadInput as error:
                problems += error.problems
            else:
                files.setdefault(key, []).extend(found.files)
                others.setdefault(key, {}).update(found.passed_over)
    if problems:
        raise BadInput(*problems)
    read = {file.name for each in files.values() for file in each}
    return files, {key: {n: why for n, why in each.items() if n not in read} for key, each in others.items()}


def _cache_key(recipe: Recipe, tokenizer: PreTrainedTokenizerBase, files: dict[str, list[DataFile]]) -> str:
    package = Path(__file__).parents[1]
    folders = "chat", "data", "records"
    code = [path.read_bytes() for name in folders for path in sorted((package / name).glob("*.py"))]
    states = [(key, file, file.path.stat()) for key, each in files.items() for file in each]
    parts = (
        code,
        (
            reading.version(),
            recipe.task,
            (recipe.train.max_length or 1024),
            recipe.data,
            _template_arguments(recipe),
        ),
        [(key, file, state.st_size, state.st_mtime_ns, state.st_ctime_ns) for key, file, state in states],
        (question_count(recipe), recipe.model, recipe.images),
        (tokenizer.chat_template, tokenizer.special_tokens_map),
        _vocabulary(tokenizer),
    )
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


def _template_arguments(recipe: Recipe) -> dict[str, Any]:
    return dict(recipe.trl_arguments.get("chat_template_kwargs", {}))


def _vocabulary(tokenizer: PreTrainedTokenizerBase) -> Any:
    if not tokenizer.is_fast:
        return sorted(tokenizer.get_vocab().items())
    tokenizer.backend_tokenizer.no_truncation()  # a tokenizer.json may have been saved with either turned on
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer.backend_tokenizer.to_str()


def _write(
    recipe: Recipe,
    tokenizer: PreTrainedTokenizerBase,
    files: dict[str, list[DataFile]],
    folder: Path,
    eyes: Eyes | None,
) -> dict[str, Any]:
    encoder = Encoder(
        tokenizer,
        recipe.task,
        (recipe.train.max_length or 1024),
        recipe.data.train_on,
        _template_arguments(recipe),
        eyes,
    )
    writers = {key: RowWriter(recipe, key, encoder) for key in files}
    for key, writer in writers.items():
        writer.write(files[key], folder / f"{key}.arrow")
    if problems := [problem for writer in writers.values() for problem in writer.problems]:
        raise BadInput(*problems)
    digest = hashlib.sha256(b"".join(writer.digest.digest() for writer in writers.values()))
    contents = {key: np.frombuffer(writer.contents, np.uint64) for key, writer in writers.items()}
    source = "eval" if "eval" in writers else "train"
    positions = np.array(writers[source].positions if source == "eval" else [], np.uint64)
    if fraction := recipe.data.eval_fraction:
        every = contents["train"]
        positions = np.array(writers["train"].positions, np.uint64)
        held_out = selection.held_out(positions, every, fraction)
        positions = positions[held_out]
        np.save(folder / "held_out.npy", held_out)
        digest.update(held_out.tobytes())
        contents = {"train": every[~held_out], "eval": every[held_out]}
    asked = positions[~np.isin(positions, writers[source].bad)][: question_count(recipe)].tolist()
    if recipe.eval.all_scores and len(positions) and not asked:
        message = "no held-out answer is marked good, so there is no reference; add some, or remove it"
        raise BadInput(Problem(message, "eval.scores"))
    questions = read_questions(recipe, source, files[source], asked, encoder, tokenizer) if asked else ()
    return {
        "questions": [vars(question) for question in questions],
        "fingerprint": digest.hexdigest()[:16],
        "kept": writers["train"].kept,
        "overlap": int(selection.among(contents["eval"], contents["train"]).sum())
        if "eval" in contents
        else 0,
        "counts": {key: asdict(writer.counts) for key, writer in writers.items()},
        "columns": list({name: None for writer in writers.values() for name in writer.columns}),
        "templated": "templated" in encoder.forms,
    }


def _unpacked(columns: list[str], batch: dict[str, list[str]]) -> dict[str, list[Any]]:
    rows = [json.loads(text) for text in batch["json"]]
    return {name: [row.get(name) for row in rows] for name in columns}
