"""Gathers the warnings and the refusals of an environment's runs, for `check`, the review and `up` alike."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from stacks.config.parents import why_unlike
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads import checks, cost
from trainer.datasets.rows import counted
from trainer.errors import Problem
from trainer.sources import benchmarks
from tunestack.plan.forecast.fit import Fit
from tunestack.plan.forecast.remedies import remedies
from tunestack.plan.forecast.run import Forecast

MOST_EPOCHS = 20
LEARNING_RATES = 1e-8, 1e-2  # beyond which Adam learns nothing, or diverges
HIGHEST_FULL_RATE = 1e-3
NOTABLE_USD, SLACK = 100, 10  # a ceiling above the first that is so many times the most expected


def warnings(target: Target, forecasts: Sequence[Forecast]) -> list[Problem]:
    """Returns what works, but may not be what the user wants. `forecasts` are of all its runs."""
    runs = [forecast.workload.run for forecast in forecasts]
    of_environment = [*target.environment.warnings(), *checks.deadlocks(target, runs)]
    found = [replace(each, file=f"environment {target.name}") for each in of_environment]
    found += [*checks.unproduced(target, runs), *unranked(runs)]
    for forecast in forecasts:
        run = forecast.workload.run
        found += [replace(each, file=f"experiment {run.name}") for each in checks.warnings(target, run)]
        found += forecast.work.warnings if forecast.work else ()
        found += [_placed(forecast, each) for each in (*_close_calls(forecast), *_likely_mistakes(forecast))]
    return list(dict.fromkeys(found))


def unranked(runs: Sequence[Run]) -> Iterator[Problem]:
    for name in dict.fromkeys(run.name for run in runs):
        if why := why_unlike([run for run in runs if run.name == name]):
            yield Problem(why, "sweep", f"experiment {name}")


def refusals(forecasts: Iterable[Forecast]) -> list[Problem]:
    """Returns why runs are refused. Of a sweep, only the run that is worst off is reported."""
    problems: list[Problem] = []
    experiments: dict[tuple[str, str], list[Forecast]] = {}
    for forecast in forecasts:
        problems += forecast.data_problems
        experiment = forecast.workload.target.name, forecast.workload.run.name
        experiments.setdefault(experiment, []).append(forecast)
    for runs in experiments.values():
        if too_large := [(run, run.fit) for run in runs if run.fit and run.fit.shortages]:
            run, fit = max(too_large, key=lambda each: max(use.share for use in each[1].shortages))
            problems.append(_placed(run, _does_not_fit(fit)))
        else:
            problems += [_placed(run, problem) for run in runs for problem in _held_out_too_long(run)]
            problems += [_placed(run, problem) for run in runs for problem in _cannot_benchmark(run)]
        if too_long := [(run, run.duration.hours) for run in runs if run.duration and run.cannot_finish]:
            run, hours = max(too_long, key=lambda each: each[1])
            problems.append(_placed(run, _does_not_finish(run, *hours)))
    return list(dict.fromkeys(problems))


def _close_calls(forecast: Forecast) -> Iterator[Problem]:
    fit, duration, most = forecast.fit, forecast.duration, forecast.workload.compute.max_hours
    if fit and fit.verdict == "tight":
        use = max(fit.device, fit.host, key=lambda use: use.share)
        yield Problem(f"may run out of memory: it needs {use.in_words}")
    if duration and duration.hours[1] > most and not forecast.cannot_finish:
        long, rate = duration.hours[1], cost.usd_per_hour(forecast.workload)
        price = f", which would cost ${long * rate:,.2f}" if rate else ""
        yield Problem(
            f"may stop it unfinished after {most:g} h: it may need {long:,.1f} h{price}", "compute.max_hours"
        )


def _does_not_fit(fit: Fit) -> Problem:
    needs = ", and ".join(use.in_words for use in fit.shortages)
    changes = "".join(f"\n  - {remedy}" for remedy in remedies(fit))
    fix = f"Any of these makes it fit:{changes}" if changes else "Use a smaller model, or larger nodes."
    return Problem(f"doesn't fit{_at(fit.workload.run)}: with {fit.choices} it needs {needs}. {fix}")


def _held_out_too_long(forecast: Forecast) -> Iterator[Problem]:
    fit, work = forecast.fit, forecast.work
    if not (fit and work and work.longest_held_out > (work.longest or 0)):
        return
    if (use := fit.answering(work.longest_held_out)).share > 1:
        yield Problem(
            f"its longest held-out row has about {work.longest_held_out:,} tokens, and is answered whole, "
            f"which needs {use.in_words}; shorten or remove that row, or choose larger nodes",
            "data",
        )


def _cannot_benchmark(forecast: Forecast) -> Iterator[Problem]:
    fit = forecast.fit
    if (
        fit
        and fit.footprint.settings.eval.benchmarks
        and not fit.footprint.gathers_to_sample(fit.layout, fit.hardware.memory)
    ):
        yield Problem(benchmarks.NO_ROOM_TO_GATHER, benchmarks.KEY)


def _does_not_finish(forecast: Forecast, short: float, long: float) -> Problem:
    workload, less = forecast.workload, "train for fewer steps or on more nodes"
    if workload.run.experiment.generates:
        less = "lower generate.max_new_tokens or data.max_rows, or use more nodes"
    message = (
        f"stops it{_at(workload.run)} after {workload.compute.max_hours:g} h, "
        f"and it needs {short:,.1f} h or more; "
        f"set `max_hours: {math.ceil(long)}`, or {less}"
    )
    return Problem(message, "compute.max_hours")


def _at(run: Run) -> str:
    return f" at {run.swept_text}" if run.swept else ""


def _placed(forecast: Forecast, problem: Problem) -> Problem:
    workload = forecast.workload
    return replace(problem, file=f"experiment {workload.run.name} in {workload.target.name}")


def _likely_mistakes(forecast: Forecast) -> Iterator[Problem]:
    experiment, work = forecast.workload.run.experiment, forecast.work
    if not experiment.uses_trainer:
        return
    train = experiment.train
    stated = 0 if train.max_steps else train.epochs or 1
    epochs = (work and work.epochs) or stated
    if epochs > MOST_EPOCHS and (train.epochs or train.max_steps):
        rows = f" over {counted(work.rows, 'row')}" if work and work.rows else ""
        message = f"makes {epochs:,.0f} epochs{rows}, which a model learns by heart; 1 to 5 are usual"
        yield Problem(message, "train.max_steps" if train.max_steps else "train.epochs")
    rate, (lowest, highest) = experiment.learning_rate, LEARNING_RATES
    if rate < lowest or rate >= highest or (experiment.method == "full" and rate > HIGHEST_FULL_RATE):
        effect = "too low to learn anything" if rate < lowest else "likely to wreck the model"
        yield Problem(f"{rate:g} is {effect}; check its exponent", "train.learning_rate")
    if work and work.rows and 1 < work.rows < (train.global_batch_size or 0) and not train.max_steps:
        message = f"is more than all {work.rows:,} rows, so an epoch is one step; lower it, or check the data"
        yield Problem(message, "train.global_batch_size")
    ceiling, expected = forecast.ceiling_usd or 0, forecast.expected_usd
    if forecast.duration and expected and ceiling > max(NOTABLE_USD, SLACK * expected[1]):
        enough = math.ceil(2 * forecast.duration.hours[1])
        if enough < (hours := forecast.workload.compute.max_hours):
            message = f"{hours:g} lets it cost ${ceiling:,.2f}, where at most ${expected[1]:,.2f} is expected"
            yield Problem(f"{message}; {enough} would do", "compute.max_hours")
