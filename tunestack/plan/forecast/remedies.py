"""Finds the cheapest changes that make a run fit, by trying each with the arithmetic that refused it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from stacks.config.catalog import Offer, catalog
from stacks.config.document import with_value
from stacks.config.environment import Environment
from stacks.config.experiment import Experiment
from stacks.workloads import checks, cost
from stacks.workloads.workload import Workload
from trainer.spec import Execution
from trainer.spec.training import USUAL_LENGTH
from tunestack.plan.forecast.fit import Fit

SHOWN = 3
SHORTEST = 256  # tokens; no shorter max_length is proposed
MOST_NODES = 64
DISK_SIZES = 200, 300, 400, 600, 800, 1200, 2000, 4000
NEW_POOL = "larger"

Keys = dict[str, Any]
"""Dotted keys with their new values; None removes one. Those under `pools` are the environment's."""


@dataclass(frozen=True)
class Remedy:
    """A change of settings that makes a run fit, with its price."""

    keys: Keys
    usd_per_hour: float | None

    @property
    def changes_result(self) -> bool:
        return any(key == "method" or key.startswith("train.") for key in self.keys)

    def __str__(self) -> str:
        steps = [f"remove {key}" if value is None else f"{key}: {value}" for key, value in self.keys.items()]
        notes = [] if self.usd_per_hour is None else [f"${self.usd_per_hour:,.2f} an hour"]
        notes += ["changes the result"] if self.changes_result else []
        return " and ".join(steps) + (f" ({', '.join(notes)})" if notes else "")


def remedies(fit: Fit) -> list[Remedy]:
    """Returns the cheapest first, with one that keeps the result as it is if there is any."""
    stated = fit.workload.compute.model_dump(exclude_defaults=True)
    pinned = {f"compute.{key}": None for key in (*Execution.model_fields, "cpus_per_node") if key in stated}
    if fit.footprint.on_gpu and fit.workload.processes < fit.workload.node.gpus:
        pinned["compute.processes_per_node"] = None

    def first(steps: Iterable[Keys]) -> list[Remedy]:
        tries = (keys | more for keys in steps for more in ({}, pinned))
        return next(([remedy] for keys in tries if (remedy := _tried(fit, keys))), [])

    found = first({key: None} for key in pinned)
    found += [remedy for steps in _candidates(fit) for remedy in first(steps)]
    if all(remedy.changes_result for remedy in found):
        found += first(_new_pools(fit))
    # One that only adds to another is no remedy of its own.
    found = list({str(remedy): remedy for remedy in found}.values())
    found = [one for one in found if not any(other.keys.items() < one.keys.items() for other in found)]
    found.sort(key=lambda r: (math.inf if r.usd_per_hour is None else r.usd_per_hour, r.changes_result))
    same_result = [remedy for remedy in found if not remedy.changes_result][:1]
    return found[:SHOWN] + [remedy for remedy in same_result if remedy not in found[:SHOWN]]


def _candidates(fit: Fit) -> Iterator[list[Keys]]:
    """Yields each kind of change as a list of steps, the mildest first."""
    workload, experiment = fit.workload, fit.workload.run.experiment
    environment, train = workload.target.environment, experiment.train
    yield [{}]  # a larger disk may be all that it takes
    if fit.storage.share > 1:
        yield [{"checkpoint.keep": 1}, {"compute.storage": None}]
    for name, pool in environment.pools.items():
        if environment.node(name).gpus or not workload.node.gpus:  # a CPU is no stand-in for a GPU
            moved = {"compute.pool": name} if name != workload.pool else {}
            counts = range(1, min(pool.max_nodes, MOST_NODES) + 1)
            yield [moved | ({"compute.nodes": n} if n != workload.compute.nodes else {}) for n in counts]
    if train.precision == "fp32":
        yield [{"train.precision": None}]
    if experiment.method == "full" and train.optimizer == "adamw":
        yield [{"train.optimizer": "adamw-8bit"}]
    yield [
        {"method": method}
        for method in {"full": ["lora", "qlora"], "lora": ["qlora"]}.get(experiment.method, [])
    ]
    longest = train.max_length or fit.longest or USUAL_LENGTH
    halves = (1 << power for power in reversed(range((longest - 1).bit_length())))
    yield [{"train.max_length": length} for length in halves if length >= SHORTEST]


def _new_pools(fit: Fit) -> Iterator[Keys]:
    """Yields a new pool for each GPU machine that has a price in the region, the cheapest first."""
    region, pool = str(fit.workload.target.environment.region), f"pools.{NEW_POOL}"
    offers = [
        (usd * nodes, nodes, machine.gpu, machine.gpus)
        for machine in catalog().machines.values()
        if machine.gpu and (usd := machine.regions.get(region, Offer()).usd)
        for nodes in ((1, 2, 4, 8) if machine.gpus >= 8 else (1,))
    ]
    for _, nodes, gpu, gpus in sorted(offers):
        keys = {f"{pool}.gpu": gpu, f"{pool}.gpus_per_node": gpus, "compute.pool": NEW_POOL}
        keys |= {f"{pool}.max_nodes": nodes} if nodes > 1 else {}
        yield keys | ({"compute.nodes": nodes} if nodes != fit.workload.compute.nodes else {})


def _tried(fit: Fit, keys: Keys) -> Remedy | None:
    target, run = fit.workload.target, fit.workload.run
    experiment = run.experiment.model_dump(exclude_defaults=True)
    environment = target.environment.model_dump(exclude_defaults=True)
    for key, value in keys.items():
        if key.startswith("pools."):
            environment = with_value(environment, tuple(key.split(".")), value)
        else:
            experiment = with_value(experiment, tuple(key.split(".")), value)
    target = replace(target, environment=Environment.model_validate(environment))
    run = replace(run, experiment=Experiment.model_validate(experiment))
    if any(target.environment.problems(target.name)) or any(run.experiment.problems()):
        return None
    workload = Workload(target, run)
    fit_then = replace(fit, workload=workload)
    if fit_then.shortages == [fit_then.disk] and (disk := f"pools.{workload.pool}.disk_gb") not in keys:
        return next(filter(None, (_tried(fit, keys | {disk: size}) for size in DISK_SIZES)), None)
    if fit_then.verdict != "fits" or any(checks.problems(target, run)):
        return None
    return Remedy(keys, cost.usd_per_hour(workload))
