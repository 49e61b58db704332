"""Migrates a run of format 1, which stored neither its rows nor all of its settings.

Its rows are read again by today's readers, with the run's own split, length and schedule. A run that
resumes then stores them, and is of format 2 from there on.
"""

import hashlib
import json
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from trainer.datasets.rows import Row, UnusedColumn
from trainer.datasets.schemas import Example
from trainer.datasets.split import hash_of, is_plain_text
from trainer.errors import BadInput
from trainer.spec import Recipe
from trainer.spec.former_defaults import former_defaults
from trainer.tokenize import TokenizedDataset, selection
from trainer.tokenize.dataset import arrow_file
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.rules import HeldOutUses, RowRules
from trainer.tokenize.selection import Hashes, Mask

Prepare = Callable[[RowRules, Path | None], TokenizedDataset]  # in this cache, or else in the usual one


def migrate(description: Mapping[str, Any]) -> Mapping[str, Any]:
    """Returns a run.json of any format in today's."""
    if description.get("format") != 1:
        return description
    recipe = Recipe.model_validate(description["recipe"])
    defaults = former_defaults(recipe)
    chosen = {key: value for key, value in defaults.items() if getattr(recipe.train, key) in (None, value)}
    return {
        **description,
        "recipe": recipe.with_train(chosen).model_dump(mode="json"),
        "chosen": chosen,
        "chooses": bool(recipe.eval.best or recipe.eval.patience),
        "data_fingerprint": None,
        "format_1": {
            "data_fingerprint": description.get("data_fingerprint"),
            "copies_together": description.get("reading", 1) > 1,
        },
    }


@dataclass(frozen=True)
class _Format1Rules(RowRules):
    """Format 1's rules for rows: every row is cut, held out or not, and given positions are held out."""

    held_out: frozenset[int] = frozenset()
    splits_text: bool = False
    kept: set[int] = field(default_factory=set, repr=False)
    """The positions of the rows of `data.train` that weren't dropped."""

    @property
    def splits_by_hash(self) -> bool:
        return False

    def is_held_out(self, prompt: int, position: int) -> bool:
        return position in self.held_out

    def note_trained(self, position: int) -> None:
        self.kept.add(position)

    def rank(self, draw: int, position: int, trained: bool) -> int:
        """A score that has been choosing the step stays with its rows, which were the first."""
        return position if self.recipe.eval.deciding_score else super().rank(draw, position, trained)

    def encode(
        self, encoder: Encoder, example: Example, record: Row, held_out: bool
    ) -> tuple[list[Row], bool]:
        if self.splits_text and is_plain_text(example):
            return super().encode(encoder, example, record, held_out)
        row, cut = self.for_questions(encoder, example).encode(example, record)
        return [row], cut

    def for_questions(self, encoder: Encoder, example: Example) -> Encoder:
        return encoder.up_to(self.recipe.train.max_length or 0)

    def uses(self, prompts: Hashes, trained: Mask, chose: Mask, scored: Mask) -> HeldOutUses:
        """The loss and a deciding score stay over all the rows that they have been measured on."""
        return HeldOutUses(np.zeros_like(trained), np.ones_like(trained), self.chooses or bool(trained.any()))


def rows(today: RowRules, stored: Mapping[str, Any], prepare: Prepare) -> tuple[TokenizedDataset, bool]:
    """Returns a run's rows, and whether they are those that it began with."""
    with tempfile.TemporaryDirectory(prefix="tunestack-data-") as cache:
        recipe, survey, unsplit = _read_unsplit(today, prepare, Path(cache))
        digests, contents = _hashes(unsplit.folder)
    digest, positions = hashlib.sha256(b"".join(digests)), np.array(sorted(survey.kept), np.uint64)
    held_out = np.zeros(len(positions), np.bool_)
    if len(positions) == 1:  # The lines of a file are one document now.
        recipe = _with_data(recipe, eval_fraction=None)
    if fraction := recipe.data.eval_fraction:
        held_out = _held_out(positions, contents if stored["copies_together"] else positions, fraction)
        digest.update(held_out.tobytes())
    rules = _Format1Rules(
        recipe, today.positions, today.chooses, today.earlier, frozenset(positions[held_out].tolist())
    )
    data, fingerprint = prepare(rules, None), digest.hexdigest()[:16]
    if data.epoch is not None:
        trained = np.flatnonzero(~held_out)[data.epoch].astype("<i8")
        fingerprint = hashlib.sha256(fingerprint.encode() + trained.tobytes()).hexdigest()[:16]
    same = fingerprint == stored["data_fingerprint"]
    if not same and data.counts.cut:  # Documents may have been short lines, of which nothing was cut.
        data = prepare(replace(rules, splits_text=True), None)
    return data, same


def _read_unsplit(
    today: RowRules, prepare: Prepare, cache: Path
) -> tuple[Recipe, _Format1Rules, TokenizedDataset]:
    """Returns first the recipe, less what format 1 passed over and today's readers refuse."""
    recipe = today.recipe
    while True:
        survey = _Format1Rules(_with_data(recipe, eval_fraction=None), today.positions)
        try:
            return recipe, survey, prepare(survey, cache)
        except BadInput as error:
            unused = {each.column for each in error.problems if isinstance(each, UnusedColumn)}
            tolerant = _with_data(
                recipe, ignore_columns=tuple(sorted({*recipe.data.ignore_columns, *unused}))
            )
            if any(each.key == "data.system" for each in error.problems):  # which plain text never got
                tolerant = _with_data(tolerant, system=None)
            if tolerant == recipe:
                raise
            recipe = tolerant


def _with_data(recipe: Recipe, **changes: Any) -> Recipe:
    return recipe.model_copy(update={"data": recipe.data.model_copy(update=changes)})


def _hashes(folder: Path) -> tuple[list[bytes], Hashes]:
    """Returns a digest of each side that has rows, and for each training row a hash that its copies share."""
    digests, contents = [], []
    for key in "train", "eval":
        digest, empty = hashlib.sha256(), True
        with pa.OSFile(str(folder / arrow_file(key))) as file:
            for row in (row for batch in pa.ipc.open_stream(file) for row in batch.to_pylist()):
                digest.update(repr(row).encode())
                empty = False
                if key == "train":
                    contents.append(
                        hash_of(repr(json.loads(row["json"])["prompt"] if "json" in row else row).encode())
                    )
        digests += [] if empty else [digest.digest()]
    return digests, np.array(contents, np.uint64)


def _held_out(positions: Hashes, contents: Hashes, fraction: float) -> Mask:
    """Chooses by each row's position. Rows of equal content stay on one side, unless there is no other."""

    def share(among: Hashes) -> Mask:
        count = min(max(1, round(fraction * len(among))), len(among) - 1)
        chosen = np.zeros(len(among), np.bool_)
        chosen[np.argpartition(selection.scrambled(among), count)[:count]] = True
        return chosen

    chosen, firsts = share(positions), np.sort(np.unique(contents, return_index=True)[1])
    if len(firsts) < 2 or np.isin(contents, contents[chosen]).sum() == chosen.sum():
        return chosen
    return np.isin(contents, contents[firsts[share(positions[firsts])]])
