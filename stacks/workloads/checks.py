"""Finds what an environment, an operator or its webhook would refuse, before anything is deployed."""

from collections.abc import Iterator, Sequence

from stacks.config.credentials import is_credential
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads import torchtune, volumes
from stacks.workloads.placement import placement, room
from stacks.workloads.workload import Workload
from trainer.errors import Problem, suggest
from trainer.location import experiment_in, names_a_run

OPERATORS = {"jobset": "jobset", "mpijob": "mpi", "trainjob": "kubeflow-trainer"}
QUEUED_HOURS = 7 * 24


def standalone_problems(run: Run) -> Iterator[Problem]:
    """Yields the problems that the run has in any environment."""
    if run.experiment.compute.runtime == "torchtune":
        yield from torchtune.problems(run.experiment)
    if (judge := run.experiment.eval.judge) and any(
        is_credential("", each) for each in (judge.url, judge.secret or "")
    ):
        fix = "put the key in a secret, and write only that secret's name"
        yield Problem(f"holds what looks like a credential; {fix}", "eval.judge")


def pool_problems(target: Target, run: Run) -> Iterator[Problem]:
    """Yields the problems with the run's pool, even if the rest of the environment is faulty."""
    pools, compute = target.environment.pools, run.experiment.compute
    if compute.pool is None and len(pools) > 1:
        yield Problem(f"{target.name} has several pools; choose from {', '.join(pools)}", "compute.pool")
    elif (name := Workload(target, run).pool) not in pools:
        yield Problem(f"{target.name} has no pool '{name}'; {suggest(name, pools)}", "compute.pool")
    elif compute.nodes > (most := pools[name].max_nodes):
        fix = f"lower it, or raise pools.{name}.max_nodes in {target.name}"
        yield Problem(
            f"asks for {compute.nodes} nodes, and the pool has at most {most}; {fix}", "compute.nodes"
        )


def problems(target: Target, run: Run) -> Iterator[Problem]:
    workload, environment = Workload(target, run), target.environment
    yield from pool_problems(target, run)
    operator = OPERATORS.get(workload.kind)
    if operator and operator not in environment.operators:
        fix = f"add {operator} to its operators, or use kind: job"
        yield Problem(f"{target.name} can't run a {workload.kind}; {fix}", "compute.kind")
    for name, value in run.experiment.env_vars.items():
        if name in environment.secrets and not is_credential(name, value):  # which is refused anywhere
            yield Problem(
                f"is a secret of {target.name}, which every run gets; remove it", f"env_vars.{name}"
            )
    for key, parent in () if environment.supervisor.enabled else run.parents:
        fix = f"enable it, or name a finished run as run://{parent.name}/HASH"
        yield Problem(f"{target.name} has no supervisor to start it after its parent; {fix}", key)
    yield from _judge_problems(target, run)
    yield from volumes.problems(target, run)
    if (run.experiment.compute.pool or len(environment.pools) == 1) and workload.pool in environment.pools:
        yield from _node_problems(workload)


def _judge_problems(target: Target, run: Run) -> Iterator[Problem]:
    if not (judge := run.experiment.eval.judge):
        return
    if judge.secret and judge.secret not in target.environment.secrets:
        fix = f"list it under `secrets` there, and run `tunestack secret set NAME --env {target.name}`"
        yield Problem(f"isn't a secret of {target.name}; {fix}", "eval.judge.secret")
    # Any other environment is only being rehearsed, on this machine.
    if judge.is_on_loopback and target.name in run.experiment.environments:
        fix = f"give an address that the pods of {target.name} can reach"
        yield Problem(f"in a pod, {judge.host} is the pod itself; {fix}", "eval.judge.url")


def _node_problems(workload: Workload) -> Iterator[Problem]:
    node, compute, experiment = workload.node, workload.compute, workload.run.experiment
    if node.gpu:
        if workload.processes > node.gpus:
            fix = f"a {workload.pool} node has {node.gpus}; lower it, or leave it out"
            yield Problem(f"is more than one process for each GPU: {fix}", "compute.processes_per_node")
        if experiment.train.precision == "bf16" and not node.gpu.bf16:
            yield Problem(
                f"a {node.gpu.name} has no bf16; use fp16 or auto, or another pool", "train.precision"
            )
        if compute.mpi == "intel" and not experiment.image:
            yield Problem("Intel MPI is only in the CPU image; use openmpi, or a CPU pool", "compute.mpi")
    if workload.target.environment.pools[workload.pool].needs_queue and compute.max_hours > QUEUED_HOURS:
        fix = f"lower it to {QUEUED_HOURS}, or use another capacity"
        yield Problem(f"queued provisioning ends a run's nodes after seven days; {fix}", "compute.max_hours")
    if compute.attention == "flash" and not (node.gpu and node.gpu.flash_attention):
        device = node.gpu.name if node.gpu else "CPU"
        yield Problem(f"a {device} has no flash attention; use auto, or another pool", "compute.attention")
    if compute.cpus_per_node and compute.cpus_per_node > (cpus := room(workload.target, workload.pool).cpus):
        yield Problem(f"a {workload.pool} node has {cpus:g} CPUs free; lower it", "compute.cpus_per_node")
    if compute.runtime == "torchtune" and experiment.data and not any(standalone_problems(workload.run)):
        yield from torchtune.pool_problems(workload)


def warnings(target: Target, run: Run) -> Iterator[Problem]:
    """Yields what works, but worse than the user may expect. The run must be valid."""
    workload = Workload(target, run)
    spot = "spot" in target.environment.pools[workload.pool].capacities
    if workload.kind == "mpijob" and not target.environment.supervisor.enabled:
        yield Problem(
            "without the supervisor, an MPIJob counts interruptions as failures, and doesn't replace a "
            "failed worker; use kind: jobset",
            "compute.kind",
        )
    if spot and workload.compute.runtime == "torchtune":
        yield Problem("torchtune starts from the beginning after each interruption", "compute.runtime")


def unproduced(target: Target, runs: Sequence[Run]) -> Iterator[Problem]:
    """Yields each `run://NAME/HASH` that none of the environment's runs produces."""
    produced = {f"run://{run.id}" for run in runs}
    for run in runs:
        for key, model in run.experiment.locations():
            if names_a_run(model) and not experiment_in(model) and model not in produced:
                yield Problem(
                    f"nothing in {target.name} produces {model}, so it must have finished there already; "
                    f"{model.rpartition('/')[0]} would wait for that experiment's current run",
                    key,
                    f"experiment {run.name}",
                )


def deadlocks(target: Target, runs: Sequence[Run]) -> Iterator[Problem]:
    """Yields the pools on which, without Kueue, runs can each hold some nodes and wait for the rest."""
    if "kueue" in target.environment.operators:
        return
    for name, pool in target.environment.pools.items():
        on_pool = (Workload(target, run) for run in runs)
        several = [each for each in on_pool if each.pool == name and each.compute.nodes > 1]
        if len(several) < 2:
            continue
        # The largest pod decides: smaller ones may leave each node too little for it.
        whole = placement(target, name, gpus=several[0].node.gpus)
        shares = [
            each.gpus / each.node.gpus if each.gpus else each.placement.cpus / whole.cpus for each in several
        ]
        short_of_one = max(
            sum(other.compute.nodes - 1 for other in several if not _in_turn(each.run, other.run))
            for each in several
        )
        if short_of_one >= pool.max_nodes * int(1 / max(shares) + 1e-9):
            names = ", ".join(dict.fromkeys(each.run.name for each in several))
            yield Problem(
                f"{len(several)} runs ({names}) can deadlock, each holding some of its nodes "
                "while it waits for the rest; add kueue to operators, or raise max_nodes",
                f"pools.{name}",
            )


def _in_turn(one: Run, other: Run) -> bool:
    """Tells whether one of the runs waits for the other, so that they never hold nodes together."""
    return any(each.name == b.name for a, b in ((one, other), (other, one)) for each in a.ancestors)
