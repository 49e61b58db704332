"""Turns the judge into one of GRPO's reward functions."""

from collections.abc import Callable
from statistics import fmean
from typing import Any

from trainer.chat.parser import Answer
from trainer.distributed import ranks
from trainer.errors import Problem
from trainer.inference.scoring.judge.client import JudgeClient, JudgeRefused
from trainer.inference.scoring.judge.prompts import JudgedRow
from trainer.runs.changes import UNREADABLE_REWARDS
from trainer.spec.judge import JUDGE, KEY

MOST_UNREADABLE_IN_A_ROW = 256


class JudgeReward:
    """The judge's rating of each completion, as a reward function of GRPO. Every rank must call it."""

    def __init__(self, judge: JudgeClient, group: int) -> None:
        self.judge, self.group, self.__name__ = judge, group, JUDGE  # by which TRL logs its mean
        self._unreadable_in_a_row, self._warned = 0, False

    def __call__(
        self,
        prompts: list[Any],
        completions: list[Any],
        reference: list[Any],
        log_metric: Callable[[str, float], None],
        **_: Any,
    ) -> list[float | None]:
        rows, answers = list(map(JudgedRow, prompts, reference)), list(map(_text_of, completions))
        of_ranks = ranks.on_each(lambda: [each and each.value for each in self.judge.rate(rows, answers)])
        self._watch([value for values in of_ranks for value in values])
        own = of_ranks[ranks.rank()]
        log_metric(UNREADABLE_REWARDS, own.count(None) / len(own))
        groups = (own[start : start + self.group] for start in range(0, len(own), self.group))
        return [value for group in groups for value in _without_gaps(group)]

    def _watch(self, values: list[float | None]) -> None:
        unreadable = values.count(None)
        if unreadable and not self._warned:
            self._warned = True
            ranks.say(
                f"warning: {unreadable:,} of {len(values):,} verdicts can't be read, so they favour no "
                f"completion; {UNREADABLE_REWARDS} in the metrics has each step's share"
            )
        self._unreadable_in_a_row = self._unreadable_in_a_row + unreadable if unreadable == len(values) else 0
        if self._unreadable_in_a_row >= MOST_UNREADABLE_IN_A_ROW:
            message = (
                f"none of the last {self._unreadable_in_a_row:,} verdicts can be read, so the run stops; "
                "give the judge a context that holds a prompt with its answer, or choose a more able model"
            )
            raise JudgeRefused(Problem(message, KEY))


def _text_of(completion: Any) -> str:
    """Leaves out the reasoning, as the score does."""
    if isinstance(completion, str):
        return completion
    return Answer(completion[0]["text"], tool_calls=completion[0]["tool_calls"]).text


def _without_gaps(group: list[float | None]) -> list[float | None]:
    """Beside other rewards, TRL would count a None as 0. The group's mean gives no advantage either way."""
    readable = [value for value in group if value is not None]
    return [fmean(readable) if value is None and readable else value for value in group]
