"""Writes an answered row as a line of answers.jsonl, and as a line of the data set that a student reads."""

from dataclasses import dataclass

from trainer.datasets.answer_files import as_json
from trainer.datasets.columns import USUAL
from trainer.datasets.prompts import PromptRow
from trainer.datasets.rows import Row, column_name
from trainer.datasets.schemas import Example
from trainer.datasets.turns import turn
from trainer.generate.selection import ChosenAnswer
from trainer.runs.answers import KEPT
from trainer.runs.folder import ANSWERS_JSONL, DATASET_JSONL
from trainer.spec import Recipe
from trainer.spec.data import PromptTemplate

SUFFIXES = SCORE, LEFT_OUT = "_score", "_left_out"  # of the further columns, after the answer's name


@dataclass(frozen=True)
class LineWriter:
    """The form of a run's two files."""

    recipe: Recipe
    column: str
    """Of the answer, in answers.jsonl."""

    def lines(self, rows: list[PromptRow], chosen: list[ChosenAnswer]) -> dict[str, list[str]]:
        """Returns the lines of each file, by its name."""
        pairs = list(zip(rows, chosen, strict=True))
        kept = [(row, each) for row, each in pairs if each.outcome == KEPT]
        return {
            ANSWERS_JSONL: [as_json(self._answered(*pair)) for pair in pairs],
            DATASET_JSONL: [as_json(self._for_training(*pair)) for pair in kept],
        }

    def _answered(self, row: PromptRow, chosen: ChosenAnswer) -> Row:
        added: Row = {self.column: chosen.answer.text}
        if self.recipe.generate.score:
            added[self.column + SCORE] = chosen.score
        return (
            row.record | added | {self.column + LEFT_OUT: None if chosen.outcome == KEPT else chosen.outcome}
        )

    def _for_training(self, row: PromptRow, chosen: ChosenAnswer) -> Row:
        """A student words its own system prompt and its own `data.prompt`, so the teacher's are left out."""
        example, data = row.example, self.recipe.data
        assert isinstance(example, Example)
        turns = example.prompt
        if data.system and turns[0] == turn("system", data.system):
            turns = turns[1:]
        own: Row = {}
        parts: Row = {"completion": [{"role": "assistant", **chosen.answer.message()}]}
        parts |= {"tools": example.tools, "options": example.options}
        if data.prompt:
            names = set(map(column_name, PromptTemplate.parse(data.prompt).columns))
            own = {key: value for key, value in row.record.items() if column_name(key) in names}
            parts["history"] = turns[:-1]
        else:
            own = {"prompt": turns}
        return own | {_free_name(part, own): value for part, value in parts.items() if value}


def _free_name(part: str, taken: Row) -> str:
    """Returns a usual name for that part of a row, which the prompt's columns don't have."""
    names = set(map(column_name, taken))
    return next(name for name in USUAL[part] if name not in names)
