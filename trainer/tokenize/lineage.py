"""Records which prompts have shaped a model, over its run and all those that the run continues."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from trainer.runs.folder import PROMPTS
from trainer.tokenize.selection import Hashes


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
