"""Tokenizes the rows that a model is to answer as held-out rows are, a batch at a time."""

import hashlib
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from trainer.chat import TemplateRefusal
from trainer.chat.rewriting import calls_as_text
from trainer.datasets.messages import split_reasoning
from trainer.datasets.prompts import PromptReader, PromptRow
from trainer.datasets.rows import MAX_PROBLEMS, BrokenRow, Row, columns_of
from trainer.datasets.turns import turn
from trainer.errors import BadInput, Problem
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.image_encoder import ImageEncoder
from trainer.tokenize.questions import Question

CHECKED_AT_ONCE = 256  # rows
STAND_IN_ANSWER = turn("assistant", "?")  # The encoder finds a prompt by the answer that follows it.


@dataclass
class PromptBatch:
    """Consecutive rows as questions. Their images are kept only until the next batch is read."""

    folder: Path
    rows: list[PromptRow] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    """One for each of the rows."""
    problems: list[Problem] = field(default_factory=list)
    """Of the rows that have no question."""
    image_encoder: ImageEncoder | None = None


class CheckedPrompts(NamedTuple):
    """The number of rows to answer, with the fingerprints of their records and of what the model gets."""

    rows: int
    records: str
    prompts: str


class PromptEncoder:
    """Turns rows to answer into questions, with a model's tokenizer, chat template and image processor."""

    def __init__(
        self,
        tokenizer: Any,
        task: str,
        options: Row,
        positions: int,
        find_image_encoder: Callable[[], ImageEncoder | None],
    ) -> None:
        """`options` are the run's arguments for the template. Only a row with an image loads a processor."""
        self._encoder = Encoder(tokenizer, task, train_on="last", options=options)
        self._positions, self._find_image_encoder = positions, cache(find_image_encoder)

    def check(
        self,
        reader: PromptReader,
        admit: Callable[[Row], None],
        progress: Callable[[int], None],
        problems_of: Callable[[PromptBatch], list[Problem]] = lambda _: [],
    ) -> CheckedPrompts:
        """Reads every row, and raises BadInput for those that can't be asked, or that the caller refuses."""
        records, prompts = hashlib.sha256(), hashlib.sha256()
        rows, problems = 0, list[Problem]()

        def admitted(row: PromptRow) -> PromptRow:
            records.update(ascii(row.record).encode())
            try:
                admit(row.record)
            except BrokenRow as error:
                return row._replace(example=error)
            return row

        for batch in self.batches(map(admitted, reader), CHECKED_AT_ONCE):
            for question in batch.questions:
                prompts.update(repr((question.prompt_ids, question.images)).encode())
            progress(rows := rows + len(batch.questions))
            if len(problems := problems + batch.problems + problems_of(batch)) > MAX_PROBLEMS:
                stopped = Problem(f"stopped reading after {MAX_PROBLEMS} broken rows", file=reader.location)
                raise BadInput(*problems[:MAX_PROBLEMS], stopped)
        if problems or not rows:
            raise BadInput(*problems or [Problem("holds no rows", file=reader.location)])
        reader.require_ignored_found()
        return CheckedPrompts(rows, records.hexdigest(), prompts.hexdigest())

    def batches(self, rows: Iterable[PromptRow], size: int) -> Iterator[PromptBatch]:
        rows = iter(rows)
        while True:
            with tempfile.TemporaryDirectory(prefix="tunestack-images-") as folder:
                batch = PromptBatch(Path(folder))
                for row in islice(rows, size):
                    try:
                        batch.questions.append(self._question(row, batch))
                        batch.rows.append(row)
                    except BrokenRow as error:
                        batch.problems.append(Problem(str(error), file=row.file.name, line=row.line or None))
                if not (batch.questions or batch.problems):
                    return
                yield batch

    def _question(self, row: PromptRow, batch: PromptBatch) -> Question:
        if isinstance(example := row.example, BrokenRow):
            raise example
        reference = split_reasoning(calls_as_text(example.answer)[0])[1].strip() if example.answer else None
        encoder = self._encoder
        if not encoder.tokenizer.chat_template and (len(example.prompt) > 1 or example.tools):
            cause = "has several turns or tools, and the model has no chat template"
            raise BrokenRow(f"{cause}; make it one text, or name a chat model")
        encoder.image_encoder = images = self._image_encoder(batch) if example.images else None
        example = replace(example, answer=[STAND_IN_ANSWER], options=encoder.options | example.options)
        try:
            asked = (
                encoder.asked_turns(example) if images else encoder.task.kind.asked_turns(encoder, example)
            )
        except TemplateRefusal as error:
            raise BrokenRow(f"the chat template refuses it ({error}); mend it") from None
        ids, prompt, _, options, _ = asked[-1]
        if len(ids) >= self._positions:
            cause = f"its prompt has {len(ids):,} tokens, and the model only {self._positions:,} positions"
            raise BrokenRow(f"{cause}; shorten it")
        hashes = [images.keep(image)[0] for image in example.images] if images else []
        columns = columns_of(row.record)
        return Question(ids, prompt, reference, 0, columns, hashes, tools=example.tools, options=options)

    def _image_encoder(self, batch: PromptBatch) -> ImageEncoder:
        """Each batch has its own, since one remembers every image that it has seen."""
        if not (found := self._find_image_encoder()):
            fix = "name a model with a vision tower, or leave out the images' column with --ignore-column"
            raise BrokenRow(f"has an image, but the model takes none; {fix}")
        batch.image_encoder = batch.image_encoder or ImageEncoder(
            found.processor, found.options, batch.folder
        )
        return batch.image_encoder
