"""Parses a YAML file into plain values, and remembers the line of each key.

Scalars stay text until a field's type says what they are, so `2e-4`, `no` and `1.10` mean what the user
meant.
"""

from __future__ import annotations

import copy
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import yaml

from stacks.config import typos
from trainer.errors import BadInput, Problem

MAX_BYTES = 64 * 1024
MAX_VALUES = 10_000  # with aliases expanded
MAX_CHARACTERS = 128 * 1024  # likewise
MAX_DEPTH = 20

Keys = tuple[str, ...]

_NULLS = {"", "~", "null", "Null", "NULL"}
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "map", "seq")}
_TEXT_BLOCKS = {"env_vars", "args", "node_selector"}  # even `null` is text there
_UNTYPED_BLOCK = "trl"  # no field says what its values are, so YAML does
_FLAT_BLOCKS = {"env_vars", "sweep"}  # a dot in their keys is part of the key


@dataclass
class Document:
    """A parsed YAML file: its plain values, the line of each key, and the mistakes in it."""

    file: str
    values: dict[str, Any] = field(default_factory=dict)
    lines: dict[str, int] = field(default_factory=dict)
    overridden: set[str] = field(default_factory=set)
    problems: list[Problem] = field(default_factory=list)
    unset: list[Keys] = field(default_factory=list)
    """The keys that were given no value, or null. `values` leaves them out, so they take their defaults."""

    @classmethod
    def read(cls, path: Path, file: str) -> Document:
        """Raises BadInput if nothing can be read; lesser mistakes are left in `problems`."""
        try:
            with path.open("rb") as stream:
                source = stream.read(MAX_BYTES + 1)
        except OSError as error:
            raise BadInput(Problem(f"can't be read: {error.strerror}", file=file)) from None
        return cls.parse(source, file)

    @classmethod
    def parse(cls, source: bytes | str, file: str) -> Document:
        document = cls(file)
        values = _Parser(document).parse(source, ())
        if not values:
            raise BadInput(Problem("is empty; add its keys or delete the file", file=file))
        if not isinstance(values, dict):
            raise BadInput(Problem("must hold lines of the form `key: value`", file=file, line=1))
        document.values = values
        return document

    def override(self, assignment: str) -> None:
        """Applies a `--set key=value`. A null value puts the key back to its default."""
        key, equals, text = assignment.partition("=")
        if not equals or not key:
            self.problems.append(Problem("write KEY=VALUE, as in train.max_steps=20", assignment, "--set"))
            return
        if key.count(".") >= MAX_DEPTH:
            self.problems.append(
                Problem(f"has more than the limit of {MAX_DEPTH} parts", f"{key[:40]}...", "--set")
            )
            return
        block = key.partition(".")[0]
        keys = tuple(key.split(".", 1 if block in _FLAT_BLOCKS else -1))
        option = Document("--set")
        try:
            value = text if keys[:-1] == ("env_vars",) else _Parser(option).parse(text, keys)
        except BadInput as error:
            self.problems += [replace(problem, key=key, line=None) for problem in error.problems]
            return
        self.problems += option.problems
        self.unset += option.unset
        swept = self.values.get("sweep")
        if value is None and not (block == "sweep" and isinstance(swept, dict) and keys[-1] in swept):
            self.unset.append(keys)
        self.overridden.add(key)
        if isinstance(self.values.get("sweep"), dict):
            self.values["sweep"].pop(key, None)
        self.values = with_value(self.values, keys, value)

    def place(self, problem: Problem) -> Problem:
        """Returns the problem with this file's name and the line of its key, or of the nearest block."""
        key = problem.key
        if problem.file:
            return problem
        if any(overlap(key, other) for other in self.overridden if key):
            return replace(problem, file="--set")
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return replace(problem, file=self.file, line=self.lines.get(key))


def overlap(key: str, other: str) -> bool:
    """Returns whether two dotted keys are the same, or one lies within the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def flattened(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Returns nested settings by their dotted keys."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def with_value(values: dict[str, Any], keys: Keys, value: Any) -> dict[str, Any]:
    """Returns a copy of `values` with one nested key set, or removed if `value` is None."""
    block = values = copy.deepcopy(values)
    for key in keys[:-1]:
        if not isinstance(block.get(key), dict):
            block[key] = {}
        block = block[key]
    if value is None and keys[0] != _UNTYPED_BLOCK:
        block.pop(keys[-1], None)
    else:
        block[keys[-1]] = value
    return values


class _Parser:
    """A parser of one YAML document, which notes each key's line and each mistake."""

    def __init__(self, document: Document) -> None:
        self.document = document
        self.count = self.characters = 0

    def parse(self, source: bytes | str, keys: Keys) -> Any:
        if len(source) > MAX_BYTES:
            raise self.fatal(f"is larger than the limit of {MAX_BYTES // 1024} KiB")
        try:
            node = yaml.compose(source, yaml.BaseLoader)
        except yaml.MarkedYAMLError as error:
            cause = ", ".join(part for part in (error.context, error.problem) if part)
            fix, line = typos.syntax_fix(error)
            raise self.fatal(f"is not valid YAML ({cause}); {fix}", line) from None
        except yaml.YAMLError:
            raise self.fatal("holds bytes that are not text; save it as UTF-8") from None
        except RecursionError:
            raise self.fatal(f"nests deeper than the limit of {MAX_DEPTH} levels") from None
        return self.value(node, keys, depth=0) if node else None

    def fatal(self, message: str, line: int | None = None) -> BadInput:
        return BadInput(Problem(message, file=self.document.file, line=line))

    def note(self, message: str, keys: Keys, node: yaml.Node) -> None:
        line = node.start_mark.line + 1
        self.document.problems.append(Problem(message, ".".join(keys), self.document.file, line))

    def value(self, node: yaml.Node, keys: Keys, depth: int) -> Any:
        self.count += 1
        if self.count > MAX_VALUES:
            raise self.fatal(f"has more than {MAX_VALUES:,} values once its aliases are expanded")
        self.characters += len(keys[-1] if keys else "") + (
            len(node.value) if isinstance(node, yaml.ScalarNode) else 0
        )
        if self.characters > MAX_CHARACTERS:
            raise self.fatal(f"has more than {MAX_CHARACTERS:,} characters once its aliases are expanded")
        if keys and keys[-1].count(".") >= MAX_DEPTH:
            raise self.fatal(
                f"has a key with more than the limit of {MAX_DEPTH} parts", node.start_mark.line + 1
            )
        if depth > MAX_DEPTH:
            raise self.fatal(f"nests deeper than the limit of {MAX_DEPTH} levels, or an alias holds itself")
        if node.tag not in _TAGS:
            self.note(f"YAML reads {node.tag} as a tag; put the value in quotes", keys, node)
        if isinstance(node, yaml.ScalarNode):
            return self.scalar(node, keys)
        if isinstance(node, yaml.SequenceNode):
            for item, message in typos.split_numbers(node):
                self.note(message, keys, item)
            return [self.value(item, (*keys, str(index)), depth + 1) for index, item in enumerate(node.value)]
        assert isinstance(node, yaml.MappingNode)
        return self.mapping(node, keys, depth)

    def mapping(self, node: yaml.MappingNode, keys: Keys, depth: int) -> dict[str, Any]:
        values: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        lines: dict[str, int] = {}
        bare: dict[yaml.Node, str] = {}
        for key_node, key, message in typos.bare_keys(node):
            if key not in bare.values():
                self.note(message, (*keys, key), key_node)
            bare[key_node] = key
        for key_node, value_node in (entry for entry in node.value if entry[0] not in bare):
            key = key_node.value
            if not isinstance(key, str):
                self.note("a key must be plain text; quote text that starts with { or [", keys, key_node)
            elif key == "<<":
                blocks = self.value(value_node, keys, depth + 1)
                for block in blocks if isinstance(blocks, list) else [blocks]:
                    if isinstance(block, dict):
                        merged = block | merged
                    else:
                        self.note("only blocks of keys can be merged with <<", keys, key_node)
            elif key in lines:
                self.note(f"is also set on line {lines[key]}; keep one of them", (*keys, key), key_node)
            else:
                lines[key] = self.document.lines[".".join((*keys, key))] = key_node.start_mark.line + 1
                values[key] = self.value(value_node, (*keys, key), depth + 1)
        self.document.unset += [(*keys, key) for key, value in values.items() if value is None]
        keep_null = keys[:1] == (_UNTYPED_BLOCK,)
        return {key: value for key, value in (merged | values).items() if keep_null or value is not None}

    def scalar(self, node: yaml.ScalarNode, keys: Keys) -> Any:
        text = node.value
        if "\0" in text:
            self.note("holds a NUL character; remove it", keys, node)
        if node.style or _TEXT_BLOCKS.intersection(keys[:-1]):
            return text
        if text in _NULLS:
            return None
        if ".".join(keys).removeprefix("sweep.").startswith(f"{_UNTYPED_BLOCK}."):
            if text.lower() in ("true", "false"):
                return text.lower() == "true"
            if fix := typos.comma_in_number(text):
                self.note(f"`{text}` isn't a number; {fix}, or quote it if it is text", keys, node)
            with suppress(ValueError):
                if isinstance(number := json.loads(text), int) or math.isfinite(number := float(text)):
                    return number
        return text
