"""Detects a record's data set format (messages, prompt and answer, a pair), and builds an example."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

from trainer.datasets import composed, hosted, images, instructions
from trainer.datasets.columns import ANSWER, PROMPT, ColumnMapper, ColumnMapping
from trainer.datasets.images import RowImage
from trainer.datasets.instructions import RowRemarks
from trainer.datasets.messages import Message, shared_length
from trainer.datasets.row_shape import RowShape
from trainer.datasets.rows import BrokenRow, PaddedRow, Row, column_name, in_yaml
from trainer.datasets.turns import as_list, as_text, as_tools, as_turns, is_turns, turn, turns_in_text
from trainer.spec.data import Columns, PromptTemplate
from trainer.spec.tasks import TASKS


@dataclass(slots=True)
class Example:
    """A training example as chat messages, whatever format its record had, before it is tokenized."""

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
    images: list[RowImage] = field(default_factory=list)
    """One for each mark in the turns."""
    good: bool = True
    """False if the answer is one to avoid."""
    remarks: RowRemarks = field(default_factory=RowRemarks)
    asked: str | None = None
    """With `data.prompt`, the values of its columns, sorted, without the text around them."""
    text_keys: tuple[str, ...] = ()
    """Of plain text that has other columns beside it: the key of the text, then theirs."""

    def default_system(self, text: str) -> None:
        """Opens the conversation with this system turn, unless it opens with one of its own."""
        turns = self.prompt + self.answer
        if self.template == "never":
            self.remarks.notes.append("data.system has no effect, as plain text has no system turn")
        elif turns and turns[0]["role"] != "system":
            self.prompt, self.template = [turn("system", text), *self.prompt], "needed"


class ExampleBuilder:
    """Converts the records of one data source to examples, for one task."""

    def __init__(
        self,
        task: str,
        columns: Columns,
        ignored: Iterable[str] = (),
        prompt: str | None = None,
        shape: RowShape | None = None,
    ) -> None:
        """`shape` takes the place of the task's own."""
        self._kind = shape or TASKS[task].kind
        self._prompt = PromptTemplate.parse(prompt) if prompt else None
        self._mapper = ColumnMapper(task, self._kind, columns, self._prompt)
        self._others = instructions.UnusedColumnChecker(TASKS[task], columns)
        # Another entry may have no use for a column that this one names.
        self._ignored = {column_name(name) for name in ignored} - self._mapper.mapped
        self._mapping = lru_cache(1024)(self._find_mapping)
        self._is_ignored = lru_cache(1024)(lambda key: column_name(key) in self._ignored)
        self.composes = bool(prompt) or isinstance(columns.completion, tuple)
        """Whether the prompt or the answer is made of several columns."""
        self.seen: set[str] = set()
        """The names of all the columns so far."""
        self.unused: dict[str, None] = {}
        """Those that some row had no use for."""

    @property
    def named(self) -> bool:
        return bool(self._mapper.mapped)

    def is_header(self, names: list[str]) -> bool:
        """Returns whether these are the keys of a row."""
        return self._mapper.fit({column_name(name) for name in names} - self._ignored)

    def why_no_header(self, lines: list[list[str]]) -> str:
        """Returns what is lacking in the line that comes nearest to being the header."""
        mapped = self._mapper.mapped
        nearest = max(lines, key=lambda names: (len(mapped & set(map(column_name, names))), len(names)))
        return self._mapper.misfit(nearest)

    def never_seen(self) -> dict[str, str]:
        """Returns the entries of `data.columns` that no row had."""
        return {part: name for part, name in self._mapper.named.items() if name not in self.seen}

    def kept(self, record: Row) -> Row:
        """Returns the record without the columns of `data.ignore_columns`."""
        if not self._ignored:
            return record
        return type(record)((k, v) for k, v in record.items() if not self._is_ignored(k))

    def examples(self, record: Row) -> list[Example]:
        padded = isinstance(record, PaddedRow)
        if not hosted.KEYS.isdisjoint(record):
            record = hosted.usual_row(record, self._mapper.mapped)
        null = tuple(key for key, value in record.items() if value is None) if None in record.values() else ()
        found, suspects = self._mapping(tuple(record), null)
        layout, asked = found.parts, None
        if "instances" in layout:
            return self._instances(record, layout["instances"])
        if padded or ("tools" in layout and _has_padded_tools(record[layout["tools"]])):
            used = (*layout.values(), *found.in_prompt, *found.in_answer.values())
            record = record | {key: _without_nulls(record[key]) for key in used if key in record}
        if self._prompt:
            prompt, asked = composed.filled_prompt(self._prompt, found.in_prompt, record)
            record = record | {PROMPT: prompt}
        if found.in_answer:
            record = record | {ANSWER: composed.json_answer(found.in_answer, record)}
        if "text" in layout:
            text = as_text(record[layout["text"]], f"'{layout['text']}'")
            example = Example([], [turn("assistant", text)], template="never")
            example.text_keys = (layout["text"], *found.rest) if found.rest else ()
        else:
            parts: list[RowImage | None] = []
            if "images" in self._kind.further_parts:
                record, parts = images.without_parts(record, layout)
            example = self._example(record, layout, RowRemarks())
            example.asked = asked
            if parts or "images" in layout:
                column = record[layout["images"]] if "images" in layout else None
                example.images = images.placed(example.prompt + example.answer, parts, column)
        for key in suspects:
            turns = example.prompt + example.answer
            self._others.check(key, record[key], turns, "text" in layout, example.remarks)
        return self._kind.examples(example, record, layout)

    def _instances(self, record: Row, key: str) -> list[Example]:
        instances = as_list(record[key], "instances")
        if not instances or not all(isinstance(instance, dict) for instance in instances):
            raise BrokenRow("instances must be a list of objects with input and output")
        shared = {name: value for name, value in record.items() if name != key}
        return [example for each in instances for example in self.examples(shared | self.kept(each))]

    def _find_mapping(self, keys: tuple[str, ...], null: tuple[str, ...]) -> tuple[ColumnMapping, list[str]]:
        """Returns a record's layout, and its other keys that look like instructions."""
        self.seen.update(column_name(key) for key in keys)
        layout = self._mapper.find(keys, set(null))
        rest = [] if "instances" in layout.parts else list(layout.rest)
        if self._kind.samples:
            rest = [key for key in rest if not instructions.is_for_rewards(key)]
        self.unused.update(dict.fromkeys(rest[:50] if len(self.unused) < 50 else ()))
        return layout, [key for key in rest if instructions.kind_of(key)]

    def _example(self, record: Row, layout: dict[str, str], remarks: RowRemarks) -> Example:
        def text(part: str) -> str:
            return as_text(record[layout[part]], f"'{layout[part]}'") if part in layout else ""

        def turns(part: str, role: str | None = None) -> list[Message]:
            if part not in layout:
                return []
            if role and part not in in_cells and not is_turns(record[layout[part]]):
                return [turn(role, text(part))]
            return as_turns(record[layout[part]], f"'{layout[part]}'", remarks)

        in_cells = _parts_with_turns_in_text(record, layout, self._kind.trains_each_turn)
        asked = turns("messages") or turns("prompt", "user")
        if asked and text("input").strip():
            asked[-1]["content"] = "\n\n".join(filter(None, (asked[-1]["content"], text("input"))))
        example = Example(
            turns("history") + asked, turns("chosen" if "chosen" in layout else "completion", "assistant")
        )
        example.rejected, example.remarks = turns("rejected", "assistant"), remarks
        if "messages" in layout and not layout.keys() & {"completion", "chosen"}:
            example.prompt, example.answer = [], example.prompt
        elif len(example.answer) > 1 and example.answer[0]["role"] != "assistant":
            _take_prompt_from_answers(example, layout)
        elif not example.prompt and "chosen" in layout:
            example = _split_at_difference(record[layout["chosen"]], record[layout["rejected"]])
            for key in (layout[part] for part in ("system", "tools", "options") if part in layout):
                if not instructions.is_empty(record[key]):
                    fix = "give the prompt a column of its own"
                    remarks.refuse(key, f"has '{key}', but two whole texts have no place for it", fix)
            return replace(example, remarks=remarks)
        elif self._kind.trains_each_turn and len(asked) < len(example.prompt):  # the history's too
            example.prompt, example.answer = [], example.prompt + example.answer
        if system := text("system").strip():
            own = [t["content"].strip() for t in example.prompt + example.answer if t["role"] == "system"]
            if not own:
                example.prompt.insert(0, turn("system", text("system")))
            elif system not in own:
                cause = f"has '{layout['system']}', and another text in a system turn"
                remarks.refuse(layout["system"], cause, "keep one of the two")
        if "tools" in layout:
            example.tools = as_tools(record[layout["tools"]], f"'{layout['tools']}'")
        if "options" in layout:
            example.options = next(iter(as_list(record[layout["options"]], "chat_template_kwargs")), {})
            if not isinstance(example.options, dict):
                raise BrokenRow("chat_template_kwargs must be an object")
        names = {part: column_name(key) for part, key in layout.items()}
        example.prompt_column = names.get("prompt")
        whole = names.get("prompt") == "prompt" and names.get("completion", "completion") == "completion"
        is_text = whole and isinstance(record[layout["prompt"]], str) and not in_cells
        if is_text and len(example.prompt) == 1 and not example.tools:
            example.template = "optional"
        return example


def _parts_with_turns_in_text(record: Row, layout: dict[str, str], trains_each_turn: bool) -> set[str]:
    """Returns the parts whose text is turns as JSON, if their last speaker fits the part."""
    last: dict[str, str] = {}
    for part in "prompt", "completion", "chosen", "rejected":
        key = layout.get(part, ANSWER)
        if key not in (PROMPT, ANSWER) and (turns := turns_in_text(record[key], f"'{key}'")):
            last[part] = turns[-1]["role"]
    asks = "prompt" in last and (last["prompt"] != "assistant" or len(last) > 1)
    answers = {part for part, role in last.items() if part != "prompt" and role == "assistant"}
    if trains_each_turn and answers and not asks and "prompt" in layout:
        first = as_turns(record[layout["completion"]], "completion")[0]
        if first["role"] != "assistant" and first["content"] != record[layout["prompt"]]:
            return set()
    return answers | {"prompt"} if asks else answers


def _has_padded_tools(tools: Any) -> bool:
    """A parameter without a schema shows that the row has been through a table such as Parquet."""
    for tool in tools if isinstance(tools, list) else ():
        for key in "function", "parameters", "properties":
            tool = tool.get(key, tool if key == "function" else None) if isinstance(tool, dict) else None
        if isinstance(tool, dict) and None in tool.values():
            return True
    return False


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _take_prompt_from_answers(example: Example, layout: dict[str, str]) -> None:
    """Makes the turns that two whole conversations share the prompt."""
    before = example.prompt
    if before and example.answer[0]["role"] == "tool":  # they go on from the prompt's call
        return
    shared = shared_length(example.answer[:-1], (example.rejected or example.answer)[:-1])
    if not shared:
        raise BrokenRow("chosen and rejected must begin with the same prompt")
    said = "".join(turn["content"] for turn in example.answer)
    example.prompt = example.answer[:shared]
    if lacking := [turn for turn in before if turn["content"].strip() not in said]:
        only_system = all(turn["role"] == "system" for turn in lacking)
        if only_system or (lacking == before and before[-1]["role"] != "user"):
            example.prompt = lacking + example.prompt
        elif (key := layout.get("prompt") or layout["messages"]) == PROMPT:
            raise BrokenRow("its answer begins with a prompt of its own; remove that, or data.prompt")
        else:
            fix = "make the two alike"
            if "completion" in layout:
                fix += f", or set `columns: {{messages: {in_yaml(layout['completion'])}}}`"
            example.remarks.refuse(key, f"has '{key}', but the answer begins with another prompt", fix)
    example.answer, example.rejected = example.answer[shared:], example.rejected[shared:]


def _split_at_difference(chosen: Any, rejected: Any) -> Example:
    """Makes the common prefix of two whole texts the prompt."""
    both = [chosen, rejected] if isinstance(chosen, str) and isinstance(rejected, str) else [""]
    prompt = both[0][: shared_length(*both)].removesuffix(" ")
    if not prompt:
        raise BrokenRow("has no prompt, and chosen and rejected don't begin alike; set data.columns.prompt")
    answers = ([turn("assistant", text[len(prompt) :])] for text in both)
    return Example([turn("user", prompt)], next(answers), next(answers), template="never")
