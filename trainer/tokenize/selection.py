"""Chooses how often each row is trained on, by hashes that are the same with every version of NumPy."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from trainer.runs.folder import PROMPTS
from trainer.spec import Recipe
from trainer.spec.data import weighted_count

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]
Indices = NDArray[np.intp]


def among(hashes: Hashes, known: Hashes) -> Mask:
    """Does what `np.isin` does, without its copies. `known` is sorted."""
    if not len(known):
        return np.zeros(len(hashes), np.bool_)
    return np.equal(known[np.searchsorted(known, hashes) % len(known)], hashes)


def epoch(recipe: Recipe, rows: Sequence[int]) -> list[Indices] | None:
    """Returns an epoch's row numbers for each source, of which `rows` has the sizes. None without weights.

    A source gives as many whole copies of its rows as its weight has, and a sample for the rest.
    """
    weights = [source.weight for source in recipe.data.sources("train")]
    if set(weights) == {1}:
        return None
    mixed = []
    for entry, own in enumerate(np.split(np.arange(sum(rows)), np.cumsum(rows)[:-1])):
        copies, rest = divmod(weighted_count(len(own), weights[entry]), len(own) or 1)
        salt = scrambled(np.array([recipe.train.seed << 16 | entry], np.uint64))
        draws = scrambled(np.arange(len(own) if rest else 0, dtype=np.uint64) + salt)
        mixed.append(np.concatenate([np.tile(own, copies), own[np.sort(np.argsort(draws)[:rest])]]))
    return mixed


def scrambled(numbers: Hashes) -> Hashes:
    """Hashes with SplitMix64."""
    numbers = numbers * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        numbers ^= numbers >> np.uint64(shift)
        numbers *= np.uint64(factor)
    return numbers


def _none() -> Hashes:
    return np.zeros(0, np.uint64)


@dataclass(frozen=True, repr=False)
class Lineage:
    """The hashes of the prompts that a model was trained on, and of those that chose its step or its run."""

    trained: Hashes = field(default_factory=_none)
    chose: Hashes = field(default_factory=_none)
    complete: bool = True
    """False if the rows of one of the runs can't be found."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        with np.load(folder / PROMPTS) as stored:
            return cls(stored["trained"], stored["chose"], bool(stored["complete"]))

    def save(self, folder: Path) -> None:
        np.savez(folder / PROMPTS, trained=self.trained, chose=self.chose, complete=self.complete)

    def __repr__(self) -> str:
        digest = hashlib.sha256(self.trained.tobytes() + self.chose.tobytes()).hexdigest()
        return f"Lineage({len(self.trained)}, {digest}, {self.complete})"
