"""Writes a finished run's result.json, prints its summary, and copies a run on NFS to the bucket."""

import os
import shutil
import textwrap
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

from trainer import variables
from trainer.datasets.rows import counted
from trainer.inference.scoring.comparison import Comparison
from trainer.runs import folder as run_folder
from trainer.runs.causes import curve_of
from trainer.runs.folder import RunFolder, write_json
from trainer.runs.noise import difference
from trainer.runs.ranking import FLATTERED, LOSS, block, caveats, is_flattered, metric_of
from trainer.runs.verdict import Verdict, with_verdict, worse
from trainer.storage.base import files_in
from trainer.supervisor.parents import ENDED_WORSE
from trainer.tasks.base import Task
from trainer.tokenize import TokenizedDataset
from trainer.tokenize.questions import Question
from trainer.train.progress import History

Result = dict[str, Any]
Metrics = Mapping[str, float]
SCORE_KEYS = "scores", "scored_rows", "scored_answers", "score_errors", "cut_off", "max_new_tokens"
MEASURES = "eval_loss", "eval_reward", "eval_accuracy"
TERMINATION_LOG = "/dev/termination-log"  # Kubernetes puts its text in the pod's status.


def totals(history: History) -> dict[str, Any]:
    return {
        "steps": len(history.steps),
        "tokens": sum(line["tokens"] for line in history.steps),
        "seconds": round(sum(line["seconds"] for line in history.steps), 2),
        "loss": history.latest["loss"],
    }


def held_out_figures(
    task: Task, data: TokenizedDataset, history: History, step: int, reported: Metrics
) -> Result:
    """Returns the figures of the kept `step`. `reported` are its metrics on the rows that don't choose."""
    figures = _before_and_after(history.before, history.steps[step - 1])
    account: Result = {"held_out": asdict(data.held_out)} if data.held_out.rows else {}
    account |= {"curve": curve_of(history.steps, step)} | _held_out_test(task, data, history)
    if task.recipe.eval.deciding_score:
        metric = metric_of(task.recipe.stopping_criterion)
        failed = sum("eval_loss" in line and metric not in line for line in history.steps)
        account |= {"unscored_evaluations": failed} if failed else {}
    if not (data.eval and data.reporting):
        return figures | account
    apart, sides = _before_and_after(history.reported_before, reported), (data.eval, data.reporting)
    units = [sum(map(task.units, rows)) if not task.recipe.task_spec.samples else len(rows) for rows in sides]
    together = {key: fmean((figures[key], apart[key]), units) for key in figures.keys() & apart.keys()}
    return apart | account | {"choosing": figures, "all_rows": dict(sorted(together.items()))}


def _held_out_test(task: Task, data: TokenizedDataset, history: History) -> Result:
    """Tests the change in the task's held-out measure. Rows with one prompt are one observation."""
    before = {number: total / weight for number, total, weight in history.tally_before}
    parts = [part for part in task.parts if part[0] in before]
    sign = -1 if task.judged_by == LOSS else 1  # so that a row that got better counts as one
    pairs = [(sign * before[number] * weight, sign * total) for number, total, weight in parts]
    test = difference(pairs, [int(data.reported_prompts[number]) for number, _, _ in parts])
    if not test:
        return {}
    rows = len(set(data.reported_prompts.tolist()))  # of which some were tallied together
    return {"held_out_test": {"by": task.judged_by, **asdict(test), "rows": rows}}


def _before_and_after(before: Metrics, after: Metrics) -> Result:
    return {
        f"{name}_{when}": metrics[name]
        for name in MEASURES
        for when, metrics in (("before", before), ("after", after))
        if name in after and name in metrics
    }


def with_scores(result: Result, comparison: Comparison, data: TokenizedDataset) -> Result:
    """Returns the result with these scores in place of its own, their rows' account and a new verdict."""
    scores = comparison.result_keys()
    merged = _without_scores(result) | scores
    for part in "choosing", "all_rows":
        if part in merged:
            merged[part] = _without_scores(block(result, part)) | scores.get(part, {})
    if data.held_out.rows:
        account = asdict(data.held_out) | {"flattered": data.held_out.flattered or is_flattered(result)}
        del account["fingerprint"]  # which is of the rows that gave the loss
        account |= {"scored_fingerprint": data.scored_fingerprint} if scores else {}
        merged["held_out"] = block(result, "held_out") | account
    questions = comparison.scorer.questions
    lines = list(map(_as_judged, comparison.predictions(), questions))
    return with_verdict(merged, lines, [question.prompt_hash for question in questions])


def _as_judged(line: Result, question: Question) -> Result:
    """Plain text has no end to wait for, so an answer that is as long as its reference had room enough."""
    if not isinstance(question.prompt, str):
        return line
    long_enough = (when for when in ("before", "after") if len(line[when]) >= len(line["reference"]))
    return line | {f"{when}_message": {"content": line[when]} for when in long_enough}


def _without_scores(figures: Result) -> Result:
    return {key: value for key, value in figures.items() if key not in SCORE_KEYS}


def summary_lines(result: Mapping[str, Any]) -> list[str]:
    """Returns the held-out figures and scores before and after, their rows' account and the verdict."""

    def change(before: float | None, after: float | None) -> str:
        first, last = ("no value" if value is None else f"{value:.4f}" for value in (before, after))
        return f"{first} before, {last} after"

    lines = [
        f"held-out {name.removeprefix('eval_')}: {change(result.get(f'{name}_before'), after)}"
        for name in MEASURES
        if (after := result.get(f"{name}_after")) is not None
    ]
    for name, score in result.get("scores", {}).items():
        lines.append(f"{name}: {change(**score)}, on {counted(result['scored_rows'], 'row')}")
    verdict = Verdict.of(result)
    return [
        *lines,
        *([f"flattered: {FLATTERED}"] if lines and is_flattered(result) else []),
        *caveats(result),
        *([f"verdict: {verdict.lines[0]}", *verdict.details] if verdict else []),
    ]


def report_result(folder: RunFolder, result: Result, samples: list[dict[str, str]], scratch: Path) -> None:
    """Writes result.json, which finishes the run."""
    result = result | {"samples": samples}
    lines = [*(show(sample) + "\n" for sample in samples), *summary_lines(result)]
    kept = f", and kept step {best['step']}, the best by {best['by']}" if (best := result.get("best")) else ""
    lines.append(f"trained for {result['steps']} steps{kept}; the result is in {folder.model}")
    if url := os.environ.get(variables.COPY_URL):  # first, so that a copy that fails is tried again
        _copy_to_bucket(folder, result, url, scratch / "copy")
        lines.append(f"it was copied to {url}")
    folder.write(run_folder.RESULT_JSON, result)
    print("\n".join(lines), flush=True)
    if worse(result):  # The supervisor then ends a child before it gets a node.
        with suppress(OSError), Path(TERMINATION_LOG).open("r+") as log:  # Only a pod has the file.
            log.write(ENDED_WORSE)
    if url := os.environ.get(variables.OUTPUT_URL):
        from trainer.storage.bucket import BucketStorage

        with suppress(OSError):  # The run is finished all the same, and the next `up` makes up for it.
            BucketStorage(folder, url).let_checkpoints_expire()


def _copy_to_bucket(folder: RunFolder, result: dict[str, Any], url: str, staging: Path) -> None:
    """Copies all but what only resuming needs, and the result last."""
    from trainer.storage.bucket import BucketStorage

    bucket = BucketStorage(folder, url)
    bucket.remove_all(run_folder.MODEL)
    bucket.put_all(run_folder.MODEL, folder.model)
    bucket.put_all(run_folder.TENSORBOARD, folder.path / run_folder.TENSORBOARD)
    for name in files_in(folder.path / run_folder.ROWS):
        if not name.startswith(f"{run_folder.TOKENS}/"):
            bucket.put(f"{run_folder.ROWS}/{name}", folder.path / run_folder.ROWS / name)
    staging.mkdir()
    for name in files_in(folder.logs):  # the launchers are still writing these
        shutil.copyfile(folder.logs / name, staging / name)
    bucket.put_all(run_folder.LOGS, staging)
    predictions = [run_folder.PREDICTIONS_JSONL] if "scores" in result else []
    for name in run_folder.RUN_JSON, run_folder.METRICS_JSONL, *predictions:
        bucket.put(name, folder.path / name)
    bucket.remove(run_folder.ENDED_JSON)
    write_json(staging / run_folder.RESULT_JSON, result)
    bucket.put(run_folder.RESULT_JSON, staging / run_folder.RESULT_JSON)


PROMPT_CHARACTERS_SHOWN = 300


def show(sample: Mapping[str, str]) -> str:
    """Formats a sample for the terminal. A prompt's end says most, so its start is what is cut."""
    texts = {name: " ".join(text.split()) for name, text in sample.items()}
    if len(texts["prompt"]) > PROMPT_CHARACTERS_SHOWN:
        texts["prompt"] = "..." + texts["prompt"][-PROMPT_CHARACTERS_SHOWN:]
    return "\n".join(
        textwrap.fill(
            "".join(filter(str.isprintable, text)) or "(nothing)",
            width=100,
            max_lines=4,
            initial_indent=f"{name + ':':<11}",
            subsequent_indent=" " * 11,
        )
        for name, text in texts.items()
        if text or name != "reference"
    )
