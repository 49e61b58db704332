"""Finds the servers that their pools can't hold, and the runs for which they leave no room."""

from collections.abc import Iterator
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

from stacks.config.promotion import Promotion
from stacks.config.target import Target
from stacks.workloads.placement import room
from stacks.workloads.serving.fit import ServerFit
from stacks.workloads.serving.server import Server
from stacks.workloads.serving.sharing import SharedPool, share_of_cpus
from stacks.workloads.workload import Workload
from trainer.errors import BadInput, Problem


def problems(target: Target, root: Path) -> Iterator[Problem]:
    """Yields what stops a deploy of the environment's servers, as far as the workspace can tell."""
    for name, settings in target.environment.serve.items():
        if not settings.model:
            fix = f"run `tunestack promote RUN --to {target.name} --as {name}`"
            yield Problem(f"has no model; {fix}", f"serve.{name}")
            continue
        try:
            yield from fit_problems(
                Server(target, name, Promotion.read(root, target.name, name, settings.model))
            )
        except BadInput as error:
            yield from error.problems
    for name in target.environment.pools:
        yield from pool_problems(SharedPool(target, name))


def fit_problems(server: Server) -> Iterator[Problem]:
    found = list(ServerFit(server).problems())
    if (server.settings.cpus or 0) > (cpus := room(server.target, server.pool.name).cpus):
        found.append(Problem(f"a node of {server.pool.name} has {cpus:g} CPUs free; lower it", "cpus"))
    return (replace(each, key=f"serve.{server.name}.{each.key}") for each in found)


def pool_problems(pool: SharedPool) -> Iterator[Problem]:
    if len(pool.nodes) > pool.max_nodes:
        message = f"its servers need {len(pool.nodes)} nodes; raise it, or lower their replicas"
        yield Problem(message, f"pools.{pool.name}.max_nodes")


def run_problems(workload: Workload) -> Iterator[Problem]:
    """Yields a problem if the servers on a run's pool would keep it waiting for ever."""
    target, nodes = workload.target, workload.compute.nodes
    pool = SharedPool(target, workload.pool)
    if workload.gpus:
        share = Fraction(workload.gpus, workload.node.gpus)
    else:
        share = share_of_cpus(target, pool.name, workload.placement.cpus)
    if pool.replicas and (most := pool.room_for(share)) < nodes:
        fix = f"raise pools.{pool.name}.max_nodes there, or take {target.name} out of its `environments`"
        message = f"the servers of {target.name} leave room for {most} of its {nodes} nodes; {fix}"
        yield Problem(message, "compute.nodes")
