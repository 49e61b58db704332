"""Defines the `eval` block: when a run is evaluated, its scores, and which step it keeps."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field, model_validator

from trainer.errors import Problem, suggest
from trainer.runs.ranking import LOSS, REWARD
from trainer.spec.data import Text
from trainer.spec.judge import JUDGE, Judge
from trainer.spec.section import ONE_OR_MORE, Count, Section
from trainer.spec.tasks import TASKS

JSON_FIELDS = "json_fields"  # which also gives a figure `json_fields.NAME` for each field
BUILT_IN_SCORES = "exact_match", "contains", "number", "json", JSON_FIELDS, "rouge_l", JUDGE
PREDICTION_KEYS = "prompt", "reference", "before", "after"
PREDICTION_DETAILS = "row", "before_message", "after_message"
PREDICTION_MARKS = "trained", "chooses"  # of the rows that the reported scores leave out
NO_SHOTS_WITH_IMAGES = "can't be used on rows with images; remove it"
NO_SHOTS_FOR_TEXT = "needs prompts with answers, and some held-out rows are plain text; remove it"
BENCHMARK_KEYS = {"benchmarks", "benchmark_rows"}


def names_a_folder(benchmark: str) -> bool:
    return "/" in benchmark


def score_name(score: str) -> str:
    """Returns a built-in score's own name, or the FUNCTION of `FILE.py:FUNCTION`."""
    return score.rpartition(":")[2]


def checked_score(score: str) -> str:
    file, _, function = score.rpartition(":")
    if not (score in BUILT_IN_SCORES or (file.endswith(".py") and function.isidentifier())):
        fix = suggest(score, [*BUILT_IN_SCORES, "FILE.py:FUNCTION"])
        raise ValueError(f"there is no score '{score}'; {fix}")
    if function in (LOSS, REWARD, *PREDICTION_KEYS, *PREDICTION_DETAILS, *PREDICTION_MARKS):
        raise ValueError(f"a score can't be named '{function}', which the results use; rename the function")
    return score


class Eval(Section):
    """The `eval` block: when a run is evaluated, by which scores, and which step it keeps."""

    every_steps: Count | None = None
    """Omitted: after each epoch. There is always an evaluation before training and one at its end."""
    scores: Annotated[tuple[Annotated[str, AfterValidator(checked_score)], ...], ONE_OR_MORE] = ()
    """Any of `exact_match`, `contains`, `number`, `json`, `json_fields`, `rouge_l`, `judge` and
    `FILE.py:FUNCTION`."""
    max_rows: Annotated[int, Field(gt=0, le=100_000)] = 200
    """How many held-out rows are answered and scored. They are a sample by a hash."""
    max_new_tokens: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """The longest answer to score. Omitted: room to finish, up to 1,024 tokens, or 4,096 with reasoning."""
    best: str | None = None
    """`loss`, `reward` or a score. The result is then the best evaluated step, and not the last."""
    patience: Count | None = None
    """Stop after so many evaluations in a row without a better `best`, or else held-out loss or reward."""
    judge: Judge | None = None
    """For the score or the reward `judge`."""
    shots: Annotated[int, Field(gt=0, le=100)] | None = None
    """Also score the untrained model with so many training rows in its prompt, to compare tuning with."""
    benchmarks: Annotated[tuple[Text, ...], ONE_OR_MORE] = ()
    """Tasks of lm-eval, or folders of your own such as `./checks`, to run before and after training."""
    benchmark_rows: Annotated[int, Field(gt=0, le=100_000)] = 500
    """The most rows of each benchmark. The tasks of a group share them."""

    @model_validator(mode="after")
    def _scores_are_distinct(self) -> Self:
        names = [score_name(score) for score in self.scores]
        if self.best not in (None, LOSS, REWARD, *names, *BUILT_IN_SCORES) and ":" not in str(self.best):
            known = dict.fromkeys([LOSS, REWARD, *names, *BUILT_IN_SCORES])
            raise ValueError(f"best: there is no score '{self.best}'; {suggest(str(self.best), known)}")
        names = [score_name(checked_score(score)) for score in self.all_scores]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"two scores are named '{twice}'; remove or rename one")
        return self

    @property
    def all_scores(self) -> tuple[str, ...]:
        """`scores`, and the one that only `best` names."""
        known = None, LOSS, REWARD, *self.scores, *map(score_name, self.scores)
        return self.scores if self.best in known else (*self.scores, str(self.best))

    @property
    def deciding_score(self) -> str | None:
        return next((score for score in self.all_scores if self.best in (score, score_name(score))), None)

    def result_keys(self) -> dict[str, Any]:
        """Returns the keys that decide which step a run ends with. Without `best` or `patience`, none do."""
        if not (self.best or self.patience):
            return {}
        keys = self.model_dump(
            mode="json", exclude_defaults=True, exclude={"scores", "judge", "shots", *BENCHMARK_KEYS}
        )
        if score := self.deciding_score:
            if score == JUDGE and self.judge:
                keys["judge"] = self.judge.identity
            return keys | {"best": score_name(score), "scores": [score]}
        return {key: value for key, value in keys.items() if key not in ("max_rows", "max_new_tokens")}

    def locations(self) -> Iterator[tuple[str, str]]:
        """Yields each key that names a file or folder, with the location."""
        files = (score.rpartition(":")[0] for score in self.all_scores)
        yield from (("scores", file) for file in files if file)
        yield from (("benchmarks", entry) for entry in self.benchmarks if names_a_folder(entry))

    def problems(self, task: str, has_held_out: bool) -> Iterator[Problem]:
        """Yields a problem for keys that don't suit the task or the data."""
        spec = TASKS[task]
        if self.model_dump(exclude_defaults=True, exclude={"judge", *BENCHMARK_KEYS}) and not has_held_out:
            yield Problem("there is nothing to evaluate; set data.eval or data.eval_fraction", "eval")
        if spec.is_reward_model and self.all_scores:
            message = "a reward model writes no answers to score, and its accuracy is reported; remove it"
            yield Problem(message, "eval.scores" if self.scores else "eval.best")
        if self.shots and spec.is_reward_model:
            yield Problem("a reward model writes no answers to score; remove it", "eval.shots")
        elif self.shots and spec.samples:
            yield Problem(f"task: {task} trains on no answers that could be shown; remove it", "eval.shots")
        elif self.shots and not self.all_scores:
            yield Problem("has no effect without eval.scores; add them, or remove it", "eval.shots")
        for key in "max_rows", "max_new_tokens":
            if getattr(self, key) != getattr(Eval(), key) and not self.all_scores:
                yield Problem("has no effect without eval.scores; add them, or remove it", f"eval.{key}")
        if self.benchmarks and spec.is_reward_model:
            yield Problem("a reward model writes no text to benchmark; remove it", "eval.benchmarks")
        if self.benchmark_rows != Eval().benchmark_rows and not self.benchmarks:
            yield Problem(
                "has no effect without eval.benchmarks; add them, or remove it", "eval.benchmark_rows"
            )
        if self.best == (LOSS if spec.samples else REWARD):
            other = REWARD if spec.samples else LOSS
            yield Problem(f"task: {task} has no useful {self.best}; use {other} or a score", "eval.best")
