"""Opens a folder of prepared rows, which is a node's cache or a run folder's `rows/`."""

import hashlib
import json
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from datasets import Dataset
from transformers import PreTrainedTokenizerBase

from trainer.datasets.kinds import RowKind
from trainer.datasets.reader import RowCounts
from trainer.errors import BadInput, Problem
from trainer.runs.folder import FACTS, QUESTIONS, TOKENS
from trainer.spec import Recipe
from trainer.tokenize.image_encoder import ImageEncoder
from trainer.tokenize.questions import Question, of_first_rows, question_count
from trainer.tokenize.shots import ShotPrompts

IMAGES, INDICES = "images.zip", f"{TOKENS}/indices.npz"


def arrow_file(key: str) -> str:
    return f"{TOKENS}/{key}.arrow"


@dataclass(frozen=True)
class HeldOutCounts:
    """The numbers of held-out rows by their use, which say how far a run's figures can be trusted."""

    rows: int
    trained: int
    """Those whose prompt was trained on, by this run or one that it continues."""
    trained_in_loss: int
    """Those of them that the loss counts all the same, as it did before the run was migrated."""
    choosing: int
    """Those that choose a step or a run, and so are left out of the reported figures."""
    flattered: bool
    """Whether the reported figures come from rows that choose too, or were trained on."""
    unchecked: bool
    """Whether the rows of a run that this one continues can't be found."""
    by_hash: bool
    """Whether a hash split them from the training rows."""
    fingerprint: str
    """Of the rows that count in a figure."""


@dataclass(frozen=True)
class TokenizedDataset:
    """A run's tokenized rows, with the account of how they were read."""

    folder: Path
    kind: RowKind
    fingerprint: str
    """Of the rows and their split: the same wherever, and from whatever files, they were made."""
    counts: RowCounts
    """Of `data.train`, before any rows were held out."""
    eval_counts: RowCounts | None
    """Of `data.eval`."""
    split_texts: int
    """How many plain texts have become several rows."""
    passed_over: dict[str, dict[str, str]]
    """For `train` and `eval`, the files in their folders that weren't read, each with the reason."""
    shares: list[tuple[str, int]]
    """Each entry of `data.train`, with its rows in an epoch."""
    columns: list[str]
    """The names inside the rows that are stored as JSON."""
    longest: int
    """Tokens in the longest sequence; for GRPO, in the longest prompt."""
    mean: float | None
    held_out: HeldOutCounts
    questions: list[Question]
    """The held-out rows that the model answers, in file order."""
    lacks_questions: bool
    """Whether the recipe scores more rows than were stored as questions, or asks them with other shots."""
    shot_prompts: ShotPrompts | None
    image_encoder: ImageEncoder | None
    """What turns the rows' images into the model's inputs, if they have any."""

    @classmethod
    def open(
        cls,
        folder: Path,
        recipe: Recipe,
        tokenizer: PreTrainedTokenizerBase,
        image_encoder: Callable[[], ImageEncoder | None],
    ) -> Self:
        """Gives the tokenizer the chat template that the rows were written with. Reads no row yet."""
        facts = json.loads((folder / FACTS).read_bytes())
        tokenizer.chat_template = facts.pop("chat_template")
        counts = {key: RowCounts(**each) for key, each in facts.pop("counts").items()}
        stored = [Question(**each) for each in json.loads((folder / QUESTIONS).read_bytes())]
        wanted = question_count(recipe)
        held_out, askable = HeldOutCounts(**facts.pop("held_out")), facts.pop("askable")
        if recipe.eval.all_scores and held_out.rows and not askable:
            message = "no held-out answer is marked good, so there is no reference; add some, or remove it"
            raise BadInput(Problem(message, "eval.scores"))
        encoder = image_encoder() if facts.pop("images") else None
        if encoder:  # A folder that was fetched without its tokens has only the questions' images.
            archive = folder / TOKENS / IMAGES if (folder / TOKENS).exists() else folder / IMAGES
            encoder = encoder.reading(zipfile.Path(archive))
        shot_prompts = ShotPrompts.load(folder, recipe.eval)
        lacks_shots = bool(recipe.eval.shots and stored and not shot_prompts)
        return cls(
            folder,
            recipe.task_spec.kind,
            counts=counts.get("train", RowCounts()),
            eval_counts=counts.get("eval"),
            held_out=held_out,
            questions=sorted(of_first_rows(stored, wanted), key=lambda each: each.row),
            lacks_questions=lacks_shots or len({each.row for each in stored}) < min(wanted, askable),
            shot_prompts=shot_prompts,
            image_encoder=encoder,
            **facts,
        )

    @cached_property
    def train(self) -> Dataset:
        return self._rows("train", self.epoch)

    @cached_property
    def eval(self) -> Dataset | None:
        """The held-out rows that are evaluated during training: the choosing ones, if there are any."""
        rows = self._indices["choosing" if self.held_out.choosing else "reporting"]
        return self._rows("eval", rows) if len(rows) else None

    @cached_property
    def reporting(self) -> Dataset | None:
        """The held-out rows that are kept apart from the choosing ones."""
        return self._rows("eval", self._indices["reporting"]) if self.held_out.choosing else None

    @property
    def reported_prompts(self) -> Any:
        """The hash of each reported row's prompt. Rows that were stored without them count as distinct."""
        return self._indices.get("reported_prompts", self._indices["reporting"])

    @property
    def epoch(self) -> Any:
        """The row numbers of an epoch, if the sources have weights."""
        return self._indices.get("epoch")

    @property
    def scored_fingerprint(self) -> str:
        """Of the questions that count in a figure."""
        prompts = sorted(question.prompt_hash for question in self.questions if not question.trained)
        return hashlib.sha256(repr(prompts).encode()).hexdigest()[:16]

    @cached_property
    def _indices(self) -> dict[str, Any]:
        with np.load(self.folder / INDICES) as stored:
            return dict(stored)

    def _rows(self, key: str, indices: Any) -> Dataset:
        rows = Dataset.from_file(str(self.folder / arrow_file(key)))
        if indices is not None:
            rows = rows.select(indices, keep_in_memory=True)
        return rows.with_transform(partial(_unpacked, self.columns)) if self.columns else rows


def _unpacked(columns: list[str], batch: dict[str, list[str]]) -> dict[str, list[Any]]:
    rows = [json.loads(text) for text in batch["json"]]
    return {name: [row.get(name) for row in rows] for name in columns}
