"""Decides which of a record's keys holds each part of a row: by the usual names, or as the user says."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import product

from trainer.datasets.row_shape import RowShape
from trainer.datasets.rows import BrokenRow, column_name, keys_found
from trainer.spec.data import LITERAL_BRACES, Columns, PromptTemplate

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
    "label": ("label", "kto_tag"),
    "images": ("images", "image", "image_paths", "image_path", "image_file", "image_url", "img"),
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
SUFFICIENT = {*USUAL["messages"], *USUAL["prompt"], "text", "chosen", "preferred_output", "contents"}
OPTIONAL = ("input", "system", "history", "tools", "images")
# The keys of the parts that are composed of several columns.
PROMPT, ANSWER = "data.prompt", "data.columns.completion"


@dataclass(frozen=True)
class ColumnMapping:
    """The column that holds each part of a row, by the keys as one record writes them."""

    parts: dict[str, str]
    in_prompt: tuple[str, ...]
    """The key for each place in `data.prompt`."""
    in_answer: dict[str, str]
    """The key for each name that `data.columns.completion` lists."""
    rest: tuple[str, ...]
    """The keys that no part is taken from."""


class ColumnMapper:
    """Works out which columns of a data source's records hold the prompt, the answer and other parts."""

    def __init__(self, task: str, kind: RowShape, columns: Columns, prompt: PromptTemplate | None) -> None:
        self._task, self._kind = task, kind
        written = columns.model_dump(exclude_none=True)
        self._in_prompt = prompt.columns if prompt else ()
        self._in_answer = written.pop("completion") if isinstance(columns.completion, tuple) else ()
        self.named = {part: column_name(name) for part, name in written.items()}
        """The parts that `data.columns` gives one column each."""
        self._needed = {name for part, name in self.named.items() if part not in OPTIONAL}
        self._made = {"prompt": PROMPT} if prompt else {}
        self._made |= {"completion": ANSWER} if self._in_answer else {}
        self._composed = {column_name(name): (name, ANSWER) for name in self._in_answer}
        self._composed |= {column_name(name): (name, PROMPT) for name in self._in_prompt}
        self.mapped = {*self.named.values(), *self._composed}
        """All the columns that the user names."""

    def fit(self, present: Set[str]) -> bool:
        """Returns whether these are the columns of a row."""
        if not self.mapped and present.isdisjoint(SUFFICIENT):
            return False
        return bool(self._parts(present)) or {"chosen", "rejected"} <= present

    def find(self, keys: tuple[str, ...], null: Set[str]) -> ColumnMapping:
        """Returns the layout of a record with these keys, of which some hold null."""
        names = [column_name(key) for key in keys if key not in null]
        written = {column_name(key): key for key in keys if key not in null}
        every = {column_name(key): key for key in keys} | written
        parts = self._parts(written.keys(), every.keys())
        if not parts:
            raise BrokenRow(self.misfit(keys, null))
        used = [*parts.values(), *self._composed]
        if twice := next((name for name in used if names.count(name) > 1), None):
            raise BrokenRow(f"there are two columns named '{twice}'; remove or rename one")
        if self._in_answer and "chosen" in parts:
            raise BrokenRow(f"is a preference pair, whose answers are chosen and rejected; remove {ANSWER}")
        return ColumnMapping(
            {part: self._made.get(part) or written[name] for part, name in parts.items()},
            tuple(every[column_name(name)] for name in self._in_prompt),
            {name: every[column_name(name)] for name in self._in_answer},
            tuple(key for name, key in written.items() if name and name not in used),
        )

    def misfit(self, keys: Sequence[str], null: Set[str] = frozenset()) -> str:
        """Returns why a record with these keys has no layout, with the fix."""
        every, causes = {column_name(key) for key in keys}, []
        present = {column_name(key) for key in keys if key not in null}
        for part, name in self.named.items():
            if name not in present and part not in OPTIONAL:
                causes.append(f"has no '{name}', which data.columns.{part} names")
        absent = [self._composed[name] for name in self._composed if name not in every]
        causes += [f"has no {name[:100]!r}, which {key} names" for name, key in absent]
        found = keys_found(f"{key} (null)" if key in null else key for key in keys)
        if not causes:
            needs = f"task {self._task} needs {self._kind.needs} ({found}); mend the row, or set data.columns"
            return self._kind.misfit(present, found, bool(self._in_prompt)) or needs
        lacks = f"{', and '.join(causes)} ({found})"
        if not absent:
            return lacks
        nearest = [near for name, _ in absent for near in get_close_matches(name, keys, n=1)]
        if len(nearest) == len(absent):
            return f"{lacks}; did you mean {' and '.join(map(repr, nearest))}?"
        braces = f", or {LITERAL_BRACES}" if any(key == PROMPT for _, key in absent) else ""
        return f"{lacks}; write one of those names{braces}"

    def _parts(self, present: Set[str], null: Set[str] = frozenset()) -> dict[str, str]:
        """Returns the parts that the task takes from these columns; none if they don't suffice."""
        if not (self._needed <= present and self._composed.keys() <= present | null):
            return {}
        named, free = self.named | self._made, present - self.mapped
        present = present | set(self._made.values())
        found = {part: [name for name in names if name in free] for part, names in USUAL.items()}
        found |= {part: [name] if name in present else [] for part, name in named.items()}

        def take(*parts: str) -> dict[str, str]:
            return {part: found[part][0] for part in parts if found[part]}

        text = take("text") if "text" in self._kind.further_parts else {}
        if "text" in named:
            return text
        parts = take("system", "tools", "options", *(p for p in self._kind.further_parts if p != "text"))
        paired = self._kind.is_pair(has_label=bool(found["label"]))
        if paired:
            if not (found["chosen"] and found["rejected"]):
                return {}
            parts |= take("chosen", "rejected")
            found["completion"] = []
        if "completion" in named and "messages" not in named and found["prompt"]:
            found["messages"] = []
        if found["messages"] and not named.keys() & {"prompt", "input"}:
            return parts | take("messages", *(part for part in ("completion", "history") if part in named))
        if found["prompt"]:
            pairs = list(product(found["prompt"], found["completion"]))
            if pair := next((pair for pair in PAIRS if pair in pairs), pairs[0] if pairs else None):
                found["prompt"], found["completion"] = [pair[0]], [pair[1]]
            prompt = found["prompt"][0]
            if "input" not in named and prompt in ("prompt", "input", PROMPT):
                found["input"] = []  # a prompt is whole already
            if found["instances"] and not pair:
                return take("instances")
            if pair or paired or self._kind.samples:
                return parts | take("prompt", "input", "history", "completion")
        if paired:
            return parts
        return {} if named else text
