"""Recognises a record's shape by its keys, and gives every shape one form."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import product
from typing import Any, Literal

from trainer.chat import Message, shared_length
from trainer.recipe.data import Columns
from trainer.records.rows import BrokenRow, Row, column_name, keys_found
from trainer.records.turns import as_list, as_text, as_tools, as_turns, is_turns, turn

# Each part of a row, and the names that its column usually has. The first one present is taken.
USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input"),
    "completion": ("completion", "output", "response", "solution", "answer", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text",),
    "chosen": ("chosen",),
    "rejected": ("rejected",),
    "instances": ("instances",),
    "options": ("chat_template_kwargs",),
}
# These belong together, whatever other columns there are.
PAIRS = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
)
NEEDS = {
    "sft": "messages, text, or a prompt and its answer (such as prompt and completion)",
    "dpo": "chosen and rejected",
    "grpo": "a prompt (prompt, question, instruction or messages)",
}
OPTIONAL = ("input", "system", "history", "tools")


@dataclass
class Example:
    prompt: list[Message]
    """Never trained on."""
    answer: list[Message]
    """Its assistant turns are trained on. Of a preference pair, the chosen side."""
    rejected: list[Message] = field(default_factory=list)
    tools: list[Row] = field(default_factory=list)
    options: Row = field(default_factory=dict)
    """Further variables for the chat template."""
    template: Literal["needed", "optional", "never"] = "needed"
    """A `prompt` and its `completion` may be joined as they are; plain text always is."""
    prompt_column: str | None = None


class Shapes:
    def __init__(self, task: str, columns: Columns) -> None:
        self._task = task
        self._named = {
            part: column_name(name) for part, name in columns.model_dump(exclude_none=True).items()
        }
        self._layout = lru_cache(1024)(self._find_layout)
        self.seen: set[str] = set()
        """The names of all the columns so far."""

    def is_header(self, names: list[str]) -> bool:
        present = {column_name(name) for name in names}
        return bool(self._parts(present)) or {"chosen", "rejected"} <= present

    def never_seen(self) -> dict[str, str]:
        """Entries of `data.columns` that no row had."""
        return {part: name for part, name in self._named.items() if name not in self.seen}

    def examples(self, record: Row) -> list[Example]:
        layout = self._layout(tuple(record), tuple(key for key, value in record.items() if value is None))
        if "instances" not in layout:
            return [self._example(record, layout)]
        instances = as_list(record[layout["instances"]], "instances")
        if not instances or not all(isinstance(instance, dict) for instance in instances):
            raise BrokenRow("instances must be a list of objects with input and output")
        shared = {key: value for key, value in record.items() if key != layout["instances"]}
        return [example for instance in instances for example in self.examples(shared | instance)]

    def _find_layout(self, keys: tuple[str, ...], null: tuple[str, ...]) -> dict[str, str]:
        """Each part that a record with these keys has, and its key."""
        self.seen.update(column_name(key) for key in keys)
        written = {column_name(key): key for key in keys if key not in null}
        parts = self._parts(written)
        if not parts:
            raise BrokenRow(self._no_shape(keys, null, written))
        names = [column_name(key) for key in keys if key not in null]
        if twice := next((name for name in parts.values() if names.count(name) > 1), None):
            raise BrokenRow(f"there are two columns named '{twice}'; remove or rename one")
        return {part: written[name] for part, name in parts.items()}

    def _parts(self, present: Iterable[str]) -> dict[str, str]:
        """The parts that the task takes from these columns; none if they don't suffice."""
        named, present = self._named, set(present)
        if any(name not in present for part, name in named.items() if part not in OPTIONAL):
            return {}
        free = present - set(named.values())
        found = {part: [name for name in names if name in free] for part, names in USUAL.items()}
        found |= {part: [name] if name in present else [] for part, name in named.items()}

        def take(*parts: str) -> dict[str, str]:
            return {part: found[part][0] for part in parts if found[part]}

        if "text" in named:
            return take("text") if self._task == "sft" else {}
        parts = take("system", "tools", "options")
        if self._task == "dpo":
            if not (found["chosen"] and found["rejected"]):
                return {}
            parts |= take("chosen", "rejected")
            found["completion"] = []
        if "completion" in named and "messages" not in named and found["prompt"]:
            found["messages"] = []
        if found["messages"] and not named.keys() & {"prompt", "input"}:
            return parts | take("messages", *(["completion"] if "completion" in named else []))
        if found["prompt"]:
            pairs = list(product(found["prompt"], found["completion"]))
            if pair := next((pair for pair in PAIRS if pair in pairs), pairs[0] if pairs else None):
                found["prompt"], found["completion"] = [pair[0]], [pair[1]]
            prompt = found["prompt"][0]
            if "input" not in named and prompt in ("prompt", "input"):
                found["input"] = []  # a prompt is whole already
            if found["instances"] and not pair:
                return take("instances")
            if pair or self._task != "sft":
                return parts | take("prompt", "input", "history", "completion")
        if self._task == "dpo":
            return parts
        return take("text") if self._task == "sft" and not named else {}

    def _no_shape(self, keys: tuple[str, ...], null: tuple[str, ...], present: dict[str, str]) -> str:
        found = keys_found(f"{key} (null)" if key in null else key for key in keys)
        for part, name in self._named.items():
            if name not in present and part not in OPTIONAL:
                return f"has no '{name}', which data.columns.{part} names ({found})"
        if self._task == "sft" and {"chosen", "rejected"} <= present.keys():
            return f"is a preference pair ({found}); set task: dpo, or data.columns: {{completion: chosen}}"
        return f"task {self._task} needs {NEEDS[self._task]} ({found}); mend the row, or set data.columns"

    def _example(self, record: Row, layout: dict[str, str]) -> Example:
        def text(part: str) -> str:
            return as_text(record[layout[part]], f"'{layout[part]}'") if part in layout else ""

        def turns(part: str, role: str | None = None) -> list[Message]:
            if part not in layout:
                return []
            if role and not is_turns(record[layout[part]]):
                return [turn(role, text(part))]
            return as_turns(record[layout[part]], f"'{layout[part]}'")

        if "text" in layout:
            return Example([], [turn("assistant", text("text"))], template="never")
        asked = turns("messages") or turns("prompt", "user")
        if asked and text("input").strip():
            asked[-1]["content"] = "\n\n".join(filter(None, (asked[-1]["content"], text("input"))))
        example = Example(
            turns("history") + asked, turns("chosen" if "chosen" in layout else "completion", "assistant")
        )
        example.rejected = turns("rejected", "assistant")
        if "messages" in layout and not layout.keys() & {"completion", "chosen"}:
            example.prompt, example.answer = [], example.prompt
        elif len(example.answer) > 1 and example.answer[0]["role"] != "assistant":
            _take_prompt_from_answers(example)
        elif not example.prompt and "chosen" in layout:
            return _split_at_difference(record[layout["chosen"]], record[layout["rejected"]])
        elif self._task == "sft" and len(asked) < len(
            example.prompt
        ):  # the history's answers are trained too
            example.prompt, example.answer = [], example.prompt + example.answer
        if text("system").strip() and not any(t["role"] == "system" for t in example.prompt + example.answer):
            example.prompt.insert(0, turn("system", text("system")))
        if "tools" in layout:
            example.tools = as_tools(record[layout["tools"]], f"'{layout['tools']}'")
        if "options" in layout:
            example.options = next(iter(as_list(record[layout["options"]], "chat_template_kwargs")), {})
        names = {part: column_name(key) for part, key in layout.items()}
        example.prompt_column = names.get("prompt")
        whole = names.get("prompt") == "prompt" and names.get("completion", "completion") == "completion"
        if (
            whole
            and len(example.prompt) == 1
            and not example.tools
            and isinstance(record[layout["prompt"]], str)
        ):
            example.template = "optional"
        return example


def _take_prompt_from_answers(example: Example) -> None:
    """The answers are whole conversations: the turns that they share are the prompt."""
    shared = shared_length(example.answer[:-1], (example.rejected or example.answer)[:-1])
    if not shared:
        raise BrokenRow("chosen and rejected must begin with the same prompt")
    example.prompt = example.answer[:shared]
    example.answer, example.rejected = example.answer[shared:], example.rejected[shared:]


def _split_at_difference(chosen: Any, rejected: Any) -> Example:
    """Two whole texts: the words that they begin with are the prompt."""
    both = [chosen, rejected] if isinstance(chosen, str) and isinstance(rejected, str) else [""]
    prompt = both[0][: shared_length(*both)].removesuffix(" ")
    if not prompt:
        raise BrokenRow("has no prompt, and chosen and rejected don't begin alike; set data.columns.prompt")
    answers = ([turn("assistant", text[len(prompt) :])] for text in both)
    return Example([turn("user", prompt)], next(answers), next(answers), template="never")
