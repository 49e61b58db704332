"""Has all ranks answer a run's prompts a batch at a time, while the first scores and saves the answers."""

import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import torch

from trainer.chat.parser import ResponseParser
from trainer.checkpoints.answers import AnswerPart, AnswerStore
from trainer.datasets.prompts import PromptReader
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.generate.lines import LineWriter
from trainer.generate.selection import AnswerSelector
from trainer.inference.answering import Answerer
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.generation import generate_answers
from trainer.runs import answers
from trainer.runs.folder import METRICS_JSONL, RunFolder
from trainer.runs.progress_line import format_answered
from trainer.spec import Recipe
from trainer.spec.generation import SAMPLER_ROWS
from trainer.tokenize.prompts import PromptBatch, PromptEncoder
from trainer.tokenize.questions import Question

# A start's batches double from so many answers a rank, so that it soon saves, or shows that its score fails.
FIRST_BATCH = 16
# A restart reads each save, so they come after this share of the time so far, within these seconds.
SAVING_SHARE, SAVING_SECONDS = 0.05, (30, 600)
TRIAL_ROWS = 1000  # A score that has kept none of so many ends the run.


@dataclass
class AnswerRecorder:
    """The first rank's part of the loop: it chooses among the samples, and saves what is due."""

    recipe: Recipe
    folder: RunFolder
    store: AnswerStore
    selector: AnswerSelector
    writer: LineWriter
    rows: int
    _batches: int = 0
    _saved_at: float | None = None

    def record(
        self, first: int, batch: PromptBatch, samples: list[Question], outputs: list[list[int]], began: float
    ) -> None:
        """`first` is the number of the batch's first row, and `began` when the work on it did."""
        chosen = self.selector.choose(samples, outputs)
        counts, seconds = Counter(each.outcome for each in chosen), time.monotonic() - began
        part = AnswerPart(first, first + len(chosen), counts, sum(map(len, outputs)), seconds)
        self.store.add(part, self.writer.lines(batch.rows, chosen))
        self._batches += 1
        done, kept = self.store.counts.total(), self.store.counts[answers.KEPT]
        is_futile = self.recipe.generate.score and not kept and TRIAL_ROWS <= done < self.rows
        if is_futile or self._is_due():
            self.save()
        ranks.say(format_answered(done, self.rows, kept, (self.rows - done) * seconds / len(chosen)))
        if is_futile:
            fix = "correct the prompt or the score, or set generate.min_score"
            raise BadInput(Problem(f"{answers.summary(self.store.counts)}; {fix}", "generate.score"))

    def save(self) -> None:
        self.store.save()
        self._saved_at = time.monotonic()
        self.folder.write_lines(METRICS_JSONL, self.store.metrics())

    def _is_due(self) -> bool:
        checkpoint = self.recipe.checkpoint
        if checkpoint.every_steps:
            return self._batches % checkpoint.every_steps == 0
        if checkpoint.every_minutes:
            interval = checkpoint.every_minutes * 60
        else:
            share = SAVING_SHARE * sum(part.seconds for part in self.store.parts)
            interval = min(max(share, SAVING_SECONDS[0]), SAVING_SECONDS[1])
        return self._saved_at is None or time.monotonic() - self._saved_at >= interval


@dataclass
class GenerationLoop:
    """The loop that answers the rows which a run still lacks. Every rank runs it, on the same batches."""

    recipe: Recipe
    reader: PromptReader
    encoder: PromptEncoder
    parser: ResponseParser
    answerer: Answerer
    selector: AnswerSelector
    recorder: AnswerRecorder | None
    """Only the first rank has one."""

    def answer(self, missing: list[range]) -> None:
        """Saves what has been answered, also when a signal or the score stops it."""
        sizes = self._batch_sizes()
        for gap in missing:
            rows, first = islice(self.reader, gap.start, gap.stop), gap.start
            try:
                while first < gap.stop:
                    began, size = time.monotonic(), min(next(sizes), gap.stop - first)
                    batch = next(self.encoder.batches(rows, size), None)
                    ranks.on_each(partial(self._require_whole, batch, size))
                    assert batch
                    self._answer_batch(first, batch, began)
                    first += size
            finally:
                if self.recorder:
                    self.recorder.save()

    def _batch_sizes(self) -> Iterator[int]:
        each = FIRST_BATCH
        while True:
            each = min(each, SAMPLER_ROWS)
            yield max(1, each * ranks.world_size() // self.recipe.generate.samples)
            each *= 2

    def _require_whole(self, batch: PromptBatch | None, size: int) -> None:
        self.reader.require_unchanged()
        if not batch or len(batch.questions) != size:
            changed = Problem("has other rows than when the run began; restore it", "data.prompts")
            raise BadInput(*(batch.problems if batch else ()), changed)

    def _answer_batch(self, first: int, batch: PromptBatch, began: float) -> None:
        torch.manual_seed(hash((self.recipe.train.seed, first, ranks.rank())) % 2**63)
        budget = TokenBudget.without_references(self.recipe.generate.max_new_tokens)
        samples = self.selector.samples_of(batch.questions)
        outputs = generate_answers(self.answerer, self.parser, samples, budget, progress=lambda _: None)

        def record() -> None:
            if self.recorder:
                self.recorder.record(first, batch, samples, outputs, began)

        ranks.on_first(record)
