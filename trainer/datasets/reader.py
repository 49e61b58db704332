"""Reads the examples of `data.train` or `data.eval`, and accounts for every file and row."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from trainer.datasets.files import DataFile
from trainer.datasets.instructions import IneffectiveField, LabelDetector, kind_of
from trainer.datasets.lines import IsHeader, Record, Say
from trainer.datasets.rows import MAX_PROBLEMS, BrokenRow, Row, UnusedColumn, column_name, in_yaml
from trainer.datasets.schemas import Example, ExampleBuilder
from trainer.errors import Problem, suggest
from trainer.spec.data import Data
from trainer.spec.tasks import TASKS

MOST_NOTES = 50


@dataclass
class RowCounts:
    """The statistics of `data.train` or `data.eval`: the rows that were read, cut and dropped."""

    read: int = 0
    cut: int = 0
    images: int = 0
    bad: int = 0
    """Of the rows that are kept, those whose answer is marked bad."""
    dropped: dict[str, int] = field(default_factory=dict)
    """By reason."""
    first_dropped: dict[str, str] = field(default_factory=dict)
    """For each reason, the file and line of the first such row."""
    files: dict[str, int] = field(default_factory=dict)
    """The rows read from each file."""
    file_notes: dict[str, str] = field(default_factory=dict)
    """Why a file was read only in part."""
    notes: dict[str, int] = field(default_factory=dict)
    """What the user should know of how rows were read or written, each with the number of such rows."""
    first_noted: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    """The columns, and the keys of turns, that no part of a row is taken from."""


class ReadRow(NamedTuple):
    """An example or an error that has been read, and that isn't yet accounted for in `problems`."""

    file: DataFile
    line: int
    position: int
    """Counts the examples that are read, from 1."""
    opens_record: bool
    record: Row
    example: Example | None
    error: BrokenRow | None = None


class RowReader:
    """Reads the files of `data.train` or `data.eval` into examples, counting rows and gathering errors."""

    def __init__(self, data: Data, task: str, key: str) -> None:
        self._key, self._sources = key, data.sources(key)
        self._most = data.max_rows if key == "train" else None
        common = ExampleBuilder(task, data.columns, data.ignore_columns, data.prompt)
        self.builders = [common] * len(self._sources)
        """For each entry."""
        for entry, source in enumerate(self._sources):
            if source.columns or source.prompt or source.path in data.generated:
                own = data.columns_of(source), data.ignore_columns, data.prompt_of(source)
                self.builders[entry] = ExampleBuilder(task, *own)
        self._common, self._system = common, data.system
        self._ignored = {column_name(name): name for name in data.ignore_columns}
        self._has_rewards = TASKS[task].samples
        self._turn_keys: dict[str, None] = {}
        self._unheeded: dict[str, tuple[IneffectiveField, str, int]] = {}
        """By column, with the first file and line."""
        self._labels = LabelDetector()
        self._broken = self._plain = 0
        self.read = [0] * len(self._sources)
        """The rows so far of each entry."""
        self.counts = RowCounts()
        self.problems: list[Problem] = []

    def room(self, file: DataFile) -> float:
        """Returns how many of this file's rows the two `max_rows` leave room for."""
        own = (self._sources[file.entry].max_rows or math.inf) - self.read[file.entry]
        return min(own, (self._most or math.inf) - self.counts.read)

    def count(self, file: DataFile, rows: int) -> None:
        self.counts.read += rows
        self.read[file.entry] += rows
        self.counts.files[file.name] = self.counts.files.get(file.name, 0) + rows

    def examples(self, file: DataFile) -> Iterator[tuple[int, Row, Example]]:
        """Yields each example that there is room for, with its line and record. Errors go to `problems`."""
        for row in self.read_ahead(file):
            if self.stops_at(row):
                return
            if example := self.admit(row):
                yield row.line, row.record, example

    def read_ahead(self, file: DataFile) -> Iterator[ReadRow]:
        """Yields what there is room for, and adds no problem: each row's come with `admit`, in its turn."""
        room, builder = self.room(file), self.builders[file.entry]
        self.count(file, 0)
        for row in self._rows(file, builder) if room else ():
            if not row.error:
                self.count(file, 1)
                room -= 1
            yield row
            if not room:
                break
        if not room:
            self.counts.file_notes[file.name] = "max_rows is reached"

    def stops_at(self, row: ReadRow) -> bool:
        """Returns whether too many rows before this one were broken to go on."""
        return row.opens_record and self._broken >= MAX_PROBLEMS

    def admit(self, row: ReadRow) -> Example | None:
        """Adds the row's problems, and returns its example unless it is broken."""
        if row.example and row.example.remarks.unheeded:
            self._refuse(row.example.remarks.unheeded, row.file, row.line)
        if row.error:
            self.broken(row.error, row.file, row.line)
            return None
        return row.example

    def _rows(self, file: DataFile, builder: ExampleBuilder) -> Iterator[ReadRow]:
        first_lines: dict[str | None, int] = {}  # by the column that held the prompt

        for line, whole in self._records(file, builder):
            opens, example = True, None
            try:
                if isinstance(whole, BrokenRow):
                    raise whole
                record = builder.kept(whole)
                examples = builder.examples(record)
                if len(record) < len(whole) and not self._has_rewards:
                    record = _with_marks(record, whole)
                for example in examples:
                    first_lines.setdefault(example.prompt_column, line)
                    if example.text_keys:
                        self._labels.add(record, example.text_keys, file.entry, file.name, line)
                    self.complete(example, file)
                    self._plain += bool(self._system) and example.template == "never"
                    yield ReadRow(file, line, self.counts.read + 1, opens, record, example)
                    opens = False
            except BrokenRow as error:
                yield ReadRow(file, line, 0, opens, {}, example, error)
            if "input" in first_lines and "instruction" in first_lines:  # an input is a prompt only alone
                lost = f"has input but no instruction, unlike line {first_lines['instruction']}; add it"
                yield ReadRow(file, first_lines.pop("input"), 0, False, {}, None, BrokenRow(lost))

    def complete(self, example: Example, file: DataFile) -> None:
        """Finds the example's image files, and gives it `data.system`."""
        if example.images:
            root = file.folder or file.path.parent
            example.images = [image.beside(file.path, root) for image in example.images]
        if self._system:
            example.default_system(self._system)

    def _records(self, file: DataFile, builder: ExampleBuilder) -> Iterator[Record]:
        def say(note: str) -> None:
            self.counts.file_notes[file.name] = note

        if builder.composes:
            return explained_records(file, builder.is_header, builder, say)
        return file.records(builder.is_header, builder.named, say)

    def _refuse(self, unheeded: tuple[IneffectiveField, ...], file: DataFile, line: int) -> None:
        for each in unheeded:
            name = column_name(each.column)
            if name not in self._unheeded and name not in self._ignored and len(self._unheeded) < MOST_NOTES:
                self._unheeded[name] = each, file.name, line
                if self.problems:
                    self.problems += self._unused_columns(self._unheeded)

    def _unused_columns(self, found: dict[str, tuple[IneffectiveField, str, int]]) -> list[UnusedColumn]:
        """Returns a problem for each of these columns that `problems` doesn't have."""
        known = {column_name(each.column) for each in self.problems if isinstance(each, UnusedColumn)}
        names = [*self._ignored.values(), *(each.column for each, _, _ in found.values())]
        ignore = "to train as if the key weren't there, list it in data.ignore_columns"
        ignore += f": `ignore_columns: {in_yaml(names)}`"
        problems = []
        for name, (each, file, line) in found.items():
            if name not in known:
                message = "; ".join(filter(None, (each.cause, each.fix, ignore)))
                problems.append(UnusedColumn(message, "", file, line or None, each.column))
        return problems

    def broken(self, error: BrokenRow, file: DataFile, line: int) -> None:
        """Adds a problem. With any, nobody asks for those of the whole, so the unused columns join it."""
        self.problems += self._unused_columns(self._unheeded)
        self.problems.append(Problem(str(error), file=file.name, line=line or None))
        self._broken += 1
        if self._broken == MAX_PROBLEMS:
            self.problems.append(
                Problem(f"stopped reading after {MAX_PROBLEMS} broken rows", f"data.{self._key}")
            )

    def note(self, example: Example, file: DataFile, line: int) -> None:
        """Counts the remarks on a row that is kept."""
        notes = self.counts.notes
        for note in dict.fromkeys(example.remarks.notes):
            if note in notes or len(notes) < MOST_NOTES:
                notes[note] = notes.get(note, 0) + 1
                self.counts.first_noted.setdefault(note, f"{file.name}:{line}")
        if example.remarks.unused and len(self._turn_keys) < MOST_NOTES:
            self._turn_keys |= {key: None for key in example.remarks.unused if key not in self._ignored}

    def unused(self) -> list[str]:
        columns = {name: None for builder in self.builders for name in builder.unused}
        return [*columns, *(f"{key} (of a turn)" for key in self._turn_keys)]

    def problems_of_the_whole(self) -> Iterator[Problem]:
        if not self.counts.read:
            yield from (Problem("holds no rows", file=name) for name in self.counts.files)
        elif self._key == "train" and self._plain == self.counts.read:
            fix = "remove it, or name the prompt and its answer in data.columns"
            yield Problem(f"no row has a place for it, as all are plain text; {fix}", "data.system")
        labels = {name: each for name, each in self._labels.found() if name not in self._ignored}
        yield from self._unused_columns(labels | self._unheeded)
        for builder, read in zip(self.builders, self.read, strict=True):
            common = builder is self._common
            if not read or (common and self._key != "train"):
                continue
            for part, name in builder.never_seen().items():
                fix = suggest(name, builder.seen)
                fix = fix if fix.endswith("?") else f"it takes a column's name, not a text: {fix}"
                if common:
                    yield Problem(f"no row has '{name}'; {fix}", f"data.columns.{part}")
                else:
                    yield Problem(f"columns.{part}: no row has '{name}'; {fix}", f"data.{self._key}")


def explained_records(file: DataFile, fits: IsHeader, builder: ExampleBuilder, say: Say) -> Iterator[Record]:
    """Returns the file's records. A table in which no header `fits` says which column the builder lacks."""
    tried: list[list[str]] = []
    searching = True

    def is_header(names: list[str]) -> bool:
        nonlocal searching
        found = fits(names)
        if searching := searching and not found:
            tried.append(names)
        return found

    records = file.records(is_header, builder.named, say)
    first = list(islice(records, 1))
    if searching and tried and first and isinstance(first[0][1], BrokenRow):
        first = [(first[0][0], BrokenRow(builder.why_no_header(tried)))]
    searching = False
    return chain(first, records)


def _with_marks(record: Row, whole: Row) -> Row:
    """Puts back for the score functions what had to be ignored for training, such as a label."""
    return {k: v for k, v in whole.items() if k in record or kind_of(k) not in (None, "media")}
