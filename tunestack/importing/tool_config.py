"""Reads another tool's settings. Each is removed once it is converted, so that the rest can be listed."""

from __future__ import annotations

import re
import reprlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter, ValidationError

from stacks.config.document import MAX_BYTES, Document
from trainer.errors import BadInput, Problem
from tunestack.importing.reasons import reason

T = TypeVar("T")
EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a block of keys",
}


class ToolConfig:
    """A block of another tool's settings. Each is removed once it is converted, so the rest can be listed."""

    def __init__(
        self, document: Document, notes: list[Problem], errors: list[Problem], prefix: str = ""
    ) -> None:
        self.document, self.values = document, dict(document.values)
        self._notes, self._errors, self._prefix = notes, errors, prefix
        self._blocks: list[ToolConfig] = []
        self._written: dict[str, str] = {}

    def rename(self, key: str, name: str, default: Any = None) -> None:
        """Makes a key's value that of `name`. Messages go on speaking of the key as the file has it."""
        if key in self.values or name not in self.values:
            self._written[name] = key
            if (value := self.values.pop(key, default)) is not None:
                self.values[name] = value

    def take(self, key: str, kind: type[T], default: T) -> T:
        value = self.maybe(key, kind)
        return default if value is None else value

    def maybe(self, key: str, kind: type[T]) -> T | None:
        value = self.values.pop(key, None)
        if value is None:
            return None
        try:
            return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python(value)
        except ValidationError:
            self.error(key, f"must be {EXPECTED.get(kind, 'a list')}, not {reprlib.repr(value)}")
            return None

    def names(self, key: str) -> list[str]:
        """Takes a list, which may also be written with commas."""
        value = self.values.pop(key, [])
        parts = [
            part for each in (value if isinstance(value, list) else [value]) for part in str(each).split(",")
        ]
        return [part.strip() for part in parts if part.strip()]

    def block(self, key: str) -> ToolConfig:
        return self._block(key, self.take(key, dict, {}))

    def blocks(self, key: str) -> list[ToolConfig]:
        entries = self.take(key, list, [])
        if not all(isinstance(entry, dict) for entry in entries):
            self.error(key, "must be a list of blocks of keys")
            return []
        return [self._block(f"{key}.{index}", entry) for index, entry in enumerate(entries)]

    def place(self, key: str, message: str) -> Problem:
        return self.document.place(Problem(message, self._prefix + self._written.get(key, key)))

    def note(self, key: str, message: str) -> None:
        self._notes.append(self.place(key, message))

    def error(self, key: str, message: str) -> None:
        self._errors.append(self.place(key, message))

    def leave(self, key: str, why: str) -> None:
        self.values.pop(key, None)
        self.note(key, f"not carried over: {why}")

    def leave_the_rest(self) -> None:
        for key in list(self.values):
            self.leave(key, reason(key))
        for block in self._blocks:
            block.leave_the_rest()
        if not self._prefix:
            for key in self.document.lines.keys() - self.document.values.keys():
                if "." not in key:
                    self.leave(key, "it has no value")

    def _block(self, key: str, values: dict[str, Any]) -> ToolConfig:
        block = ToolConfig(
            replace(self.document, values=values), self._notes, self._errors, f"{self._prefix}{key}."
        )
        self._blocks.append(block)
        return block


@dataclass
class Launch:
    """Another tool's settings, and what a manifest says about how they are run."""

    config: ToolConfig
    tool: str | None = None
    task: str | None = None
    devices: int | None = None
    files: dict[str, str] = field(default_factory=dict)
    """The texts of the files that the manifest provides, by name."""


def read_documents(path: Path) -> list[Document]:
    text = re.sub(r"(?m)^%YAML.*", "", read_text(path, MAX_BYTES))
    documents, lines_above = [], 0
    for part in re.split(r"(?m)^---(?=\s|$)", text):
        if any(line.partition("#")[0].strip() for line in part.splitlines()):
            documents.append(parse_document("\n" * lines_above + part, str(path)))
        lines_above += part.count("\n")
    if not documents:
        raise BadInput(Problem("is empty", file=str(path)))
    return documents


def read_text(path: Path, limit: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as stream:
            text = stream.read(limit + 1)
    except OSError as error:
        raise BadInput(Problem(f"can't be read: {error.strerror}", file=str(path))) from None
    except UnicodeDecodeError:
        raise BadInput(Problem("isn't UTF-8 text; save the file as UTF-8", file=str(path))) from None
    if len(text) > limit:
        raise BadInput(Problem(f"is larger than the limit of {limit // 1024:,} KiB", file=str(path)))
    return text


def parse_document(text: str, file: str) -> Document:
    """Parses YAML whose scalars stay text, as in an experiment's file."""
    document = Document.parse(text, file)
    if document.problems:
        raise BadInput(*document.problems)
    return document
