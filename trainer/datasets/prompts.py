"""Reads rows that a model is to answer. They need no reference, and the model sees none that they have."""

import math
from collections.abc import Iterator, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import NamedTuple

from trainer.datasets.columns import PROMPT, USUAL
from trainer.datasets.files import DataFile, listing
from trainer.datasets.instructions import kind_of
from trainer.datasets.messages import Message
from trainer.datasets.reader import explained_records
from trainer.datasets.row_shape import RowShape
from trainer.datasets.rows import BrokenRow, Row, column_name, keys_found, listed
from trainer.datasets.schemas import Example, ExampleBuilder
from trainer.datasets.turns import turn
from trainer.errors import BadInput, Problem
from trainer.spec.data import Columns, Data, Source

ANSWER_PARTS = "completion", "chosen", "rejected", "label"
_IGNORING = "pass --ignore-column", "set data.ignore_columns:"
FOR_THE_MODEL = "media", "system", "history", "tools", "options"  # kinds of column that belong in a prompt


@dataclass(frozen=True)
class PromptFormat:
    """The way in which records become prompts: a run's `data` block, and what the user has changed of it."""

    data: Data
    task: str = "sft"
    prompt: str | None = None
    """In place of the prompt of each of the block's entries."""
    continues_text: bool = False
    """Whether the model is asked to continue bare text too."""
    system: str | None = None
    """In place of `data.system`."""
    ignored: tuple[str, ...] = ()
    """Beside `data.ignore_columns`."""

    @classmethod
    def of_experiment(cls, data: Data) -> "PromptFormat":
        return cls(data, continues_text=data.chat_template == "none")

    def in_its_words(self, message: str) -> str:
        """Has an error's fix name an experiment's keys, or else the options of `predict`."""
        if not self.data.prompts:
            return message.replace(PROMPT, "--prompt") if self.prompt else message
        return message.replace("give --prompt", f"set {PROMPT}:").replace(*_IGNORING)


class PromptRow(NamedTuple):
    """A record to answer, with the example whose `prompt` the model gets, or else the record's error."""

    file: DataFile
    line: int
    record: Row
    example: Example | BrokenRow


class _PromptAlone(RowShape):
    """The shape of a record without an answer."""

    needs = "a prompt"
    further_parts = "text", "images"
    samples = True

    def misfit(self, present: Set[str], found: str, has_template: bool) -> str:
        return _no_prompt(found)


def _no_prompt(found: str) -> str:
    return f"has no prompt ({found}); name a column prompt or messages, or give --prompt '{{COLUMN}}'"


class PromptBuilder:
    """Converts records to prompts, by the columns and the prompt of one entry of a `data` block."""

    def __init__(self, form: PromptFormat, columns: Columns, prompt: str | None) -> None:
        self._form, self._columns = form, columns
        ignored = *form.data.ignore_columns, *form.ignored
        self._ignored = set(map(column_name, ignored))
        answers = [name for part in ANSWER_PARTS for name in USUAL[part]]
        for named in filter(None, (getattr(columns, part) for part in ANSWER_PARTS)):
            answers += [named] if isinstance(named, str) else named
        rest = columns.model_copy(update=dict.fromkeys(ANSWER_PARTS))
        self._labelled = ExampleBuilder(form.task, columns, ignored, prompt)
        self._unlabelled = ExampleBuilder(form.task, rest, [*ignored, *answers], prompt, _PromptAlone())
        self.never_ignored = set(form.ignored)
        """Those of the user's that no row has had, or that the prompt is made of."""

    def rows(self, file: DataFile, notes: dict[str, str]) -> Iterator[PromptRow]:
        """`notes` takes what the user should know of how the file is read."""

        def say(note: str) -> None:
            notes[file.name] = note

        for line, record in explained_records(file, self._is_header, self._unlabelled, say):
            try:
                if isinstance(record, BrokenRow):
                    raise record
                row = PromptRow(file, line, record, self._prompt(record, file))
            except BrokenRow as error:
                row = PromptRow(file, line, {}, BrokenRow(self._form.in_its_words(str(error))))
            yield row

    def sizes(self, file: DataFile) -> Iterator[int]:
        return (size for size, _, _ in file.sizes(self._is_header, self._unlabelled.named))

    def _is_header(self, names: list[str]) -> bool:
        return self._unlabelled.is_header(names) or self._labelled.is_header(names)

    def _prompt(self, record: Row, file: DataFile) -> Example:
        example, *others = self._with_answers(record) or self._without_answers(record)
        if any(other.prompt != example.prompt for other in others):
            raise BrokenRow("holds several prompts; give each a row of its own")
        if unseen := self._unseen(example):
            fix = f"put it in the prompt, or pass --ignore-column {unseen!r}"
            raise BrokenRow(f"has {unseen[:100]!r}, which the model wouldn't see; {fix}")
        if self.never_ignored:
            left_out = record.keys() - self._unlabelled.kept(record).keys()
            names = set(map(column_name, [*left_out, *(each.column for each in example.remarks.unheeded)]))
            self.never_ignored = {name for name in self.never_ignored if column_name(name) not in names}
        turns = example.prompt + example.answer
        if _is_plain_text(example):
            if not (self._form.continues_text or self._columns.text):
                raise BrokenRow(_no_prompt(keys_found(record)))
            turns = [turn("user", turns[0]["content"])]
        answer: list[Message] = []
        while turns and turns[-1]["role"] == "assistant":
            answer.insert(0, turns.pop())
        if not any(each["content"].strip() for each in turns if each["role"] != "system"):
            raise BrokenRow("has an empty prompt; fill it in, or remove the row")
        images = [image.beside(file.path, file.folder or file.path.parent) for image in example.images]
        if images and self._form.data.prompts:
            raise BrokenRow(
                "has an image, which only `tunestack predict` answers; use that, or ignore its column"
            )
        example = replace(example, prompt=turns, answer=answer[:1], rejected=[], images=images)
        # Whether training joined a prompt to its answer went by the answer's column, which may be missing.
        joined = self._form.continues_text and self._columns.completion in (None, "completion")
        if example.template == "optional" and not joined:
            example.template = "needed"
        if self._form.system and example.template == "never":
            raise BrokenRow("is plain text, which has no place for --system; omit that, or give --prompt")
        if system := self._form.system or self._form.data.system:
            example.default_system(system)
        return example

    def _with_answers(self, record: Row) -> list[Example]:
        """Reads it as training would, since answers may hold the prompt. Returns none if that fails."""
        builder = self._labelled
        with suppress(BrokenRow):
            if builder.is_header(list(record)):
                examples = builder.examples(builder.kept(record))
                if not (_is_plain_text(examples[0]) or self._unseen(examples[0])):
                    return examples
        return []

    def _without_answers(self, record: Row) -> list[Example]:
        return self._unlabelled.examples(self._unlabelled.kept(record))

    def _unseen(self, example: Example) -> str | None:
        """Returns a column that looks meant for the model, and isn't in the prompt."""
        columns = (each.column for each in example.remarks.unheeded if kind_of(each.column) in FOR_THE_MODEL)
        return next((column for column in columns if column_name(column) not in self._ignored), None)


def _is_plain_text(example: Example) -> bool:
    return example.template == "never" and not example.prompt


class PromptReader:
    """The rows to answer at a data location, which can be read in order any number of times."""

    def __init__(self, location: str, form: PromptFormat) -> None:
        found = listing(location, "prompts" if form.data.prompts else "eval")
        self._most = form.data.max_rows if form.data.prompts else None
        self.location, self.files = location, found.files
        self.notes = {name: f"passed over, as {why}" for name, why in found.passed_over.items()}
        """By file, what the user should know of how it is read."""
        self._states = self._states_now()
        self._readings = [self._best_reading(file, form) for file in self.files]

    def __iter__(self) -> Iterator[PromptRow]:
        rows = (row for file, builder in self._readings for row in builder.rows(file, self.notes))
        return islice(rows, self._most)

    def count(self) -> int:
        """Counts the records, which is quicker than reading them."""
        return sum(
            1
            for _ in islice(
                (size for file, builder in self._readings for size in builder.sizes(file)), self._most
            )
        )

    def require_ignored_found(self) -> None:
        """Once all rows are read, refuses a column to ignore that made no difference, as with a typo."""
        if names := set.intersection(*(builder.never_ignored for _, builder in self._readings)):
            message = f"no row has {listed(sorted(names))}, or the prompt names it; correct it, or omit it"
            raise BadInput(Problem(message, "--ignore-column"))

    def require_unchanged(self) -> None:
        """Refuses files that were edited since they were opened, so that no answer gets another's row."""
        if self._states_now() != self._states:
            raise BadInput(Problem("changed while it was read; restore it, and repeat", file=self.location))

    def _states_now(self) -> list[tuple[int, int]]:
        states = (file.path.stat() for file in self.files if file.path.exists())
        return [(state.st_size, state.st_mtime_ns) for state in states]

    @staticmethod
    def _best_reading(file: DataFile, form: PromptFormat) -> tuple[DataFile, PromptBuilder]:
        """Of the entries' columns and encodings, takes those that read furthest; the held-out ones first."""
        data = form.data
        entries = data.sources("prompts") or data.sources("eval") + data.sources("train")
        encodings = dict.fromkeys([None, *map(data.encoding_of, entries)])  # The others take any bytes.
        if data.prompts:
            encodings = {data.encoding: None}
        if form.prompt:
            entries = [Source(path=file.name, prompt=form.prompt)]
        mappings = dict.fromkeys((data.columns_of(entry), data.prompt_of(entry)) for entry in entries)
        readings = [
            (replace(file, encoding=encoding), PromptBuilder(form, *mapping))
            for mapping, encoding in product(mappings, encodings)
        ]

        def sound_rows(reading: tuple[DataFile, PromptBuilder]) -> float:
            rows = enumerate(reading[1].rows(reading[0], {}))
            return next((count for count, row in rows if isinstance(row.example, BrokenRow)), math.inf)

        return max(readings, key=sound_rows) if len(readings) > 1 else readings[0]
