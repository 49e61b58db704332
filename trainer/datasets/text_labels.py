"""Finds the columns beside plain text that look like its labels."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from trainer.datasets.columns import USUAL
from trainer.datasets.instructions import Unheeded, is_empty, kind_of, words
from trainer.datasets.rows import Row, column_name, counted, in_yaml

FEW = 10  # distinct values, which look like labels even if none comes twice
MOST = 100  # distinct values that look like labels if the average one comes twice
MOST_COLUMNS = 1000
_ANSWERS = {*USUAL["completion"], "category", "class", "sentiment", "intent"}
_IDENTIFIES = re.compile(
    r"(.*_)?(id|uu?id|guid|idx|index|key|number|no|hash|url|uri|link|path|file(name)?|title|date|time(stamp)?|at)"
    r"|unnamed_\d+|index_level_\d+"
)


@dataclass
class _Column:
    """The distinct values so far of one column beside plain text."""

    key: str
    text: str
    """The key of the text beside it."""
    place: tuple[str, int]
    rows: int = 0
    values: set[int] = field(default_factory=set)

    def looks_like_a_label(self) -> bool:
        distinct = len(self.values)
        if kind_of(self.key) == "label" or words(self.key) in _ANSWERS:
            return distinct > 0
        if distinct == self.rows and _IDENTIFIES.fullmatch(words(self.key)):
            return False
        return 1 < distinct <= FEW or 1 < distinct <= min(MOST, self.rows / 2)


class TextLabels:
    """Finds the unused columns beside plain text that look like labels, by their distinct values."""

    def __init__(self) -> None:
        self._columns: dict[tuple[int, str], _Column] = {}

    def add(self, record: Row, keys: tuple[str, ...], entry: int, file: str, line: int) -> None:
        """Takes a row's keys: that of its text, then the unused ones."""
        for key in keys[1:]:
            if (column := self._columns.get((entry, key))) is None:
                if len(self._columns) == MOST_COLUMNS:
                    continue
                column = self._columns[entry, key] = _Column(key, keys[0], (file, line))
            if len(column.values) <= MOST and not is_empty(value := record.get(key)):
                column.rows += 1
                column.values.add(hash(str(value)))

    def found(self) -> Iterator[tuple[str, tuple[Unheeded, str, int]]]:
        """Yields each such column's plain name, with its refusal, file and line."""
        for column in self._columns.values():
            if column.looks_like_a_label():
                distinct = len(column.values)
                values = f"over {MOST} values" if distinct > MOST else counted(distinct, "distinct value")
                cause = (
                    f"{column.key[:100]!r} looks like a label ({values}), but only the text would be trained"
                )
                line = f"columns: {{prompt: {in_yaml(column.text)}, completion: {in_yaml(column.key)}}}"
                refusal = Unheeded(column.key, cause, f"to train it as the answer, set `{line}`")
                yield column_name(column.key), (refusal, *column.place)
