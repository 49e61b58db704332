"""Finds the rows in a JSON object that wraps them, as in {"version": 1, "data": [...]}."""

from dataclasses import dataclass
from typing import Any

from trainer.datasets.lines import IsHeader, Say
from trainer.datasets.rows import BrokenRow, listed
from trainer.sources.data_files import EVAL_SPLITS

WRAPPERS = "data", "rows", "records", "examples", "items", "train"


@dataclass
class Unwrapper:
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
