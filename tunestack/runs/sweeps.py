"""Gathers runs' statuses, ranks each sweep by its held-out results, and says how far that can be trusted."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from stacks.config.document import flattened
from trainer.datasets.rows import counted
from trainer.errors import BadInput
from trainer.runs.noise import PairedTest, difference
from trainer.runs.ranking import LOSS, REWARD, has_choosing_rows, ranked
from trainer.runs.verdict import BETTER
from trainer.spec import Recipe
from tunestack.runs.handle import RunHandle
from tunestack.runs.status import DAMAGED, RunStatus, status

Row = tuple[RunHandle, RunStatus]


@dataclass(frozen=True)
class Sweep:
    """The runs of one sweep, ranked by a held-out result."""

    name: str
    criterion: str
    rows: list[Row]
    """Best first, and those without a rank last."""
    lead: PairedTest | None
    """Of the best run over the second, if both have the criterion's value for each of the same rows."""
    same_rows: bool
    """False if the best two differ in their rows or tokens, in a way that their results don't record."""
    divided: bool = False
    """Whether the ranks come from other rows than the figures that are shown."""
    unlike: bool = False
    """Whether the runs were judged on different rows, so that none has a rank."""

    def verdict(self, quote: Callable[[str], str] = str) -> list[str]:
        """Returns sentences on the ranking. `quote` marks the user's own text in them."""
        by_score = self.criterion not in (LOSS, REWARD)
        by = quote(self.criterion) if by_score else f"held-out {self.criterion}"
        placed = [now for _, now in self.rows if now.rank]
        others = [(found, now) for found, now in self.rows if not now.rank]
        lines = []
        if self.unlike:
            fix = "give them the same data.eval, and none of its rows to train on"
            return [
                f"The runs of {quote(self.name)} were judged on different rows, so they aren't ranked; {fix}."
            ]
        if placed:
            swept = f" ({quote(swept_text(placed[0]))})" if placed[0].swept else ""
            so_far = f" so far, of {len(placed)} in {len(self.rows)} runs" if others else ""
            lines.append(f"Best by {by}{so_far}: {quote(placed[0].run)}{swept}.")
            if (verdict := placed[0].verdict) and verdict.outcome != BETTER:
                lines.append(f"Its verdict: {verdict.headline}.")
        if self.divided:
            lines.append(
                "Half of the held-out rows rank the runs, and the other half gives the figures shown."
            )
        if not self.same_rows:
            lines.append("The best two differ in their rows or tokens, so their figures may not compare.")
        elif self.lead and self.lead.within_noise:
            noise = f"the noise of {counted(self.lead.rows, 'held-out row')} ({self.lead.p_text})"
            lines.append(f"Its lead over {quote(placed[1].run)} is within {noise}.")
        if lacking := sum(
            bool(found.record.result and found.record.description.recipe) for found, _ in others
        ):
            fix = "`tunestack score` adds it" if by_score else "set data.eval or data.eval_fraction"
            runs = counted(lacking, "finished run")
            lines.append(f"{runs} of {quote(self.name)} can't be ranked without {by}; {fix}.")
        return lines


def swept_text(status: RunStatus) -> str:
    return " ".join(f"{key}={value}" for key, value in status.swept.items())


def rank_sweeps(rows: Sequence[Row]) -> tuple[list[Row], list[Sweep]]:
    """Sets the statuses' ranks. Returns the rows with each sweep's together, best first, and the sweeps."""
    experiments: dict[str, list[Row]] = {}
    for row in rows:
        experiments.setdefault(row[0].experiment, []).append(row)
    ordered, sweeps = [], []
    for name, all_rows in experiments.items():
        # As in a pipeline, the runs of an experiment's earlier settings don't compete with its present ones.
        rivals = [row for row in all_rows if row[0].run] or [
            row for row in all_rows if row[0].record.description.recipe
        ]
        if _are_rivals(rivals) and (criterion := _criterion(rivals)):
            if not rivals[0][0].run:
                _infer_swept(rivals)
            sweeps.append(rank_sweep(name, rivals, criterion))
            ordered += [*sweeps[-1].rows, *(row for row in all_rows if not row[1].ranked_by)]
        else:
            ordered += all_rows
    return ordered, sweeps


def _are_rivals(rows: Sequence[Row]) -> bool:
    """Runs that only answer prompts have no held-out result to compete by."""
    generates = (
        found.run.experiment.generates if found.run else found.record.description.generates
        for found, _ in rows
    )
    return len({found.id for found, _ in rows}) > 1 and not any(generates)


def rank_sweep(name: str, rows: Sequence[Row], criterion: str) -> Sweep:
    """Sets the ranks of one sweep's statuses. Only finished runs get one."""
    # One run may be there twice, as from a laptop and from a cluster.
    keyed = {f"{found.id} {index}": (found, now) for index, (found, now) in enumerate(rows)}
    results = {
        key: found.record.result
        for key, (found, now) in keyed.items()
        if found.record.result and now.held_out.get(criterion, {}).get("after") is not None
    }
    placed = [keyed[key] for key in ranked(results, criterion)]
    for _, now in rows:
        now.ranked_by = criterion
    divided = len(placed) > 1 and has_choosing_rows(results, criterion)
    for rank, (_, now) in enumerate(placed, 1):
        now.rank = rank
        if len(placed) > 1 and not divided:
            now.flattered, now.verdict = True, now.verdict and now.verdict.flattered()
    lead, same_rows = None, True
    if len(placed) > 1:
        lead, same_rows = _lead(placed[0][0], placed[1][0], criterion, divided)
    if lead:
        placed[0][1].lead_within_noise = lead.within_noise
    ordered = [*placed, *(row for row in rows if not row[1].rank)]
    return Sweep(name, criterion, ordered, lead, same_rows, divided, unlike=bool(results) and not placed)


def _lead(
    best: RunHandle, second: RunHandle, criterion: str, divided: bool
) -> tuple[PairedTest | None, bool]:
    recorded = all(
        each.record.result and each.record.result.held_out.get("fingerprint") for each in (best, second)
    )
    if criterion in (LOSS, REWARD):  # These have no values by row. Another model has other tokens.
        models = {str(each.record.description.recipe.get("model")) for each in (best, second)}
        data = {str(each.record.description.data_fingerprint) for each in (best, second)}
        return None, len(data) == 1 or (recorded and len(models) == 1)
    ours, theirs = (each.record.predictions(divided or None) for each in (best, second))
    if not (ours and theirs):
        return None, True
    if [(row.prompt, row.reference) for row in ours] != [(row.prompt, row.reference) for row in theirs]:
        return None, recorded
    pairs = ((a.values(criterion)[1], b.values(criterion)[1]) for a, b in zip(theirs, ours, strict=True))
    return difference(pairs, [row.unit for row in ours]), True


def present_criterion(found: RunHandle) -> str | None:
    """Returns what the workspace now ranks the run's experiment by. A change to it keeps the runs' ids."""
    return (found.run or found.siblings[0]).experiment.ranking_criterion if found.siblings else None


def _criterion(rows: Sequence[Row]) -> str | None:
    if criterion := present_criterion(rows[0][0]):
        return criterion
    for found, _ in rows:
        with suppress(ValidationError):
            return Recipe.model_validate(found.record.description.recipe).ranking_criterion
    return None


def _infer_swept(rows: Sequence[Row]) -> None:
    """Takes the keys in which the recipes differ for the swept ones, where no experiment names them."""
    recipes = [flattened(found.record.description.recipe) for found, _ in rows]
    shared = [key for key in recipes[0] if all(key in recipe for recipe in recipes)]
    keys = [key for key in shared if any(recipe[key] != recipes[0][key] for recipe in recipes)]
    for (_, now), recipe in zip(rows, recipes, strict=True):
        now.swept = {key: recipe[key] for key in keys}


@dataclass(frozen=True)
class Overview:
    """The statuses of several runs, with each sweep among them ranked."""

    runs: list[RunHandle]
    """Each sweep's are together, best first."""
    statuses: list[RunStatus]
    """In the same order."""
    sweeps: list[Sweep]

    def require_undamaged(self) -> None:
        """Call it last, once the other runs have been shown."""
        if damaged := [now.note for now in self.statuses if now.state == DAMAGED]:
            raise BadInput(*"\n".join(damaged).split("\n"))


def overview(runs: Sequence[RunHandle], whole: bool = False) -> Overview:
    """`whole` checks all of each run's metrics for damage, and not only the latest."""
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda found: status(found, whole), runs)
        rows, sweeps = rank_sweeps(list(zip(runs, statuses, strict=True)))
    return Overview([found for found, _ in rows], [now for _, now in rows], sweeps)
