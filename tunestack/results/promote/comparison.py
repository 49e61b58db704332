"""Compares a candidate with a model that the environment has, and keeps the figures for the review."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from stacks.cloud.storage import EnvironmentStorage
from stacks.config.promotion import ComparedFigures, Outcome, StoredComparison
from trainer.errors import BadInput
from trainer.local.finished import FinishedRun
from trainer.runs.comparison import TOO_FEW, ModelComparison
from trainer.runs.ranking import FEWEST_IN_A_HALF
from trainer.runs.verdict import BETTER, UNCLEAR, WORSE
from trainer.spec.promoted import BASE, RUN, PromotedModel, promoted_path
from tunestack.results import comparison_text
from tunestack.results.compare import compare_runs
from tunestack.results.promote.transfer import download

OUTCOMES: dict[str, Outcome] = {BETTER: "better", UNCLEAR: "no clear change", WORSE: "worse"}


@dataclass(frozen=True)
class ComparisonOptions:
    """The options of `compare` that `promote` takes too."""

    data: str | None
    scores: Sequence[str]
    max_rows: int | None

    def __str__(self) -> str:
        data = [f"--data {Path(self.data).name}"] if self.data else []
        rows = [f"--max-rows {self.max_rows}"] if self.max_rows else []
        return " ".join([*data, *(f"--score {name}" for name in self.scores), *rows])

    def __bool__(self) -> bool:
        return bool(self.data or self.scores or self.max_rows)


@dataclass(frozen=True)
class Baseline:
    """A promoted model that a candidate is compared with."""

    pin: str
    model: PromotedModel | None
    """None if the storage has lost it."""
    folder: Path

    def fetch(self, storage: EnvironmentStorage, candidate: PromotedModel) -> None:
        if self.model and self.model.weights != candidate.weights:
            files = self.model.files.items()
            wanted = {name: each.bytes for name, each in files if name.startswith((f"{RUN}/", f"{BASE}/"))}
            download(storage.folder(promoted_path(self.pin)), wanted, self.folder)

    def compare(
        self, run: FinishedRun, candidate: PromotedModel, options: ComparisonOptions
    ) -> StoredComparison:
        """An error may quote a row, so it is only printed. One of the user's own options is raised."""
        if not self.model:
            return _impossible("that model isn't in the environment's storage")
        if self.model.weights == candidate.weights:
            return StoredComparison(outcome="same weights")
        try:
            old = FinishedRun.at(self.folder / RUN)
            if (self.folder / BASE).is_dir():
                old = replace(old, moved_base=str(self.folder / BASE))
                old.require_base(str(old.moved_base))
        except BadInput as error:
            print(*error.problems, sep="\n")
            return _impossible("that model's files in the environment's storage are damaged")
        try:
            found = compare_runs(old, run, options.data, list(options.scores), options.max_rows)
        except BadInput as error:
            if options:
                raise
            print(*error.problems, sep="\n")
            return _impossible(
                "the two couldn't be scored on the run's held-out rows, so name rows with --data"
            )
        print(comparison_text.as_text(found))
        return StoredComparison(
            outcome=OUTCOMES.get(found.verdict, "can't be compared"),
            why="" if found.verdict in OUTCOMES else _why_unclear(found),
            options=str(options),
            rows=found.rows,
            worse_rows=len({each.unit for each in found.worsened}),
            scores={
                each.name: ComparedFigures(old=each.old, new=each.new, test=each.test)
                for each in found.scores()
            },
            old_benchmarks=self.model.benchmarks,
        )


def _impossible(why: str) -> StoredComparison:
    return StoredComparison(outcome="can't be compared", why=why)


def _why_unclear(found: ModelComparison) -> str:
    if found.unchecked:
        return "not all training rows of the two are known"
    if found.verdict == TOO_FEW:
        return f"{found.rows} rows are new to both, so name {FEWEST_IN_A_HALF} or more with --data"
    if found.is_all_zero:
        return "both score 0 on every row, so name a score that tells them apart with --score"
    return "too many of the judge's verdicts can't be read"
