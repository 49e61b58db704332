"""Runs a run's rendered pods on this machine, after those of the runs that it starts from."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from stacks.config.environment import Environment
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads.manifests import manifests
from stacks.workloads.workload import Workload
from stacks.workspace import Workspace
from trainer import variables
from trainer.location import Location
from trainer.runs.folder import RUN_JSON, Description, RunFolder
from trainer.runs.integrity import require_same_inputs
from trainer.runs.record import RunRecord
from trainer.runs.schema import DESCRIPTION
from tunestack.local import kubelet, mpi, operators
from tunestack.local.paths import (
    WorkspaceMounts,
    copied_code,
    local_candidates,
    local_paths,
    python_path,
    run_folder,
)

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def rehearse(
    run: Run,
    output: Path,
    target: Target | None = None,
    *,
    python: str = sys.executable,
    real_ssh: bool = False,
) -> int:
    """Runs it to its end, and returns the exit code. Without a target, it gets a pool made to fit."""
    gpus = _gpus()
    workload = Workload(target or _local_target(run, len(gpus)), run)
    nodes, each = workload.compute.nodes, workload.gpus
    if nodes * each > len(gpus):
        print(
            f"This machine lacks the run's {nodes * each} GPUs, so its ranks run on the CPU.", file=sys.stderr
        )
        each = 0
    rendezvous, ssh_port = free_ports(2)
    pods = operators.pods(manifests(workload.target, run), rendezvous)
    local = {
        variables.OUTPUT: str(output.absolute()),
        variables.CPUS: str(_cpus() / nodes),
        variables.GPUS: str(each),
        variables.BY_HAND: "1",
        "GLOO_SOCKET_IFNAME": LOOPBACK,
        "NCCL_SOCKET_IFNAME": LOOPBACK,
    }
    # Threads that spin while they wait make training ten times slower on a machine that does anything else.
    inherited = {"OMP_WAIT_POLICY": "PASSIVE", **os.environ}
    if run.experiment.script or run.experiment.has_own_functions:
        inherited["PYTHONPATH"] = python_path(run)
    paths = local_paths(run, output)
    if candidates := local_candidates(run):
        local[variables.PARENT] = candidates.encode()
    with tempfile.TemporaryDirectory(prefix="tunestack-", ignore_cleanup_errors=True) as temporary:
        folder = Path(temporary)
        local[variables.PATHS] = json.dumps(paths | copied_code(run, folder / "inputs"))
        local |= mpi.variables(pods, folder, real_ssh=real_ssh, port=ssh_port)
        processes = []
        for index, pod in enumerate(pods):
            devices = {"CUDA_VISIBLE_DEVICES": ",".join(gpus[index * each : (index + 1) * each])}
            processes.append(kubelet.process(pod, folder / str(index), python, inherited, local | devices))
        return kubelet.run(processes)


def _local_target(run: Run, gpus: int) -> Target:
    compute = run.experiment.compute
    pool: dict[str, object] = {"cpus": _cpus(), "memory_gb": 1, "max_nodes": compute.nodes}
    if each := gpus // compute.nodes:
        pool |= {"gpu": "l4", "gpus_per_node": max(each, compute.processes_per_node or 1)}  # any GPU will do
    cluster = {"context": "local", "namespace": "local", "volume_claim": "local"}
    pools = {compute.pool or "local": pool}
    return Target(
        "local", Environment.model_validate({"existing_cluster": cluster, "image": "local", "pools": pools})
    )


def _cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _gpus() -> list[str]:
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [device for device in chosen.split(",") if device not in ("", "-1")]
    if not shutil.which("nvidia-smi"):
        return []
    listing = subprocess.run(
        ["nvidia-smi", "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return listing.stdout.split() if listing.returncode == 0 else []


def free_ports(count: int) -> list[int]:
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [listener.getsockname()[1] for listener in sockets]
    for listener in sockets:
        listener.close()
    return ports


def unfinished_ancestors(workspace: Workspace, runs: Sequence[Run], environment: str | None) -> list[Run]:
    """Returns what must run first, parents before their children, checked against `environment` if given."""
    ancestors = {each.id: each for run in runs for each in run.ancestors}
    unfinished = [run for run in ancestors.values() if not RunFolder(run_folder(run)).finished]
    for name in dict.fromkeys(run.name for run in unfinished) if environment else ():
        workspace.experiment(name, (), environment)
    return unfinished


def run_first(ancestors: Sequence[Run], target: Target | None, real_ssh: bool) -> int:
    """Runs each in its usual folder, and returns the exit code of the first that doesn't finish, or 0."""
    for run in ancestors:
        print(" ".join(filter(None, ["First its parent,", run.id, run.swept_text])), file=sys.stderr)
        if code := rehearse(run, run_folder(run), target, real_ssh=real_ssh):
            print(f"The parent {run.id} didn't finish, so nothing starts from it.", file=sys.stderr)
            return code
    return 0


def require_current_ancestors(runs: Sequence[Run]) -> None:
    """Refuses one whose remote data has changed. The child itself checks its parent's model."""
    ancestors = {each.id: each for run in runs for each in run.ancestors}
    for run in ancestors.values():
        if (folder := RunFolder(run_folder(run), run.id)).finished:
            description = Description(RunRecord.at(folder.path).checked(RUN_JSON, DESCRIPTION))
            remote = [each for each in description.inputs if Location.parse(each[1]).can_change]
            require_same_inputs(folder, remote, WorkspaceMounts(run.root).path_of, os.environ)
