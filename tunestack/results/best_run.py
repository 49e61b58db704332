"""Finds the one finished run that RUN stands for, which in a sweep is the best."""

import sys
from pathlib import Path

from trainer.errors import BadInput
from trainer.local.finished import FinishedRun
from trainer.runs.folder import RESULT_JSON
from trainer.runs.ranking import has_choosing_rows, is_flattered, ranked, value_of
from tunestack.runs.find import local_runs
from tunestack.runs.handle import RunHandle
from tunestack.runs.sweeps import present_criterion


def one_run(name: str) -> FinishedRun:
    found = local_runs(name)
    run = FinishedRun.at(Path(str(found[0].files)) if len(found) == 1 else _best(name, found).folder.path)
    run.require_model()
    return run


def _best(name: str, found: list[RunHandle]) -> FinishedRun:
    """Ranks as `status` does: an experiment's present runs, by the workspace's criterion if it has one."""
    rivals = [each for each in found if each.run] or found
    paths = [Path(str(each.files)) for each in rivals]
    finished = [FinishedRun.unchecked(path) for path in paths if (path / RESULT_JSON).exists()]
    runs = {run.name: run for run in finished}
    if not runs:
        raise BadInput(f"none of the {len(paths)} runs of '{name}' has finished; `tunestack run` it first")
    present = set(filter(None, map(present_criterion, rivals)))
    criterion, *others = present or {run.settings.ranking_criterion for run in finished}
    order = ranked({key: run.result for key, run in runs.items()}, criterion)
    if others or not order:
        raise BadInput(
            f"'{name}' has {len(paths)} runs, and no held-out result to rank them all by; "
            f"name one: {', '.join(runs)}"
        )
    best = runs[order[0]]
    rest = f"; {len(paths) - len(order)} more had no result" if len(order) < len(paths) else ""
    value = value_of(best.result, criterion)
    fair = has_choosing_rows({key: runs[key].result for key in order}, criterion) or len(order) == 1
    figure = f"{value:.4f}" + ("" if fair and not is_flattered(best.result) else ", flattered")
    print(f"Using {best.name}, the best of {len(order)} by {criterion} ({figure}){rest}.", file=sys.stderr)
    return best
