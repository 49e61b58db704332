"""Defines the `data` block of an experiment."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trainer.errors import suggest
from trainer.location import names_a_run
from trainer.spec.section import ONE_OR_MORE, Count, Section

LITERAL_BRACES = "write {{ and }} for braces that are text"
_BRACES = re.compile(r"(\{\{|\}\}|\{[^{}]*\}|[{}])")


@dataclass(frozen=True)
class PromptTemplate:
    """A text with places for columns. All that stands between two braces is a column's name."""

    columns: tuple[str, ...]
    """The name in each place."""
    pattern: str
    """For `str.format`, which takes the places' values in order."""

    @classmethod
    def parse(cls, text: str) -> "PromptTemplate":
        columns, pieces = [], _BRACES.split(text)
        for index in range(1, len(pieces), 2):
            if (piece := pieces[index]) in ("{{", "}}"):
                continue
            if not (name := piece[1:-1].strip()):
                raise ValueError(
                    f"has a {piece!r} with no column's name; write {{NAME}}, or {LITERAL_BRACES}"
                )
            columns.append(name)
            pieces[index] = "{}"
        if not columns:
            raise ValueError("names no column, so every row would ask the same; write {NAME} where one goes")
        return cls(tuple(columns), "".join(pieces))


def _checked(value: Any) -> Any:
    if isinstance(value, dict):  # as YAML reads a text that begins with a brace
        raise ValueError('must be a text; put it in quotes, as in "{NAME}"')
    if isinstance(value, str):
        PromptTemplate.parse(value)
    return value


Prompt = Annotated[str, BeforeValidator(_checked)]


NAMED_TEMPLATES = ("chatml", "none", "plain")
MAX_WEIGHT = 100

Text = Annotated[str, Field(min_length=1)]
Locations = Annotated[tuple[Text, ...], ONE_OR_MORE]


def _names_an_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"there is no encoding {name!r}; write one such as cp1252 or shift_jis") from None
    return name


Encoding = Annotated[Text, AfterValidator(_names_an_encoding)]


def _one_or_several(value: Any) -> Any:
    """Checks the value here, since a union's own errors would speak of each of its members."""
    names = value if isinstance(value, list | tuple) else [value]
    if value is not None and not (names and all(isinstance(name, str) and name.strip() for name in names)):
        raise ValueError("must be a column's name, or a list of them")
    if len(names) > len({"_".join(str(name).lower().split()) for name in names}):
        raise ValueError("lists a column twice; remove one")
    return value


class Columns(Section):
    """The `data.columns` block: which column holds each part of a row. Others are found by usual names."""

    prompt: Text | None = None
    input: Text | None = None
    """Added to the prompt after a blank line."""
    completion: Annotated[str | tuple[str, ...] | None, BeforeValidator(_one_or_several)] = None
    """A list of columns becomes one JSON object, with these names as its keys."""
    system: Text | None = None
    history: Text | None = None
    """Earlier turns, as [question, answer] pairs."""
    messages: Text | None = None
    tools: Text | None = None
    text: Text | None = None
    chosen: Text | None = None
    rejected: Text | None = None
    images: Text | None = None
    """For sft: an image, or a list of them."""
    label: Text | None = None
    """For kto: whether the answer is good."""

    @model_validator(mode="after")
    def _one_shape(self) -> Self:
        if self.text and len(self.model_dump(exclude_none=True)) > 1:
            raise ValueError("text is a whole row; remove it or the other columns")
        if self.messages and (self.prompt or self.input):
            raise ValueError("messages holds the prompt already; remove it, or prompt and input")
        return self


_HOLD_THE_PROMPT = "prompt", "input", "messages", "text"


def _refuse_two_prompts(prompt: str | None, columns: Columns | None) -> None:
    if prompt and (part := next((part for part in _HOLD_THE_PROMPT if getattr(columns, part, None)), None)):
        raise ValueError(f"prompt and columns.{part} both give the prompt; remove columns.{part}, or prompt")


class Source(Section):
    """An entry of `data.train` or `data.eval` with settings of its own."""

    path: Text
    weight: Annotated[float, Field(gt=0, le=MAX_WEIGHT)] = 1
    """How often an epoch has each of its rows: 3 repeats them, and 0.5 samples half."""
    columns: Columns | None = None
    """In place of `data.columns`."""
    prompt: Prompt | None = None
    """In place of `data.prompt`."""
    max_rows: Count | None = None
    """Read only its first rows."""
    encoding: Encoding | None = None
    """In place of `data.encoding`."""

    @model_validator(mode="after")
    def _one_prompt(self) -> Self:
        _refuse_two_prompts(self.prompt, self.columns)
        if names_a_run(self.path) and (self.columns or self.encoding):
            raise ValueError("the answers of a run take no columns or encoding; remove them")
        return self


def weighted_count(rows: int, weight: float) -> int:
    """Returns a source's number of rows in an epoch, which is at least one."""
    return max(1, round(rows * weight)) if rows else 0


def _entries(value: Any) -> Any:
    """An entry with nothing but a path is that path, so both spellings make one run."""
    entries = [value] if isinstance(value, str | dict | Source) else value
    if not isinstance(entries, list | tuple):
        return entries
    return [_entry(entry, number) for number, entry in enumerate(entries, 1)]


def _entry(entry: Any, number: int) -> str | Source:
    if not isinstance(entry, str | dict | Source):
        raise ValueError(f"entry {number} must be a location, or a block with `path`")
    try:
        source = Source.model_validate({"path": entry} if isinstance(entry, str) else entry)
    except ValidationError as failure:  # a union's own errors would speak of each of its members
        raise ValueError(f"entry {number}: {'; '.join(map(_mistake, failure.errors()))}") from None
    return source.path if source == Source(path=source.path) else source


def _mistake(error: Any) -> str:
    if not error["loc"]:
        return str(error["msg"]).removeprefix("Value error, ")
    *block, name = error["loc"]
    if error["type"] == "extra_forbidden":
        return f"unknown key '{name}'; {suggest(name, (Columns if block else Source).model_fields)}"
    message = "is required" if error["type"] == "missing" else error["msg"].removeprefix("Value error, ")
    return f"{'.'.join(map(str, error['loc']))} {message.replace('Input should', 'must')}"


Entries = Annotated[tuple[str | Source, ...], BeforeValidator(_entries)]


class Data(Section):
    """The `data` block: where a run's rows are, and how they are read."""

    prompts: Text | None = None
    """For generate, in place of `train`: the file or folder to answer."""
    train: Entries = Field(default=(), validate_default=True)
    """A file or folder (relative to the workspace), gs://, nfs://, hf://org/name, run://NAME (its answers),
    or a list of them. An entry may be `{path, weight, columns, prompt, max_rows, encoding}`."""
    eval: Entries = ()
    """Rows to evaluate on, in the same forms, without weights."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of the training rows to hold out for evaluation instead."""
    columns: Columns = Columns()
    """Only where the shape isn't a common one."""
    prompt: Prompt | None = None
    """Each row's prompt, as a text with `{column}` in it. `{{` and `}}` are literal braces."""
    encoding: Encoding | None = None
    """Of text files that are neither UTF-8 nor UTF-16, such as `cp1252`."""
    max_rows: Count | None = None
    """Read only the first rows of `train` or `prompts`, over all its files."""
    chat_template: Text | None = None
    """A Jinja file, Jinja text, `chatml`, `plain` or `none`. Omitted: the model's own."""
    system: Text | None = None
    """A system prompt for the rows that have none. It becomes the default of the saved chat template."""
    train_on: Literal["all", "last"] = "all"
    """Which of a conversation's answers are trained."""
    ignore_columns: Locations = ()
    """Columns to leave out of every row, such as images or labels, and keys of turns that have no effect."""

    @field_validator("train")
    @classmethod
    def _names_rows(cls, entries: Entries, info: ValidationInfo) -> Entries:
        if not entries and "prompts" in info.data and not info.data["prompts"]:  # or it has its own error
            raise ValueError("is required; add the file to train on, or data.prompts for task: generate")
        return entries

    @model_validator(mode="after")
    def _one_source_of_evaluation(self) -> Self:
        _refuse_two_prompts(self.prompt, self.columns)
        if self.eval and self.eval_fraction:
            raise ValueError("set either eval or eval_fraction, not both")
        if any(source.weight != 1 for source in self.sources("eval")):
            raise ValueError("an entry of eval takes no weight; remove it")
        if self.system and not self.system.strip():
            raise ValueError("system is blank; write the prompt, or remove it")
        if self.system and self.chat_template == "none":
            raise ValueError("system needs a chat template; remove it, or chat_template: none")
        return self

    def sources(self, key: str) -> list[Source]:
        """Returns the entries of `train`, `eval` or `prompts`, each in its long form."""
        if key == "prompts":
            return [Source(path=self.prompts)] if self.prompts else []
        return [Source(path=entry) if isinstance(entry, str) else entry for entry in getattr(self, key)]

    def columns_of(self, source: Source) -> Columns:
        """Returns an entry's columns. Its own prompt replaces those of `data.columns` that hold one."""
        if names_a_run(source.path):  # whose rows have the usual names
            return Columns()
        if source.prompt and not source.columns:
            return self.columns.model_copy(update=dict.fromkeys(_HOLD_THE_PROMPT))
        return source.columns or self.columns

    def prompt_of(self, source: Source) -> str | None:
        """Returns an entry's prompt. `data.prompt` doesn't apply if the entry's own columns hold one."""
        if any(getattr(source.columns, part, None) for part in _HOLD_THE_PROMPT):
            return None
        return source.prompt or self.prompt

    def encoding_of(self, source: Source) -> str | None:
        return None if names_a_run(source.path) else source.encoding or self.encoding

    @property
    def chat_template_file(self) -> str | None:
        template = self.chat_template
        if not template or template in NAMED_TEMPLATES or "{{" in template or "{%" in template:
            return None
        return template

    @property
    def generated(self) -> dict[str, str]:
        """The `run://` locations among its rows, each with the key that names it."""
        return {location: f"data.{key}" for key, location in self.row_locations() if names_a_run(location)}

    def row_locations(self) -> Iterator[tuple[str, str]]:
        for key in "train", "eval", "prompts":
            yield from ((key, source.path) for source in self.sources(key))

    def locations(self) -> Iterator[tuple[str, str]]:
        """Yields each key that names a file or folder, with the location."""
        yield from self.row_locations()
        if self.chat_template_file:
            yield "chat_template", self.chat_template_file
