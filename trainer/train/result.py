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
from trainer.inference.scoring.scores import Comparison
from trainer.runs import folder as run_folder
from trainer.runs.benchmarks import BENCHMARKS_JSON, benchmark_changes
from trainer.runs.causes import curve_of
from trainer.runs.changes import UNREADABLE_REWARDS
from trainer.runs.folder import RunFolder, files_in, write_json
from trainer.runs.noise import difference
from trainer.runs.prompted import PromptedResult
from trainer.runs.ranking import FLATTERED, LOSS, block, caveats, is_flattered, metric_of
from trainer.runs.verdict import Verdict, with_verdict, worse
from trainer.spec.judge import JUDGE
from trainer.supervisor.objects import ENDED_WORSE
from trainer.tasks.state import History, TrainingState
from trainer.tokenize import TokenizedDataset
from trainer.tokenize.account import result_keys
from trainer.tokenize.questions import Question
from trainer.train.evaluation import FinalEvaluation
from trainer.train.prompting import PromptedAnswers
from trainer.train.start import RunInputs

Result = dict[str, Any]
Metrics = Mapping[str, float]
SCORE_KEYS = (
    "scores",
    "scored_rows",
    "scored_answers",
    "score_errors",
    "cut_off",
    "max_new_tokens",
    "prompted",
    "judged_by",
    "unreadable",
)
MEASURES = "eval_loss", "eval_reward", "eval_accuracy"
PROMPT_CHARACTERS_SHOWN = 300
TERMINATION_LOG = "/dev/termination-log"  # Kubernetes puts its text in the pod's status.


def result_of(state: TrainingState, inputs: RunInputs, final: FinalEvaluation, kept: int) -> Result:
    """Returns the content of result.json, less its samples, for a run that keeps the step `kept`."""
    steps, data = state.history.steps, inputs.data
    result: Result = {
        "steps": len(steps),
        "tokens": sum(line["tokens"] for line in steps),
        "seconds": round(sum(line["seconds"] for line in steps), 2),
        "loss": steps[-1]["loss"],
        **_held_out_figures(state, data, final, kept),
        **final.benchmarks,
    }
    if changed := inputs.choices.rows_changed_after_step:
        result["rows_changed_after_step"] = changed
    result = with_scores(result, final.comparison, data, final.prompted) | {"rows": result_keys(data)}
    if state.recipe.eval.best:
        result["best"] = {"by": state.recipe.stopping_criterion, "step": kept}
    if state.stopped_early:
        result["stopped_early"] = True
    return result


def _held_out_figures(
    state: TrainingState, data: TokenizedDataset, final: FinalEvaluation, step: int
) -> Result:
    recipe, history = state.recipe, state.history
    figures = _before_and_after(history.before, history.steps[step - 1])
    account: Result = {"held_out": asdict(data.held_out)} if data.held_out.rows else {}
    account |= {"curve": curve_of(history.steps, step)} | _held_out_test(data, history, final)
    if JUDGE in recipe.rewards and (weights := recipe.trl_arguments.get("reward_weights")):
        account["judge_weight"] = weights[recipe.rewards.index(JUDGE)]
    if recipe.eval.deciding_score:
        metric = metric_of(recipe.stopping_criterion)
        if failed := sum("eval_loss" in line and metric not in line for line in history.steps):
            account["unscored_evaluations"] = failed
    if not (data.eval and data.reporting):
        return figures | account
    apart, sides = _before_and_after(history.reported_before, final.reported), (data.eval, data.reporting)
    units = [len(rows) if recipe.task_spec.samples else sum(map(final.model.units, rows)) for rows in sides]
    together = {key: fmean((figures[key], apart[key]), units) for key in figures.keys() & apart.keys()}
    return apart | account | {"choosing": figures, "all_rows": dict(sorted(together.items()))}


def _held_out_test(data: TokenizedDataset, history: History, final: FinalEvaluation) -> Result:
    """Tests the change in the task's held-out measure. Rows with one prompt are one observation."""
    before = {number: total / weight for number, total, weight in history.tally_before}
    sums = [each for each in final.tally if each[0] in before]
    sign = -1 if final.model.judged_by == LOSS else 1  # so that a row that got better counts as one
    pairs = [(sign * before[number] * weight, sign * total) for number, total, weight in sums]
    test = difference(pairs, [int(data.reported_prompts[number]) for number, _, _ in sums])
    if not test:
        return {}
    rows = len(set(data.reported_prompts.tolist()))  # of which some were tallied together
    return {"held_out_test": {"by": final.model.judged_by, **asdict(test), "rows": rows}}


def _before_and_after(before: Metrics, after: Metrics) -> Result:
    return {
        f"{name}_{when}": metrics[name]
        for name in (*MEASURES, f"eval_{UNREADABLE_REWARDS}")
        for when, metrics in (("before", before), ("after", after))
        if name in after and name in metrics
    }


def with_scores(
    result: Result, comparison: Comparison, data: TokenizedDataset, prompted: PromptedAnswers | None
) -> Result:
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
    if prompted:
        merged["prompted"] = prompted.result_block(*_lines_to_judge(prompted.against(comparison)))
    return with_verdict(merged, *_lines_to_judge(comparison))


def _lines_to_judge(comparison: Comparison) -> tuple[list[Result], list[int]]:
    """Returns the predictions, and the unit of each: rows with one prompt are one observation."""
    questions = comparison.scorer.questions
    lines = list(map(_as_judged, comparison.predictions(), questions))
    return lines, [question.prompt_hash for question in questions]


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
    if prompted := PromptedResult.of(result):
        lines += prompted.lines
    if lines and is_flattered(result):
        lines.append(f"flattered: {FLATTERED}")
    lines += [f"benchmark: {each.text}: {each.finding}" for each in benchmark_changes(result)]
    lines += caveats(result)
    if verdict := Verdict.of(result):
        lines += [f"verdict: {verdict.lines[0]}", *verdict.details]
    return lines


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


def copy_model_to_bucket(folder: RunFolder) -> None:
    """Copies the model of a run on NFS, which `report_result` follows with the rest."""
    if url := os.environ.get(variables.COPY_URL):
        from trainer.storage.bucket import BucketStorage

        bucket = BucketStorage(folder, url)
        bucket.remove_all(run_folder.MODEL)
        bucket.put_all(run_folder.MODEL, folder.model)


def _copy_to_bucket(folder: RunFolder, result: dict[str, Any], url: str, staging: Path) -> None:
    """Copies all but the model and what only resuming needs, and the result last."""
    from trainer.storage.bucket import BucketStorage

    bucket = BucketStorage(folder, url)
    bucket.put_all(run_folder.TENSORBOARD, folder.path / run_folder.TENSORBOARD)
    for name in files_in(folder.path / run_folder.ROWS):
        if not name.startswith(f"{run_folder.TOKENS}/"):
            bucket.put(f"{run_folder.ROWS}/{name}", folder.path / run_folder.ROWS / name)
    staging.mkdir()
    for name in files_in(folder.logs):  # the launchers are still writing these
        shutil.copyfile(folder.logs / name, staging / name)
    bucket.put_all(run_folder.LOGS, staging)
    predictions = [run_folder.PREDICTIONS_JSONL] if "scores" in result else []
    benchmarks = [BENCHMARKS_JSON] if "benchmarks" in result else []
    for name in run_folder.RUN_JSON, run_folder.METRICS_JSONL, *predictions, *benchmarks:
        bucket.put(name, folder.path / name)
    bucket.remove(run_folder.ENDED_JSON)
    write_json(staging / run_folder.RESULT_JSON, result)
    bucket.put(run_folder.RESULT_JSON, staging / run_folder.RESULT_JSON)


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
