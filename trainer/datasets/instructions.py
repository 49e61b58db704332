"""Obeys or refuses a row's extra fields, such as loss masks, labels and images."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from trainer.datasets.columns import USUAL
from trainer.datasets.messages import Message
from trainer.datasets.rows import Row, column_name, counted, in_yaml
from trainer.spec.data import Columns
from trainer.spec.tasks import TaskSpec

MEDIA = re.compile(r"(image|img|video|audio)s?(_?(url|path|file|name|bytes|base64|data)s?)?|pixel_values")
# What a key is meant to do, by its name in lower case and with _ between its words.
_NAMES: dict[str, str] = {
    "label": r"(.*_)?labels?(_(text|name|id|str|value|\d+)s?)?|kto_tag",
    "mask": r"(.*_|loss|sample)?(mask(s|ed)?|weights?)|mask_.*|(loss|train)_(on|scale|eo[st]).*"
    r"|(is_|do_|should_|do_not_|no_|compute_)?(train(ing|able)?|learn|loss)(_details?)?",
    "system": r"sys(tem)?|(sys(tem)?|developer)_?(prompt|message|msg|text|instruction|content|role)s?",
    "history": r"((chat|conversation|dialog(ue)?|message)_)?history",
    "tools": r"(available_)?(tools|functions)|(tool|function)_(calls|definitions|schemas|specs)",
    "reasoning": r"(reasoning|thinking)(_content)?|thoughts?|rationale|cot|chain_of_thought",
    "options": r"enable_thinking|reasoning_effort|documents|chat_template(_kwargs)?|template_kwargs",
    "good": r"(is_)?(good|correct|accepted|approved|desirable|helpful|thumbs_up|keep|include)",
    "bad": r"(is_)?(bad|incorrect|wrong|rejected|thumbs_down|skip|exclude|excluded|ignore)",
    "rating": r"rating|feedback|quality|verdict|thumbs",
    "margin": r"margins?",
}
_POOR = {"bad", "wrong", "incorrect", "rejected", "negative", "down", "thumbs_down", "false"}
_FOR_THE_TEMPLATE = re.compile(r"enable_thinking|reasoning_effort|chat_template|template_kwargs")
# A turn is only context if one of these is false or 0. With `masked`, it is the other way round.
TRAINS = {"weight", "train", "training", "trainable", "learn"}
TRAINS |= {"loss", "loss_weight", "loss_mask", "step_loss_mask"}
FLAGS = dict.fromkeys(("0", "0.0", "false", "no"), False) | dict.fromkeys(("1", "1.0", "true", "yes"), True)
_MASK_A_TURN = "write `weight: 0` in each turn that isn't to be trained"
FEW = 10  # distinct values, which look like labels even if none comes twice
MOST = 100  # distinct values that look like labels if the average one comes twice
MOST_COLUMNS = 1000
_ANSWERS = {*USUAL["completion"], "category", "class", "sentiment", "intent"}
_IDENTIFIES = re.compile(
    r"(.*_)?(id|uu?id|guid|idx|index|key|number|no|hash|url|uri|link|path|file(name)?|title|date|time(stamp)?|at)"
    r"|unnamed_\d+|index_level_\d+"
)


@dataclass(frozen=True)
class IneffectiveField:
    """A column, or a key of a turn, that looks meant to affect training and wouldn't."""

    column: str
    cause: str
    fix: str = ""
    """How to make it count, if there is a way."""


@dataclass(slots=True)
class RowRemarks:
    """The warnings and errors that arise from reading one row."""

    notes: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    """The keys of its turns that hold something, and aren't used."""
    unheeded: tuple[IneffectiveField, ...] = ()
    """Each refuses the data, unless `data.ignore_columns` lists it."""

    def refuse(self, column: str, cause: str, fix: str = "") -> None:
        self.unheeded += (IneffectiveField(column, cause, fix),)


def is_empty(value: Any) -> bool:
    return value is None or value != value or value in ("", "[]", "{}", [], {})


def words(key: str) -> str:
    """Returns the name with _ between its words, whether it is in camel case or has other marks there."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key[:100]).lower()))


@lru_cache(1024)
def kind_of(key: str) -> str | None:
    """Returns what a key seems meant to do, going by its name: `media`, or a key of `_NAMES`."""
    if MEDIA.fullmatch(column_name(key)):
        return "media"
    name = words(key)
    return next((kind for kind, names in _NAMES.items() if re.fullmatch(names, name)), None)


def is_for_rewards(key: str) -> bool:
    return kind_of(key) != "media" and not _FOR_THE_TEMPLATE.fullmatch(column_name(key))


@dataclass(frozen=True)
class UnusedColumnChecker:
    """Checks whether a row's unused columns look meant to affect training, by their names and values."""

    task: TaskSpec
    columns: Columns

    def check(self, key: str, value: Any, turns: list[Message], plain: bool, remarks: RowRemarks) -> None:
        """`plain` says that the row is plain text, whose labels `LabelDetector` finds."""
        kind = kind_of(key)
        if kind is None or not _says_something(kind, value) or (plain and kind == "label"):
            return
        if kind == "reasoning" and not self.task.kind.trains_each_turn:  # where it is usually that of a judge
            return
        if kind == "margin" and not self.task.is_reward_model:  # Only there would TRL use it.
            return
        if kind in ("system", "reasoning") and isinstance(value, str):
            text = value.strip()
            if any(isinstance(said, str) and text in said for turn in turns for said in turn.values()):
                return
        if self.task.samples and kind != "media":
            remarks.notes.append(f"{key[:40]!r} goes to the reward functions, and not to the chat template")
        else:
            cause, fix = self._why(kind, key, plain)
            remarks.refuse(key, f"has {key[:100]!r}, but {cause}", fix)

    def _why(self, kind: str, key: str, plain: bool) -> tuple[str, str]:
        if kind == "media":
            takes = "sft takes one column of images beside turns (see data.columns.images)"
            return "only text is trained on here", takes if words(key).startswith(("image", "img")) else ""
        if kind in ("label", "good", "bad", "rating"):
            fixes = ["remove the rows that it marks bad"]
            if kind in ("label", "good") and "label" in self.task.kind.label_uses and not plain:
                fixes = [f"if it marks answers good or bad, set `task: kto` and {self._line('label', key)}"]
            if kind == "label" and "completion" in self.task.kind.label_uses:
                fixes.append(f"if it is the answer, set {self._line('completion', key)}")
            return "each row would be trained whatever it says", "; ".join(fixes)
        if kind == "margin":
            return "every pair would be trained alike", ""
        if kind == "mask":
            fix = f"remove the rows to leave out, {_MASK_A_TURN}, or give a file its `weight` in data.train"
            return "every row would be trained alike", fix
        if plain:
            return "only the text would be trained", "name the prompt and its answer in data.columns"
        if kind == "reasoning":
            fix = "to train it, put it at the start of the answer, between <think> and </think>"
            return "the answer would be trained without it", fix
        if kind == "options":
            fix = "put the template's arguments in a column named chat_template_kwargs"
            return "the chat template wouldn't get it", fix
        return "the model wouldn't see it", f"set {self._line(kind, key)}"

    def _line(self, part: str, key: str) -> str:
        """Returns the line of `columns` that maps this part too."""
        named = self.columns.model_dump(exclude_none=True) | {part: key}
        return f"`columns: {{{', '.join(f'{part}: {in_yaml(name)}' for part, name in named.items())}}}`"


def of_turn(keys: Row, role: str, where: str, remarks: RowRemarks) -> bool:
    """Returns whether a turn's further keys say that it isn't to be trained."""
    masked = False
    for key, value in keys.items():
        if is_empty(value):
            continue
        trains = _flag(value) if key in TRAINS or key == "masked" else None
        if trains is not None and trains == (key == "masked"):
            masked = True
        elif trains is not None:
            if role != "assistant" and key != "weight":
                remarks.refuse(key, f"'{key}' asks to train {where}, but only the assistant's turns are")
        elif not _says_something(kind := kind_of(key), value):
            remarks.unused.append(key)
        elif kind == "media":
            remarks.refuse(key, f"{where} has {key[:100]!r}, but only text is trained on")
        else:
            fix = _MASK_A_TURN if kind in ("mask", "label", "good", "bad", "rating") else ""
            remarks.refuse(key, f"{where} has {key[:100]!r}: {str(value)[:20]}, which has no effect", fix)
    return masked


def _says_something(kind: str | None, value: Any) -> bool:
    """A verdict counts only against an answer, and a switch isn't reasoning."""
    if kind is None or is_empty(value) or (isinstance(value, str) and value.isspace()):
        return False
    if kind in ("good", "bad"):
        return _flag(value) is (kind == "bad")
    if kind == "rating":
        return isinstance(value, str | bool) and column_name(str(value)) in _POOR
    return kind != "reasoning" or (_flag(value) is None and value not in ("on", "off"))


def _flag(value: Any) -> bool | None:
    return None if isinstance(value, list | dict) else FLAGS.get(str(value).strip().lower())


@dataclass
class _ColumnValues:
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


class LabelDetector:
    """Finds the unused columns beside plain text that look like labels, by their distinct values."""

    def __init__(self) -> None:
        self._columns: dict[tuple[int, str], _ColumnValues] = {}

    def add(self, record: Row, keys: tuple[str, ...], entry: int, file: str, line: int) -> None:
        """Takes a row's keys: that of its text, then the unused ones."""
        for key in keys[1:]:
            if (column := self._columns.get((entry, key))) is None:
                if len(self._columns) == MOST_COLUMNS:
                    continue
                column = self._columns[entry, key] = _ColumnValues(key, keys[0], (file, line))
            if len(column.values) <= MOST and not is_empty(value := record.get(key)):
                column.rows += 1
                column.values.add(hash(str(value)))

    def found(self) -> Iterator[tuple[str, tuple[IneffectiveField, str, int]]]:
        """Yields each such column's plain name, with its refusal, file and line."""
        for column in self._columns.values():
            if column.looks_like_a_label():
                distinct = len(column.values)
                values = f"over {MOST} values" if distinct > MOST else counted(distinct, "distinct value")
                cause = (
                    f"{column.key[:100]!r} looks like a label ({values}), but only the text would be trained"
                )
                line = f"columns: {{prompt: {in_yaml(column.text)}, completion: {in_yaml(column.key)}}}"
                refusal = IneffectiveField(column.key, cause, f"to train it as the answer, set `{line}`")
                yield column_name(column.key), (refusal, *column.place)
