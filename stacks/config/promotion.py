"""Reads the record that `promote` leaves in the workspace for a pin, and decides whether that may deploy."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StringConstraints, ValidationError

from trainer.errors import BadInput, Problem
from trainer.runs.folder import parse_json
from trainer.runs.intervals import Estimate
from trainer.runs.noise import PairedTest
from trainer.spec import Section
from trainer.spec.promoted import PIN, Benchmark, PromotedModel, digest_in

PROMOTIONS = "promotions"  # in the workspace
MOST_BYTES = 2**20
Pin = Annotated[str, StringConstraints(pattern=f"^{PIN}$")]
Outcome = Literal["better", "no clear change", "same weights", "worse", "can't be compared"]
REFUSED: tuple[Outcome, ...] = ("worse", "can't be compared")


class ComparedFigures(Section):
    """One score of the earlier model and of the candidate, with the paired test of its rows."""

    old: Estimate
    new: Estimate
    test: PairedTest


class StoredComparison(Section):
    """The figures of a candidate against one earlier model. They hold no row's text."""

    outcome: Outcome
    why: str = ""
    """Why it can't be compared, in our own words."""
    options: str = ""
    """Those of `promote` that chose other rows or scores than the run's."""
    rows: int = 0
    worse_rows: int = 0
    scores: dict[str, ComparedFigures] = Field(default_factory=dict)
    old_benchmarks: dict[str, Benchmark] = Field(default_factory=dict)


class Promotion(Section):
    """The record of a model's promotion under one name: the model, and how it compared."""

    follows: Pin | None = None
    """The model that was pinned until then."""
    comparisons: dict[Pin, StoredComparison] = Field(default_factory=dict)
    model: PromotedModel

    @classmethod
    def read(cls, root: Path, environment: str, name: str, pin: str) -> "Promotion":
        file, key = promotion_path(environment, name, pin), f"serve.{name}.model"
        fix = f"restore it from git, or run `tunestack promote RUN --to {environment} --as {name}`"
        try:
            with (root / file).open("rb") as stream:
                found = cls.model_validate(parse_json(stream.read(MOST_BYTES)))
        except OSError as error:
            raise BadInput(
                Problem(f"its record {file} can't be read ({error.strerror}); {fix}", key)
            ) from None
        except ValidationError:
            message = f"its record {file} is damaged, or a newer tunestack's; {fix}"
            raise BadInput(Problem(message, key)) from None
        if found.model.pin != pin:
            raise BadInput(Problem(f"its record {file} has been edited, or is another model's; {fix}", key))
        return found


def promotion_path(environment: str, name: str, pin: str) -> str:
    return f"{PROMOTIONS}/{environment}/{name}/{digest_in(pin)}.json"


@dataclass(frozen=True)
class GateDecision:
    """The gate's finding on a pin: what it would replace, how it compared, and whether it may deploy."""

    kind: Literal["first", "current", "revert", "candidate"]
    baseline: str | None = None
    """The pin that a candidate must be no worse than, or its digest if it wasn't compared with that."""
    comparison: StoredComparison | None = None
    is_accepted: bool = False

    @classmethod
    def of(cls, promotion: Promotion, accept: str | None, served: Sequence[str]) -> "GateDecision":
        """`served` has the digests of the models that have served under the name, the latest last.

        A candidate is held to the one that serves, and not to the last pin, which may have been refused.
        """
        model = promotion.model
        if model.digest in served:
            return cls("current" if model.digest == served[-1] else "revert")
        if not (baseline := served[-1] if served else promotion.follows):
            return cls("first")
        for pin, comparison in promotion.comparisons.items():
            if digest_in(pin) == digest_in(baseline):
                return cls("candidate", pin, comparison, accept == model.pin)
        why = "that model wasn't pinned or serving when this one was promoted, so promote it again"
        unknown = StoredComparison(outcome="can't be compared", why=why)
        return cls("candidate", baseline, unknown, accept == model.pin)

    @property
    def objects(self) -> bool:
        return bool(self.comparison and self.comparison.outcome in REFUSED)

    def refusal(self, pin: str) -> str | None:
        if self.is_accepted or not (self.objects and self.comparison):
            return None
        if self.comparison.outcome == "worse":
            finding = f"is worse than {self.baseline} beyond noise"
        else:
            finding = f"can't be compared with {self.baseline}: {self.comparison.why}"
        return f"{pin} {finding}; revert the pin, or add `accept: {pin}` beside it"
