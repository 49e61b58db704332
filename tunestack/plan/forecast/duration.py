"""Estimates a range for how long a run takes, from its arithmetic, its traffic and its devices' speed."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainer.sizing import speed
from trainer.sizing.memory import Footprint
from trainer.spec.training import USUAL_LENGTH
from tunestack.plan.forecast.fit import Fit
from tunestack.plan.forecast.measured import MeasuredRun
from tunestack.plan.forecast.work import TrainingWork

# Each pair is for the fast end of the range, and then for the slow one.
BUSY = 0.9, 0.5  # of a GPU's sustained matrix rate, for a dense model on the fast path
ROUGHLY_BUSY = 0.7, 0.2  # in any other case
SLOWDOWN = 0.5, 1.5  # times the estimate for traffic, offload, and the host's launches
AS_MEASURED = 0.9, 1.2  # times a similar run's steps
START_MINUTES = 3, 15  # a node, the image and the model
LAYER_SECONDS = 0.0002, 0.002  # to sample a token for each row
FILLED = 0.1, 1  # of the greatest length, where the real one isn't known


@dataclass(frozen=True)
class Duration:
    """The forecast range of a run's hours, with what it assumes."""

    hours: tuple[float, float]
    assumptions: list[str]

    @property
    def least_hours(self) -> float:
        """The fast end without the start, most of which doesn't count against `max_hours`."""
        return self.hours[0] - START_MINUTES[0] / 60


def duration_of(fit: Fit, work: TrainingWork, finished: Iterable[MeasuredRun] = ()) -> Duration | None:
    """Takes the speed of the first similar run among those `finished`, if there is one."""
    if not (work.steps and work.rows_trained):
        return None
    full_steps = work.rows_trained / fit.footprint.settings.train.batch_size
    steps, assumptions = [_step_seconds(fit, work, end) for end in (0, 1)], _assumptions(fit, work)
    for earlier in finished:
        if seconds := earlier.step_seconds(fit, work):
            steps, assumptions = [seconds * times for times in AS_MEASURED], [f"the speed of {earlier.run}"]
            break
    fast, slow = ((full_steps * steps[end] + START_MINUTES[end] * 60) / 3600 for end in (0, 1))
    start = f"{START_MINUTES[0]} to {START_MINUTES[1]} minutes to start"
    return Duration((fast, slow), [*assumptions, start, "evaluation and the wait for capacity left out"])


def _assumptions(fit: Fit, work: TrainingWork) -> list[str]:
    footprint, busy = fit.footprint, _busy(fit)
    rate = fit.throughput.flops * footprint.ranks / 1e12
    assumptions = [f"{busy[1]:.0%} to {busy[0]:.0%} of {rate:{',.0f' if rate >= 100 else '.3g'}} TFLOPS"]
    if not work.row_tokens:
        length = "train.max_length" if footprint.settings.train.max_length else f"{USUAL_LENGTH:,} tokens"
        assumptions.append(f"rows of {FILLED[0]:.0%} to {FILLED[1]:.0%} of {length}")
    if footprint.settings.task_spec.samples:
        assumptions.append(f"completions of {FILLED[0]:.0%} to {FILLED[1]:.0%} of their limit")
    if footprint.ranks > 1:
        least, most = (fit.throughput.bandwidth / 1e9 / SLOWDOWN[end] for end in (1, 0))
        assumptions.append(f"{least:.3g} to {most:.3g} GB/s between ranks")
    if fit.layout.offload:
        assumptions.append("a rough figure for offload")
    return assumptions


def _busy(fit: Fit) -> tuple[float, float]:
    footprint = fit.footprint
    is_usual = footprint.on_gpu and footprint.fast and not footprint.shape.expert_parameters
    return BUSY if is_usual else ROUGHLY_BUSY


def _step_seconds(fit: Fit, work: TrainingWork, end: int) -> float:
    settings, completion = fit.footprint.settings, fit.footprint.sampled_tokens
    task = settings.task_spec
    sampled = completion * FILLED[end]
    row = work.row_tokens or (settings.train.max_length or USUAL_LENGTH) * task.sequences * FILLED[end]
    footprint = replace(fit.footprint, mean=row + sampled - completion)  # which adds them whole
    step = speed.step_time(footprint, fit.layout, fit.throughput)
    further = footprint.reward_parameters / footprint.shape.active_parameters + task.samples
    if tower := footprint.shape.tower:
        of_tower = tower.flops(work.image_tokens or row, settings.images.train_tower)
        further += of_tower / speed.forward_flops(footprint.shape, [row], row)
    computing = step.computing * (1 + further / speed.passes(settings)) * speed.BUSY / _busy(fit)[end]
    waiting = (step.sending + step.offloading) * SLOWDOWN[end]
    sampling = sampled and sampled * _rounds(fit, footprint) * footprint.shape.layers * LAYER_SECONDS[end]
    return max(computing, step.launching * SLOWDOWN[end]) + waiting + sampling


def _rounds(fit: Fit, footprint: Footprint) -> int:
    """Returns in how many batches a rank samples a step's completions."""
    size = fit.footprint.sampling(fit.layout, fit.hardware.memory)
    return math.ceil(footprint.rows_per_rank / size.rows(footprint.row_tokens(), own=footprint.fast))
