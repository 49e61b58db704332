"""Formats a forecast as text, for the terminal and for the review."""

from collections.abc import Iterable, Iterator, Sequence

from stacks.config.catalog import BUCKET_USD, NAT_GIB_USD, catalog
from stacks.config.target import HUB_CACHE_DAYS
from stacks.workloads import cost
from stacks.workloads.serving.fit import ServerFit
from stacks.workloads.serving.server import Server
from stacks.workloads.workload import Workload
from trainer.datasets.rows import counted
from trainer.spec.training import USUAL_LENGTH, chosen_in_words, chosen_keys
from tunestack.plan.forecast.duration import Duration
from tunestack.plan.forecast.fit import GIB
from tunestack.plan.forecast.run import Forecast

UNKNOWN = "unknown"
NO_PRICE = "The cost is unknown, because no pool in use has a price; set the pools' usd_per_hour."


def usd(amount: float | None) -> str:
    return UNKNOWN if amount is None else f"${amount:,.2f}"


def expected(forecast: Forecast) -> str:
    return " to ".join(map(usd, forecast.expected_usd)) if forecast.expected_usd else UNKNOWN


def time(forecast: Forecast) -> str:
    if not forecast.duration:
        return UNKNOWN
    ends = (f"{h * 60:.0f} min" if h < 1.5 else f"{h:,.1f} h" for h in forecast.duration.hours)
    return " to ".join(ends)


def phases(duration: Duration) -> str:
    def amount(hours: float) -> str:
        if hours * 3600 < 59.5:
            return f"{hours * 3600:.0f} s"
        return f"{hours * 60:.0f} min" if hours < 1.5 else f"{hours:,.1f} h"

    ranges = {phase: " to ".join(dict.fromkeys(map(amount, ends))) for phase, ends in duration.phases.items()}
    return ", ".join(f"{phase} {text}" for phase, text in ranges.items())


def hardware(workload: Workload) -> str:
    node, nodes = workload.node, workload.compute.nodes
    each = f"{workload.gpus} {node.gpu.name}" if node.gpu else f"{workload.placement.cpus:g} CPUs"
    capacity = " or ".join(workload.target.environment.pools[workload.pool].capacities)
    count = f"{nodes} x " if nodes > 1 else ""
    return f"{count}{each}" if capacity == "on-demand" else f"{count}{each}, {capacity}"


def replicas(server: Server) -> str:
    gpu, pool = server.node.gpu, server.target.environment.pools[server.pool.name]
    each = f"{server.gpus} {gpu.name}" if gpu else f"{server.cpus:.3g} CPUs"
    capacity = "" if pool.capacity == "on-demand" else f", {' or '.join(pool.capacities)}"
    return f"{server.settings.replicas} x {each}{capacity}"


def cache(server: Server) -> str:
    at_once = ServerFit(server).cached_tokens // server.max_length
    return f"requests of up to {server.max_length:,} tokens, and cache for {at_once:,} of that length at once"


def both_prices(forecast: Forecast) -> str | None:
    """Describes the two prices of a pool that may get Spot or something dearer."""
    if not forecast.spot_usd_per_hour:
        return None
    spot, dearest = usd(forecast.spot_usd_per_hour), usd(cost.usd_per_hour(forecast.workload))
    return f"costs {spot} an hour on Spot and {dearest} otherwise; its ceiling takes the dearer"


def total_ceiling(forecasts: Iterable[Forecast]) -> str:
    ceilings = [forecast.ceiling_usd for forecast in forecasts]
    known, unknown = usd(sum(filter(None, ceilings))), ceilings.count(None)
    if unknown == len(ceilings):
        return UNKNOWN
    runs = "1 run" if unknown == 1 else f"{unknown} runs"
    return f"{known}, not counting {runs} without a price" if unknown else known


def total_expected(forecasts: Sequence[Forecast]) -> str | None:
    """Returns the sum of the runs' ranges. A run without a forecast may cost anything up to its ceiling."""
    if not any(forecast.expected_usd for forecast in forecasts):
        return None
    ranges = [forecast.expected_usd or (0, forecast.ceiling_usd or 0) for forecast in forecasts]
    return " to ".join(usd(sum(ends)) for ends in zip(*ranges, strict=True))


def downloads(forecasts: Iterable[Forecast]) -> str | None:
    """Describes the cost of the models' way from the hub. Each environment keeps one copy of each."""
    sizes = {(f.workload.target.name, model): size for f in forecasts for model, size in f.downloads.items()}
    if not (gib := sum(sizes.values()) / GIB):
        return None
    return (
        f"Beside that, {gib:,.1f} GiB of models cross NAT once, for {usd(gib * NAT_GIB_USD)}, and stay in "
        f"the bucket for {HUB_CACHE_DAYS} days, for {usd(gib * BUCKET_USD)}."
    )


def amount(forecast: Forecast) -> str:
    """Describes how much a run trains on or answers, as far as that is known."""
    work, train = forecast.work, forecast.workload.run.experiment.train
    if (experiment := forecast.workload.run.experiment).generates:
        if not (work and work.rows):
            return f"rows {UNKNOWN}"
        samples = experiment.generate.samples
        each = f", {samples} answers each" if samples > 1 else ""
        return f"{'at most ' if work.bounded else ''}{counted(work.rows, 'row')}{each}"
    rows, steps = (work.rows, work.steps) if work else (None, train.max_steps)
    epochs = work.epochs if work and work.epochs else None if train.max_steps else train.epochs
    most = "at most " if work and work.bounded else ""
    counts = {"row": rows, "step": steps, "epoch": epochs and round(epochs, 2)}
    parts = []
    for name, count in counts.items():
        plural = "" if count == 1 else "s"
        parts.append(f"{count:,.10g} {name}{plural}" if count else f"{name}s {UNKNOWN}")
    cut = [f"train.max_length cuts or drops about {counted(work.cut, 'row')}"] if work and work.cut else []
    return "; ".join([most + ", ".join(parts), *cut, *chosen_in_words(work.chosen if work else {})])


def prices() -> str:
    return f"Node prices are list prices of {catalog().price_date}, unless a pool states its usd_per_hour."


def details(forecast: Forecast) -> Iterator[tuple[str, str]]:
    """Yields the lines that `check` shows for a run, each with its label."""
    workload, fit, work = forecast.workload, forecast.fit, forecast.work
    if workload.run.swept:
        yield "Swept", workload.run.swept_text
    if fit and work:
        parts = ", ".join(f"{name} {size / GIB:,.2f}" for name, size in fit.need.parts.items())
        assumed = ""
        if not (work.longest or workload.run.experiment.train.max_length):
            assumed = f", if no row is over {USUAL_LENGTH:,} tokens"
            assumed += "" if workload.run.experiment.generates else "; train.max_length bounds them"
        yield "Fit", f"{fit.verdict}, with {fit.choices}{assumed}"
        yield "Device", f"{fit.device} ({parts})"
        yield "Node", f"memory {fit.host}, disk {fit.disk}; checkpoints in storage {fit.storage}"
        counts = {"rows": work.rows, "steps": work.steps, "tokens": work.tokens}
        known = ", ".join(f"{count:,} {name}" for name, count in counts.items() if count)
        fix = "set data.max_rows" + ("" if workload.run.experiment.generates else " or train.max_steps")
        yield "Work", known or f"unknown: the data isn't in the workspace; {fix}"
    else:
        yield "Fit", f"no forecast: {forecast.no_forecast}"
    if work and work.chosen:
        yield "Chosen", chosen_keys(work.chosen)
    if forecast.duration:
        yield "Time", f"{time(forecast)}, assuming {'; '.join(forecast.duration.assumptions)}"
        yield "Phases", phases(forecast.duration)
    if (rate := cost.usd_per_hour(workload)) is None:
        yield "Cost", f"unknown; state pools.{workload.pool}.usd_per_hour"
    else:
        likely = f"{expected(forecast)} expected; " if forecast.expected_usd else ""
        hours = f"{workload.compute.max_hours:g} h and {cost.allowance(workload):.3g} h to start and wait"
        spot = f"; on Spot, {usd(forecast.spot_usd_per_hour)}" if forecast.spot_usd_per_hour else ""
        yield "Cost", f"{likely}at most {usd(forecast.ceiling_usd)} ({hours}, at {usd(rate)}{spot})"
