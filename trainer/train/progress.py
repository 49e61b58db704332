"""Keeps a run's metrics as it trains, shows them, and writes them to metrics.jsonl."""

import math
import resource
import sys
import time
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState

from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.runs.folder import RunFolder
from trainer.runs.progress_line import figures, format_line
from trainer.runs.ranking import metric_of
from trainer.tasks.base import Task
from trainer.tasks.tally import Part

QUIET_SECONDS = 2  # between lines of progress and writes of the metrics; a bucket takes one a second
WRITING_SHARE = 0.01  # of the run's time, at most: the file is written whole, and grows
LEFT_OUT = {"num_tokens", "step_time"}  # TRL's start again at each attempt, or count filler


@dataclass
class History:
    """The metrics so far. Checkpoints hold them, so a resumed run reports what an uninterrupted one would."""

    steps: list[dict[str, float]] = field(default_factory=list)
    before: dict[str, float] = field(default_factory=dict)
    reported_before: dict[str, float] = field(default_factory=dict)
    """The untrained model's metrics on the held-out rows that are kept from choosing."""
    tally_before: list[Part] = field(default_factory=list)
    """The untrained model's held-out measure on the reported rows, row by row."""
    answers_before: list[list[int]] = field(default_factory=list)
    questions: str = ""
    """A hash of the prompts that `answers_before` belong to."""

    @property
    def latest(self) -> dict[str, float]:
        return self.steps[-1] if self.steps else self.before


class Progress(TrainerCallback):
    def __init__(self, task: Task, folder: RunFolder, history: History) -> None:
        self.task, self.folder, self.history = task, folder, history
        self.step_began = self.show_at = self.write_at = 0.0
        task.args.eval_on_start = self._evaluation_due(task.steps_done) and "eval_loss" not in history.latest

    def write(self) -> None:
        began = time.monotonic()
        self.folder.write_metrics(self.history.steps)
        self.write_at = began + max(QUIET_SECONDS, (time.monotonic() - began) / WRITING_SHARE)

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        ranks.on_first(self.write)  # without the steps that an earlier attempt took after its last checkpoint

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        reset_peak_memory()
        self.step_began = time.monotonic()

    def on_step_end(self, args: Any, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        control.should_evaluate = self._evaluation_due(state.global_step)

    def on_log(self, args: Any, state: TrainerState, control: TrainerControl, **context: Any) -> None:
        logs, step, now = context["logs"], state.global_step, time.monotonic()
        self._require_finite(step, logs)
        metrics = {
            name: value
            for name, value in logs.items()
            if value is not None and math.isfinite(value) and name.removeprefix("eval_") not in LEFT_OUT
        }
        if "loss" in metrics:
            self.history.steps.append({"step": step, **metrics, **self._cost(now - self.step_began)})
            if now >= self.show_at or step == state.max_steps:
                self.show_at = now + QUIET_SECONDS
                ranks.say(self._line(state.max_steps))
        elif "eval_loss" in metrics:
            self.history.latest.update(metrics)
            shown = figures(metrics, "eval_loss", "eval_reward", "eval_accuracy")
            name = self.task.recipe.stopping_criterion
            if self.task.recipe.eval.deciding_score and metric_of(name) in metrics:
                shown += f"  {name} {metrics[metric_of(name)]:.4f}"
            ranks.say(f"step {step}/{state.max_steps}  {shown}")
        if ranks.rank() == 0 and now >= self.write_at:
            self.write()

    def _cost(self, seconds: float) -> dict[str, float]:
        task = self.task
        cost = {"tokens": task.step_tokens, "seconds": round(seconds, 4)}
        if rate := task.plan.matrix_rate * ranks.world_size():
            cost["mfu"] = round(task.step_flops / seconds / rate, 4)
        return cost | {"peak_memory": max(ranks.gather(peak_memory()))}

    def _evaluation_due(self, step: int) -> bool:
        every = self.task.recipe.eval.every_steps or self.task.order.steps_per_epoch
        return bool(self.task.eval_dataset) and (step % every == 0 or step == self.task.order.steps)

    def _require_finite(self, step: int, logs: dict[str, float]) -> None:
        """Ends a run that has diverged, as a restart would too. fp16 skips gradients that overflow."""
        fp16 = self.task.plan.precision == "fp16"
        for name in ("loss", "eval_loss") if fp16 else ("loss", "eval_loss", "grad_norm"):
            if not math.isfinite(logs.get(name, 0)):
                ranks.on_first(self.write)
                fix = "lower train.learning_rate" + (", or train in bf16 or fp32" if fp16 else "")
                if step <= 1:
                    fix = "the model's own weights give this; check the model and train.precision"
                raise BadInput(Problem(f"{name} is {logs[name]} at step {step}, so the run stops; {fix}"))

    def _line(self, steps: int) -> str:
        latest, recent = self.history.latest, self.history.steps[-20:]
        seconds = sum(line["seconds"] for line in recent)
        speed = sum(line["tokens"] for line in recent) / seconds
        return format_line(latest, steps, speed, (steps - latest["step"]) * seconds / len(recent))


def reset_peak_memory() -> None:
    if ranks.on_gpu():
        torch.cuda.reset_peak_memory_stats()


def peak_memory() -> int:
    if ranks.on_gpu():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
