"""Estimates a range for how long a run takes to start, train, evaluate and save."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from trainer.runs.billed_time import EVALUATING, SAVING, STARTING, TRAINING
from trainer.sizing import speed
from trainer.sizing.memory import BENCHMARK_BATCH
from trainer.spec.training import USUAL_LENGTH
from tunestack.plan.forecast.fit import Fit
from tunestack.plan.forecast.measured import MeasuredRun
from tunestack.plan.forecast.saving import saving_seconds
from tunestack.plan.forecast.work import TrainingWork

# Each pair is for the fast end of the range, and then for the slow one.
BUSY = 0.9, 0.5  # of a GPU's sustained matrix rate, for a dense model on the fast path
ROUGHLY_BUSY = 0.7, 0.2  # in any other case
SLOWDOWN = 0.5, 1.5  # times the estimate for traffic, offload, and the host's launches
AS_MEASURED = 0.9, 1.2  # times a similar run's figures
NODE_MINUTES = 2, 8  # for a node and the image, before a run's own clock starts
LOADING_MINUTES = 1, 7  # for the rows and the model
LAYER_SECONDS = 0.0002, 0.002  # to sample a token for each row
FILLED = 0.1, 1  # of the greatest length, where the real one isn't known
ANSWER_TOKENS = 64, 1024  # unless `eval.max_new_tokens` is less; samples get only the first
SAMPLES = 3  # the rows that a run without scores answers
HELD_OUT_SHARE = 0.1  # of the training rows, where the held-out ones weren't counted
BENCHMARK_TOKENS = 100, 2000  # that the model reads for a benchmark's row, with all its choices and shots
BENCHMARK_ANSWER_TOKENS = 0, 256  # that it writes; the second is lm-eval's default


@dataclass(frozen=True)
class Duration:
    """The forecast range of a run's hours, by phase, with what it assumes."""

    phases: dict[str, tuple[float, float]]
    assumptions: list[str]

    @property
    def hours(self) -> tuple[float, float]:
        fast, slow = map(sum, zip(*self.phases.values(), strict=True))
        return fast, slow

    @property
    def least_hours(self) -> float:
        """The fast end without the start, most of which doesn't count against `max_hours`."""
        return self.hours[0] - self.phases[STARTING][0]


def duration_of(fit: Fit, work: TrainingWork, finished: Iterable[MeasuredRun] = ()) -> Duration | None:
    """Takes the figures of the first similar run among those `finished`, if there is one."""
    if not (work.steps and work.rows_trained):
        return None
    ends = [_estimate(fit, work, _step_seconds(fit, work, end), end) for end in (0, 1)]
    assumptions = _assumptions(fit, work)
    for earlier in finished:
        if seconds := earlier.step_seconds(fit, work):
            measured = _as_measured(fit, work, earlier, seconds)
            for end, times in enumerate(AS_MEASURED):
                ends[end] = _estimate(fit, work, seconds * times, end)
                ends[end] |= {phase: each * times for phase, each in measured.items()}
            assumptions = [f"the speed of {earlier.run}"]
            break
    if work.held_out is None:
        assumptions.append(f"{HELD_OUT_SHARE:.0%} as many held-out rows as training rows")
    if work.benchmarks:
        assumptions.append(f"benchmark rows of {BENCHMARK_TOKENS[0]:,} to {BENCHMARK_TOKENS[1]:,} tokens")
    for end, minutes in enumerate(NODE_MINUTES):
        ends[end][STARTING] += minutes * 60
    phases = {phase: (ends[0][phase] / 3600, ends[1][phase] / 3600) for phase in ends[0]}
    return Duration(phases, [*assumptions, "no interruption, and no wait for capacity"])


def _estimate(fit: Fit, work: TrainingWork, step: float, end: int) -> dict[str, float]:
    """Returns the seconds of each phase from the pod's start on, given those of a step."""
    training = step * (work.rows_trained or 0) / fit.footprint.settings.train.batch_size
    return {
        STARTING: LOADING_MINUTES[end] * 60,
        TRAINING: training,
        EVALUATING: _evaluating_seconds(fit, work, step, end) + _benchmarking_seconds(fit, work, end),
        SAVING: saving_seconds(fit, work, training, _evaluations(fit, work), end),
    }


def _as_measured(fit: Fit, work: TrainingWork, earlier: MeasuredRun, step: float) -> dict[str, float]:
    """Returns the phases that a similar run had under the same settings, scaled to this one's steps."""
    if not (billed := earlier.billed):
        return {}
    ours, theirs = fit.footprint.settings, earlier.recipe
    as_long = replace(work, steps=earlier.steps, rows_trained=earlier.steps * ours.train.batch_size)
    now, then = _estimate(fit, work, step, 1), _estimate(fit, as_long, earlier.seconds, 1)
    same_rows = fit.workload.run.experiment.data == theirs.data
    alike = {
        EVALUATING: same_rows and ours.eval == theirs.eval,
        SAVING: (ours.checkpoint, ours.eval.best, ours.lora.rank)
        == (theirs.checkpoint, theirs.eval.best, theirs.lora.rank),
    }
    scaled = {
        phase: billed[phase] * now[phase] / then[phase] for phase in alike if alike[phase] and then[phase]
    }
    return {STARTING: billed[STARTING] / earlier.starts, **scaled}


def _evaluations(fit: Fit, work: TrainingWork) -> int:
    """Counts the one before training too."""
    steps = work.steps or 1
    return 1 + math.ceil(steps / (fit.footprint.settings.eval.every_steps or work.steps_per_epoch or steps))


def _evaluating_seconds(fit: Fit, work: TrainingWork, step: float, end: int) -> float:
    """Each evaluation takes the loss of all held-out rows. Some are answered before and after training."""
    settings, evaluations = fit.footprint.settings, _evaluations(fit, work)
    rows = work.held_out
    if rows is None:
        rows = math.ceil(HELD_OUT_SHARE * (work.rows or work.rows_trained or 0))
    if not rows:
        return 0
    task, row = settings.task_spec, step / settings.train.batch_size
    backward = 0 if task.samples else (1 + (settings.method == "full")) / speed.passes(settings)
    seconds = evaluations * rows * row * (1 - backward)
    if task.is_reward_model:
        return seconds
    scores = settings.eval.all_scores
    answered = min(rows, settings.eval.max_rows if scores else SAMPLES)
    tokens = ANSWER_TOKENS[end if scores else 0]
    if limit := settings.eval.max_new_tokens:
        tokens = limit if end else min(limit, tokens)
    prompts = 0 if task.samples else answered * row / speed.passes(settings)
    own, length = math.ceil(answered / fit.footprint.ranks), fit.footprint.row_tokens() + tokens
    answering = prompts + _sampling_seconds(fit, own, length, tokens, end)
    if shots := settings.eval.shots:  # Each is about as long as the row that follows.
        longer = length + shots * fit.footprint.row_tokens()
        seconds += prompts * (1 + shots) + _sampling_seconds(fit, own, longer, tokens, end)
    return seconds + answering * (1 + evaluations if settings.eval.deciding_score else 2)


def _benchmarking_seconds(fit: Fit, work: TrainingWork, end: int) -> float:
    """One rank runs each benchmark twice."""
    if not work.benchmarks:
        return 0
    footprint, read, written = fit.footprint, BENCHMARK_TOKENS[end], BENCHMARK_ANSWER_TOKENS[end]
    rows, size = footprint.settings.eval.benchmark_rows, footprint.sampling(fit.layout, fit.hardware.memory)
    flops = rows * speed.forward_flops(footprint.shape, [read], read)
    batches = math.ceil(rows / min(BENCHMARK_BATCH, size.rows(read + written, own=False)))
    writing = batches * written * footprint.shape.layers * LAYER_SECONDS[end]
    return 2 * work.benchmarks * (flops / (fit.throughput.flops * ROUGHLY_BUSY[end]) + writing)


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
    sampling = sampled and _sampling_seconds(
        fit, footprint.rows_per_rank, footprint.row_tokens(), sampled, end
    )
    return max(computing, step.launching * SLOWDOWN[end]) + waiting + sampling


def _sampling_seconds(fit: Fit, rows: int, length: int, tokens: float, end: int) -> float:
    """Returns what a rank takes to generate so many tokens for each of its rows, which grow to `length`."""
    footprint, layout, memory = fit.footprint, fit.layout, fit.hardware.memory
    batches = math.ceil(rows / footprint.sampling(layout, memory).rows(length, own=footprint.fast))
    gathers = 1 if footprint.gathers_to_sample(layout, memory) else batches * tokens
    gathering = gathers * speed.gathering_seconds(footprint, layout, fit.throughput) * SLOWDOWN[end]
    return batches * tokens * footprint.shape.layers * LAYER_SECONDS[end] + gathering
