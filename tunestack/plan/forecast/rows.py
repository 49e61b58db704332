"""Counts the rows of the workspace's data, and estimates their lengths without a chat template."""

import heapq
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from stacks.workloads import torchtune
from stacks.workloads.workload import Workload
from trainer.datasets import split
from trainer.datasets.files import DataFile, FileListing, listing
from trainer.datasets.json_records import parse
from trainer.datasets.lines import UnreadableFile
from trainer.datasets.reader import RowCounts, RowReader
from trainer.datasets.rows import MAX_PROBLEMS, BrokenRow, Row, counted
from trainer.datasets.schemas import Example, ExampleBuilder
from trainer.errors import BadInput, Problem
from trainer.spec.data import Data
from tunestack.plan.forecast.tokens import TokenCounter

SAMPLE_ROWS = 1000
FURTHER_ROWS = 20  # of each file that lies beyond the sample, since each may have other columns
COMPARED_ROWS = 10_000  # of each key, in search of held-out rows that are also trained on


class RowSize(NamedTuple):
    """The length of a row, as far as the forecast knows it."""

    sequences: tuple[int, ...]
    """The tokens of each: one, or the two sides of a pair. Zeros without a tokenizer."""
    is_text: bool
    held_out: bool | None
    """By `data.eval_fraction`. None for a row that wasn't read."""

    @property
    def longest(self) -> int:
        return max(self.sequences)


@dataclass
class EntrySizes:
    """The lengths of the rows of one entry of `data.train` or `data.eval`."""

    sizes: Counter[RowSize] = field(default_factory=Counter)
    image_tokens: float = 0
    """Of an average row's tokens, those of its images."""


@dataclass
class RowSurvey:
    """The forecast's survey of `data.train` or `data.eval`: its rows' numbers and lengths."""

    entries: list[EntrySizes]
    counts: RowCounts
    prompts: list[int] = field(default_factory=list)
    """The hashes of the first ones, if there is a `data.eval` to compare them with."""
    longest_rows: list[tuple[int, str, int]] = field(default_factory=list)
    """Of the longest that aren't plain text: the fewest tokens that each can have, its file and its line."""
    passed_over: dict[str, str] = field(default_factory=dict)
    """The files in its folders that aren't read, each with the reason."""
    first_image: tuple[str, int] | None = None
    """The file and the line of the first row that has one."""

    @property
    def count(self) -> int:
        return self.counts.read


@cache
def read_rows(
    _digests: tuple[str, ...],
    paths: tuple[Path, ...],
    key: str,
    task: str,
    data: Data,
    tokenizer: Path | None,
    processor: str = "{}",
) -> RowSurvey:
    """Once for a sweep's runs, which share their data. Raises BadInput for broken rows among the first.

    The entries of `data` are at `paths`. `processor` has the settings of the model's processor, as JSON.
    """
    survey = _Surveyor(RowReader(data, task, key), data, TokenCounter(tokenizer, task, json.loads(processor)))
    trained = {source.path for source in data.sources("train")}
    for entry, (path, source) in enumerate(zip(paths, data.sources(key), strict=True)):
        found = listing(str(path), key, entry, source.path in trained, data.encoding_of(source))
        survey.read_entry(found)
    if problems := survey.reader.problems or list(survey.reader.problems_of_the_whole()):
        raise BadInput(*problems)
    return survey.finished()


class _Surveyor:
    """Reads the first rows of each entry, and of the others only their sizes and the longest few."""

    def __init__(self, reader: RowReader, data: Data, counter: TokenCounter) -> None:
        self.reader, self._data, self._counter = reader, data, counter
        self._rows = RowSurvey([], reader.counts)
        self._longest: list[tuple[int, str, int, int, Example]] = []

    def read_entry(self, found: FileListing) -> None:
        self._rows.passed_over |= found.passed_over
        entry, image_tokens = EntrySizes(), list[int]()
        for file in found.files:
            before, room = self.reader.counts.read, self.reader.room(file)
            measured = max(SAMPLE_ROWS - len(image_tokens), FURTHER_ROWS)
            compared = COMPARED_ROWS - len(self._rows.prompts) if self._data.eval else 0
            wanted = max(measured, compared)
            examples = self._first(file, wanted)
            if self.reader.problems:
                continue
            if self._data.eval:
                self._rows.prompts += [split.prompt_hash(example) for _, _, example in examples]
            sample = examples[:measured]
            sizes = [self._size(file, line, example) for line, _, example in sample]
            entry.sizes.update(sizes)
            image_tokens += [self._counter.of_images(example) for _, _, example in sample]
            if len(examples) == wanted or len(examples) > measured:
                further = self._further(file, sample, sizes, room)
                entry.sizes += further
                uncounted = before + len(sample) + further.total() - self.reader.counts.read
                self.reader.count(file, max(0, uncounted))
        entry.image_tokens = fmean(image_tokens or [0])
        self._rows.entries.append(entry)

    def finished(self) -> RowSurvey:
        longest = sorted(self._longest, key=lambda each: each[1:3])
        self._rows.longest_rows = [
            (self._counter.at_least(example), file, line) for _, file, line, _, example in longest
        ]
        return self._rows

    def _first(self, file: DataFile, wanted: int) -> list[tuple[int, Row, Example]]:
        """Reads so many rows. From the first row with images on, every row is checked."""
        rows, builder = self.reader.examples(file), self.reader.builders[file.entry]
        examples = list(islice(rows, wanted))
        for line, _, example in examples:
            self.reader.note(example, file, line)
            self._check_images(file, line, example)
        for line, _, example in rows if self._rows.first_image else ():
            self._check_images(file, line, example)
        for _ in takewhile(lambda _: builder.never_seen(), rows):  # in search of a column that few rows have
            pass
        return examples

    def _check_images(self, file: DataFile, line: int, example: Example) -> None:
        if example.images and not self._rows.first_image:
            self._rows.first_image = file.name, line
        try:
            for image in example.images:
                image.size()
        except BrokenRow as error:
            self.reader.broken(error, file, line)

    def _size(self, file: DataFile, line: int, example: Example) -> RowSize:
        held_out = split.is_held_out(split.prompt_hash(example), self._data.eval_fraction or 0)
        size = RowSize(self._counter.sequences(example), split.is_plain_text(example), held_out)
        if not size.is_text:
            push = heapq.heappush if len(self._longest) < MAX_PROBLEMS else heapq.heappushpop
            push(self._longest, (size.longest, file.name, line, id(example), example))
        return size

    def _further(
        self, file: DataFile, sample: list[tuple[int, Row, Example]], sizes: list[RowSize], room: float
    ) -> Counter[RowSize]:
        """Measures the longest rows beyond the sample, and interpolates the others by their characters."""
        builder, sampled = self.reader.builders[file.entry], len({id(record) for _, record, _ in sample})
        each = len(sample) / sampled  # examples in a record
        records = file.sizes(builder.is_header, builder.named)
        characters = fmean(size for size, _, _ in islice(records, sampled))
        counts, longest = Counter[int](), list[tuple[int, int, int, str | Row | BrokenRow]]()
        most = None if room == float("inf") else max(0, round((room - len(sample)) / each))
        for number, (size, line, record) in enumerate(islice(records, most)):
            counts[size] += 1
            if len(longest) < MAX_PROBLEMS:
                heapq.heappush(longest, (size, number, line, record))
            elif size > longest[0][0]:
                heapq.heapreplace(longest, (size, number, line, record))
        found, measured = Counter[RowSize](), list[int]()
        for size, _, line, record in longest:
            with suppress(BrokenRow):  # which the run will report
                found.update([self._size(file, line, each) for each in self._examples(file, record)])
                counts[size] -= 1
                measured.append(size)
        usual = fmean(size.longest for size in sizes)
        slope = usual / (characters or 1)
        if measured and (beyond := fmean(measured) - characters) > characters / 4:
            slope = (fmean(size.longest for size in found.elements()) - usual) / beyond
        ceiling = max(size.longest for size in (*found, *sizes))
        for size, copies in counts.items():
            tokens = min(ceiling, max(1, round(usual + slope * (size - characters))))
            estimated = RowSize((tokens,) * len(sizes[0].sequences), sizes[0].is_text, None)
            found[estimated] += round(copies * each)
        return +found

    def _examples(self, file: DataFile, record: str | Row | BrokenRow) -> Iterator[Example]:
        row, builder = parse(record) if isinstance(record, str) else record, self.reader.builders[file.entry]
        if not isinstance(row, dict):
            raise BrokenRow("isn't a row")
        for example in builder.examples(builder.kept(row)):
            self.reader.complete(example, file)
            yield example


def too_few_rows(workload: Workload) -> Iterator[Problem]:
    """Reads one step's rows at most, and only of the workspace's own files."""
    run, data = workload.run, workload.run.experiment.data
    if run.experiment.compute.runtime != "torchtune" or not data:
        return
    location, sizes = data.sources("train")[0].path, torchtune.step_sizes(workload)
    if location not in run.inputs or not sizes:
        return
    in_flight, step = sizes
    builder = ExampleBuilder("sft", data.columns)
    files = listing(str(run.inputs[location].path), "train").files
    every = (record for file in files for _, record in file.records(builder.is_header, True))
    records = list(islice(every, step))
    if any(isinstance(record, UnreadableFile) for record in records):  # so the rest couldn't be counted
        return
    rows = len(records)
    dealt = rows + -rows % workload.processes  # its sampler repeats rows until the ranks have equally many
    if dealt < step:
        fitting = dealt // in_flight * in_flight
        fix = f"add rows, or set `global_batch_size: {fitting}`" if fitting else "add rows"
        if rows and not fitting:
            fix += ", or lower it together with compute.micro_batch_size"
        message = (
            f"torchtune would take no step: it drops an incomplete one, a step takes {step:,} rows, "
            f"and {location} has {counted(rows, 'row')}; {fix}"
        )
        yield Problem(message, "train.global_batch_size", f"experiment {run.name}")
