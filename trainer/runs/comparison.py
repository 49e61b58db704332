"""Judges one model against another, by their scores on the same rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trainer.runs.intervals import Estimate, estimate
from trainer.runs.noise import SIGNIFICANCE_LEVEL, PairedTest, difference
from trainer.runs.ranking import FEWEST_IN_A_HALF
from trainer.runs.verdict import BETTER, UNCLEAR, WORSE

TOO_FEW, UNCHECKED = "too few rows to tell", "can't be told"


@dataclass(frozen=True)
class ComparedAnswers:
    """Two models' answers to one question, with their scores."""

    place: str
    """The row's file and line."""
    unit: int
    """The hash of its prompt. Rows that share it are one observation."""
    prompt: str
    reference: str
    old: str
    new: str
    scores: Mapping[str, tuple[float, float]]
    """The old and the new value of each score that applies to both answers."""
    reason: str = ""
    """The judge's, to which the old answer was the first."""

    @property
    def fallen(self) -> list[str]:
        return [name for name, (old, new) in self.scores.items() if new < old]


@dataclass(frozen=True)
class ComparedScore:
    """One score of two models, with the paired test of its rows."""

    name: str
    old: Estimate
    new: Estimate
    test: PairedTest

    @property
    def outcome(self) -> str:
        if self.test.within_noise:
            return UNCLEAR
        return BETTER if self.test.total > 0 else WORSE


@dataclass(frozen=True)
class ModelComparison:
    """The answers of an old and a new model to rows that neither has seen, and what they show."""

    old: str
    new: str
    names: Sequence[str]
    """Of the scores, the most important first."""
    answers: Sequence[ComparedAnswers]
    seen: int
    """How many rows were left out, since either model was trained or chosen on them."""
    unseen: int
    """How many others there are, of which `answers` has a sample."""
    cut_off: tuple[int, int]
    """How many of the old and of the new answers ran out of room."""
    unchecked: Sequence[str] = ()
    """The runs of which some training rows aren't known."""
    judged: str | None = None
    """The score that is each model's share of the judge's preferences. Each pair should have it."""

    @property
    def rows(self) -> int:
        return len({each.unit for each in self.answers})

    @property
    def worsened(self) -> list[ComparedAnswers]:
        return [each for each in self.answers if each.fallen]

    @property
    def unreadable(self) -> int:
        """How many pairs lack a verdict that can be read, in either order."""
        return sum(self.judged not in each.scores for each in self.answers) if self.judged else 0

    @property
    def is_all_zero(self) -> bool:
        """Whether neither model scores anything, so that the scores couldn't show a fall."""
        return not any(any(pair) for each in self.answers for pair in each.scores.values())

    def scores(self) -> list[ComparedScore]:
        compared = []
        for name in self.names:
            scored = [each for each in self.answers if name in each.scores]
            pairs, units = [each.scores[name] for each in scored], [each.unit for each in scored]
            if test := difference(pairs, units):
                old, new = (estimate(side, units) for side in zip(*pairs, strict=True))
                compared.append(ComparedScore(name, old, new, test))
        return compared

    @property
    def verdict(self) -> str:
        """Unreadable verdicts leave it open, unless it would stand if the old model had won them all."""
        found = self._verdict_of_scores
        if found == WORSE or not (self.judged and self.unreadable):
            return found
        lost = [replace(each, scores={self.judged: (1, 0), **each.scores}) for each in self.answers]
        worst = replace(self, answers=lost)._verdict_of_scores
        return found if worst == found else UNCLEAR if worst == UNCLEAR and found == BETTER else UNCHECKED

    @property
    def _verdict_of_scores(self) -> str:
        """As for a run, any score can make it worse, and each after the first has a higher bar to clear."""
        scores = self.scores()
        if self.unchecked:
            return UNCHECKED
        if any(score.outcome == WORSE for score in scores):
            return WORSE
        for position, score in enumerate(scores):
            level = SIGNIFICANCE_LEVEL / (len(scores) if position else 1)
            if score.test.total > 0 and score.test.p_value < level:
                return BETTER
        if not any(score.test.rows >= FEWEST_IN_A_HALF for score in scores):
            return TOO_FEW
        return UNCHECKED if self.is_all_zero else UNCLEAR
