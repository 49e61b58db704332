"""Says what `tunestack run` has to add about its results: a sweep's ranking, and scores that are missing."""

from collections.abc import Sequence
from pathlib import Path

from stacks.config.run import Run
from trainer.runs.folder import RESULT_JSON
from trainer.runs.ranking import block
from trainer.runs.record import LocalFiles, RunRecord
from trainer.spec.evaluation import Eval, score_name
from tunestack.runs.handle import RunHandle
from tunestack.runs.site import RunSite
from tunestack.runs.status import status
from tunestack.runs.sweeps import rank_sweep
from tunestack.runs.table import table


def closing_lines(folders: Sequence[tuple[Run, Path]]) -> list[str]:
    """Takes one experiment's runs, each with its folder, which `--set` and `--output` may have changed."""
    lines = list(filter(None, (_missing_scores(run, folder) for run, folder in folders)))
    lines += filter(None, (_missing_benchmarks(run, folder) for run, folder in folders))
    if len(folders) < 2 or folders[0][0].experiment.generates:
        return lines
    first, rows = folders[0][0], []
    site = RunSite(first.root, None)
    for run, folder in folders:
        now = status(found := RunHandle(run.id, site, LocalFiles(folder)))
        now.swept = run.swept
        rows.append((found, now))
    sweep = rank_sweep(first.name, rows, first.experiment.ranking_criterion)
    return [*lines, "", table([now for _, now in sweep.rows], [sweep])]


def _missing_benchmarks(run: Run, folder: Path) -> str:
    record, wanted = RunRecord.at(folder), run.experiment.eval
    if record.result is None or not wanted.benchmarks:
        return ""
    ran = Eval.model_validate(block(record.description.recipe, "eval"))
    if set(wanted.benchmarks) <= set(ran.benchmarks) and wanted.benchmark_rows == ran.benchmark_rows:
        return ""
    fix = f"remove {folder / RESULT_JSON}, and run it again from its last checkpoint"
    return f"{run.id} finished without these eval.benchmarks; to add them, {fix}."


def _missing_scores(run: Run, folder: Path) -> str:
    result = RunRecord.at(folder).result
    if result is None:
        return ""
    names = map(score_name, run.experiment.eval.all_scores)
    missing = [name for name in names if name not in result.score_names]
    if (shots := run.experiment.eval.shots) and block(result, "prompted").get("shots") != shots:
        missing.append(f"eval.shots: {shots}")
    if not missing:
        return ""
    them = "them" if len(missing) > 1 else "it"
    return f"{run.id} finished without {', '.join(missing)}; `tunestack score {folder}` adds {them}."
