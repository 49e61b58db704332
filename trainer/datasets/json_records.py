"""Parses JSON Lines, and JSON arrays of any size, one record at a time.

ijson gives no lines, respells 1e3 as 1E+3, takes a repeated key, and refuses the NaN that pandas writes.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any, Self

from trainer.datasets.lines import IsHeader, Record, Say, TextFile, UnreadableFile
from trainer.datasets.rows import MAX_NESTING, MAX_ROW_CHARACTERS, TOO_DEEP, TOO_LONG, BrokenRow, Row, listed
from trainer.sources.data_files import EVAL_SPLITS

CHUNK = 2**20
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff\x1a]*")
WRAPPERS = "data", "rows", "records", "examples", "items", "train"


class SpeltNumber(float):
    """A number that keeps its spelling, so that an answer of 1.10 is trained as 1.10."""

    spelling: str

    def __new__(cls, spelling: str) -> Self:
        number = super().__new__(cls, spelling)
        number.spelling = spelling
        return number


def _object(pairs: list[tuple[str, Any]]) -> Row:
    found = dict(pairs)
    if len(found) < len(pairs):
        for key, value in pairs:
            if found[key] != value:
                raise BrokenRow(f"the key {key[:40]!r} is there twice; remove one")
    return found


DECODER = json.JSONDecoder(parse_float=SpeltNumber, object_pairs_hook=_object, strict=False)


def parse(text: str) -> Any:
    """Parses the one JSON value in a line or a cell."""
    try:
        value, end = _decode(text, 0 if text.startswith("{") else _skip(text, 0))
        if text[end:] != "\n" and _skip(text, end) < len(text):
            raise json.JSONDecodeError("Extra data", text, end)
    except json.JSONDecodeError as error:
        raise BrokenRow(f"{_invalid(error)} (column {error.pos + 1})") from None
    return value


def json_records(
    file: TextFile, by_line: bool, rows_of: Callable[[Any], list[Any]] = lambda value: [value]
) -> Iterator[Record]:
    """Yields the records of either layout. `rows_of` gives the rows of a value outside any array."""
    first = first_line(file)
    if not by_line or spans_lines(first):
        yield from _stream(file, first, rows_of)
        return
    if len(first) > MAX_ROW_CHARACTERS:
        raise UnreadableFile(file.line, TOO_LONG)
    for line in chain([first] if first else [], file):
        if line[0] == "{" or _skip(line, 0) < len(line):
            try:
                yield file.line, _record(parse(line))
            except BrokenRow as error:
                yield file.line, error


def first_line(file: TextFile) -> str:
    while (first := file.readline()) and _skip(first, 0) == len(first):
        pass
    return first


def spans_lines(first: str) -> bool:
    return first.strip() == "{" or first.lstrip().startswith("[")


def _stream(file: TextFile, text: str, rows_of: Callable[[Any], list[Any]]) -> Iterator[Record]:
    """Yields objects one after another, in brackets or not, over any number of lines."""
    line, at, in_array = file.line, 0, False
    while True:
        start = _skip(text, at)
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            text, at = file.read(CHUNK), 0
            if text:
                continue
            if in_array:
                raise UnreadableFile(line, "the list has no closing ']'; is the file cut short?")
            return
        if text[at] == ("]" if in_array else "["):
            in_array, at = not in_array, at + 1
            continue
        try:
            value, end = _decode(text, at)
            rows = [value] if in_array else rows_of(value)
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or len(text) - error.pos < 16
            if unfinished and len(text) - at > MAX_ROW_CHARACTERS:
                raise UnreadableFile(line, TOO_LONG) from None
            if unfinished and (more := file.read(max(CHUNK, len(text) - at))):
                text, at = text[at:] + more, 0
                continue
            raise UnreadableFile(line + text.count("\n", at, error.pos), _invalid(error)) from None
        except BrokenRow as error:
            raise UnreadableFile(line, str(error)) from None
        if end - at > MAX_ROW_CHARACTERS:
            raise UnreadableFile(line, TOO_LONG)
        yield from ((line, _record(each)) for each in rows)
        line, at = line + text.count("\n", at, end), end


def _decode(text: str, start: int) -> tuple[Any, int]:
    try:
        value, end = DECODER.raw_decode(text, start)
    except RecursionError:
        raise BrokenRow(TOO_DEEP) from None
    except json.JSONDecodeError:
        raise
    except ValueError:
        raise BrokenRow("holds a number with thousands of digits; put it in quotes") from None
    if text.count("[", start, end) + text.count("{", start, end) > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            members = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
            level = [member for member in members if isinstance(member, dict | list)]
        if level:
            raise BrokenRow(TOO_DEEP)
    return value, end


def _invalid(error: json.JSONDecodeError) -> str:
    found = error.doc[error.pos : error.pos + 20].partition("\n")[0]
    return f"isn't valid JSON: {error.msg.removesuffix(' at')} at {repr(found) if found else 'the end'}"


def _skip(text: str, at: int) -> int:
    match = BETWEEN_RECORDS.match(text, at)
    return match.end() if match else at


def _record(value: Any) -> Row | BrokenRow:
    if isinstance(value, dict):
        return value
    return BrokenRow('a row must be an object, such as {"prompt": "...", "completion": "..."}')


@dataclass
class JsonUnwrapper:
    """Finds the rows in a JSON object that wraps them, as in {"version": 1, "data": [...]}.

    It takes a file's values in turn. An object that has a row's keys is a row, whatever lists it holds.
    """

    is_row: IsHeader
    key: str
    """`train` or `eval`."""
    say: Say
    values: int = 0
    doubt: str | None = None

    def __call__(self, value: Any) -> list[Any]:
        self.values += 1
        name = self._list_in(value) if isinstance(value, dict) else None
        if self.doubt and self.values > 1:
            raise BrokenRow(self.doubt)
        return value[name] if name else [value]

    def _list_in(self, value: dict[str, Any]) -> str | None:
        lists = {k: v[0] for k, v in value.items() if isinstance(v, list) and v and isinstance(v[0], dict)}
        if not lists or self.is_row(list(value)):
            return None
        names = [name for name, first in lists.items() if self.is_row(list(first))] or list(lists)
        splits = [name for name in (*(EVAL_SPLITS if self.key == "eval" else ()), "train") if name in names]
        usual = [name for name in names if name in WRAPPERS]
        if not splits and len(usual) > 1:
            raise BrokenRow(f"holds several lists of rows ({listed(usual)}); keep one, or name it 'train'")
        name = next(iter(splits or usual), None)
        texts = [key for key, each in value.items() if isinstance(each, str)]
        if name and (others := [*texts, *(other for other in lists if other != name)]):
            self.say(f"only its list '{name}' is read, not {listed(others)}")
        if name and texts:
            self.doubt = (
                f"each object may be a row ({listed(texts)}), or hold rows in '{name}'; "
                "set data.columns for the first, or save that list alone for the second"
            )
        return name
