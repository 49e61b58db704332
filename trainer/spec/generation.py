"""Defines the `generate` block, and which other keys a run that only answers prompts has a use for."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, JsonValue, model_validator

from trainer.errors import Problem
from trainer.spec.evaluation import BUILT_IN_SCORES, checked_score
from trainer.spec.judge import JUDGE
from trainer.spec.section import Section
from trainer.spec.training import typed_values

GENERATE = "generate"  # the task, and its block
SAMPLING_TEMPERATURE = 0.8
MOST_TOKENS = 4096  # of an answer with its reasoning, unless a limit is stated
SAMPLER_ROWS = 256  # at most, in a batch. More gain little, and an interruption loses them.

_USED_WHOLE = "task", "model", "method", "requirements", "trust_remote_code", GENERATE
_USED_IN_PART = {
    "data": (
        *("prompts", "prompt", "columns", "encoding", "max_rows"),
        *("chat_template", "system", "ignore_columns"),
    ),
    "train": ("precision", "seed"),
    "eval": ("judge",),
    "checkpoint": ("every_minutes", "every_steps"),
    "compute": ("fast_path",),
}


class Generate(Section):
    """The `generate` block: how `task: generate` answers, and which answers it keeps for training."""

    max_new_tokens: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """The longest answer. Omitted: room to finish, up to 1,024 tokens, or 4,096 with reasoning."""
    score: Annotated[str, AfterValidator(checked_score)] | None = None
    """One score, as in `eval.scores`. It chooses among a prompt's answers, and filters them."""
    min_score: float | None = None
    """The least score of an answer that is kept. Omitted: any above 0."""
    samples: Annotated[int, Field(gt=0, le=64)] = 1
    """How many answers are drawn for each prompt."""
    temperature: Annotated[float, Field(ge=0, le=10)] | None = None
    """Omitted: 0, which is greedy, for one sample, and 0.8 for several."""
    chat_template_kwargs: Annotated[dict[str, JsonValue], AfterValidator(typed_values)] = {}  # noqa: RUF012
    """Arguments for the chat template, such as `enable_thinking`."""

    @model_validator(mode="after")
    def _each_has_an_effect(self) -> Self:
        if self.samples > 1 and not self.score:
            raise ValueError("samples needs a score to choose by; add score, or remove samples")
        if self.min_score is not None and not self.score:
            raise ValueError("min_score needs a score; add score, or remove min_score")
        if self.samples > 1 and self.temperature == 0:
            raise ValueError("at temperature 0 all samples are the same; raise it, or remove samples")
        return self

    @property
    def sampling_temperature(self) -> float:
        if self.temperature is None:
            return SAMPLING_TEMPERATURE if self.samples > 1 else 0
        return self.temperature

    @property
    def needs_reference(self) -> bool:
        return self.score in BUILT_IN_SCORES and self.score != JUDGE

    def passes(self, score: float) -> bool:
        return score > 0 if self.min_score is None else score >= self.min_score


def unused_keys(stated: Mapping[str, Any]) -> Iterator[Problem]:
    """Yields a problem for each of a recipe's stated keys that only training reads."""
    for block, value in stated.items():
        if block in _USED_IN_PART:
            keys = [f"{block}.{key}" for key in value if key not in _USED_IN_PART[block]]
        else:
            keys = [] if block in _USED_WHOLE else [block]
        yield from (Problem(f"has no effect with task: {GENERATE}; remove it", key) for key in keys)
