"""Reads from a result how the trained model compares with the starting one, given a few shots."""

from dataclasses import dataclass
from typing import Self

from trainer.runs.changes import stored_test
from trainer.runs.noise import PairedTest
from trainer.runs.ranking import Result, block, is_flattered
from trainer.runs.schema import number, numbers


@dataclass(frozen=True)
class PromptedScore:
    """One score of the prompted starting model and of the trained model, on the same rows."""

    name: str
    prompted: float
    tuned: float
    test: PairedTest
    finding: str


@dataclass(frozen=True)
class PromptedResult:
    """The outcome of `eval.shots`: whether tuning beat prompting, by each score."""

    shots: int
    fewer_shots: int
    scores: list[PromptedScore]

    @classmethod
    def of(cls, result: Result | None) -> Self | None:
        stated, scores = block(result, "prompted"), []
        for name in block(stated, "scores"):
            own = block(stated["scores"], name)
            prompted, tuned = number(own.get("prompted")), number(own.get("after"))
            if prompted is not None and tuned is not None and (test := stored_test(block(own, "test"))):
                finding = _finding(test, number(own.get("short_of_room")), is_flattered(result or {}))
                scores.append(PromptedScore(name, prompted, tuned, test, finding))
        counts = numbers(stated)
        return cls(int(counts.get("shots", 0)), int(counts.get("fewer_shots", 0)), scores) if scores else None

    @property
    def title(self) -> str:
        return f"with {self.shots:,} shot{'' if self.shots == 1 else 's'}"

    @property
    def caveat(self) -> str:
        if not self.fewer_shots:
            return ""
        return f"{self.fewer_shots:,} of the rows got fewer shots, as the model has no room for more"

    @property
    def lines(self) -> list[str]:
        lines = [
            f"{each.name}: {each.prompted:.4f} untrained {self.title}, {each.tuned:.4f} tuned; "
            f"{each.finding} ({each.test.p_text})"
            for each in self.scores
        ]
        return [*lines, self.caveat] if self.caveat else lines


def _finding(test: PairedTest, short_of_room: float | None, flattered: bool) -> str:
    if test.within_noise:
        return "no clear difference"
    if test.total < 0:
        return "prompting beat tuning"
    if short_of_room:
        return f"tuning leads, but {short_of_room:,} prompted answers ran out of room"
    return "tuning leads, but its figure is flattered" if flattered else "tuning beat prompting"
