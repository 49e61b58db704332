"""Keeps a run's metrics as it trains, shows them, and writes them to metrics.jsonl."""

import math
import resource
import sys
import time

import torch

from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.runs.folder import METRICS_JSONL, RunFolder
from trainer.runs.progress_line import figures, format_line
from trainer.runs.ranking import metric_of
from trainer.tasks.state import TrainingState

QUIET_SECONDS = 2  # between lines of progress and writes of the metrics; a bucket takes one a second
WRITING_SHARE = 0.01  # of the run's time, at most: the file is written whole, and grows
LEFT_OUT = {"num_tokens", "step_time"}  # TRL's start again at each attempt, or count filler


class ProgressLogger:
    """The callback that keeps a run's metrics, shows them, and ends a run that has diverged."""

    def __init__(self, state: TrainingState, folder: RunFolder) -> None:
        self.state, self.folder, self.history = state, folder, state.history
        self.step_began = self.show_at = self.write_at = 0.0

    def write(self) -> None:
        began = time.monotonic()
        self.folder.write_lines(METRICS_JSONL, self.history.steps)
        self.write_at = began + max(QUIET_SECONDS, (time.monotonic() - began) / WRITING_SHARE)

    def begin_step(self) -> None:
        if ranks.on_gpu():
            torch.cuda.reset_peak_memory_stats()
        self.step_began = time.monotonic()

    def record(self, logs: dict[str, float]) -> None:
        """Takes what TRL logs after a step or an evaluation."""
        step, steps, now = self.state.step, self.state.order.steps, time.monotonic()
        self._require_finite(step, logs)
        metrics = {
            name: value
            for name, value in logs.items()
            if value is not None and math.isfinite(value) and name.removeprefix("eval_") not in LEFT_OUT
        }
        if "loss" in metrics:
            self.history.steps.append({"step": step, **metrics, **self._cost(now - self.step_began)})
            if now >= self.show_at or step == steps:
                self.show_at = now + QUIET_SECONDS
                ranks.say(self._line(steps))
        elif "eval_loss" in metrics:
            self.history.latest.update(metrics)
            shown = figures(metrics, "eval_loss", "eval_reward", "eval_accuracy")
            name = self.state.recipe.stopping_criterion
            if self.state.recipe.eval.deciding_score and metric_of(name) in metrics:
                shown += f"  {name} {metrics[metric_of(name)]:.4f}"
            ranks.say(f"step {step}/{steps}  {shown}")
        if ranks.rank() == 0 and now >= self.write_at:
            self.write()

    def _cost(self, seconds: float) -> dict[str, float]:
        state = self.state
        cost = {"tokens": state.step_tokens, "seconds": round(seconds, 4)}
        if rate := state.plan.matrix_rate * ranks.world_size():
            cost["mfu"] = round(state.step_flops / seconds / rate, 4)
        return cost | {"peak_memory": max(ranks.gather(peak_memory()))}

    def _require_finite(self, step: int, logs: dict[str, float]) -> None:
        """Ends a run that has diverged, as a restart would too. fp16 skips gradients that overflow."""
        fp16 = self.state.plan.precision == "fp16"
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


def peak_memory() -> int:
    if ranks.on_gpu():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
