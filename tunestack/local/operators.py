"""Does locally what each operator does: expands a workload into pods, and injects their variables."""

from dataclasses import dataclass, field

from stacks.workloads.workload import Manifest

HOSTFILE = "/etc/mpi/hostfile"


@dataclass(frozen=True)
class LocalPod:
    """One pod of a workload, as its operator would create it, to be run on this machine."""

    name: str
    spec: Manifest
    injected: dict[str, str] = field(default_factory=dict)
    hostfile: str | None = None
    address: str = "127.0.0.1"
    """It stands in for the pod's name in DNS."""
    serves: bool = False
    """An MPI worker, which runs until the workload is over."""


def pods(manifests: list[Manifest], port: int) -> list[LocalPod]:
    """Returns the workload's pods. They share this machine, so `port` replaces the rendezvous port."""
    workload = manifests[-1]
    name, spec = workload["metadata"]["name"], workload["spec"]
    master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    if workload["kind"] == "Job":
        return _job(name, spec, master)
    if workload["kind"] == "JobSet":
        return _job(f"{name}-node-0", spec["replicatedJobs"][0]["template"]["spec"], master)
    if workload["kind"] == "MPIJob":
        launcher, worker = (spec["mpiReplicaSpecs"][role] for role in ("Launcher", "Worker"))
        names = [f"{name}-worker-{index}" for index in range(worker["replicas"])]
        intel, slots = spec["mpiImplementation"] == "Intel", spec["slotsPerWorker"]
        return _mpi(f"{name}-launcher", launcher["template"], names, worker["template"], slots, port, intel)
    return _train_job(name, spec["trainer"], manifests[-2]["spec"], port)


def _job(name: str, spec: Manifest, injected: dict[str, str]) -> list[LocalPod]:
    if spec.get("completionMode") != "Indexed":
        return [LocalPod(name, spec["template"]["spec"], injected)]
    return [
        LocalPod(f"{name}-{index}", spec["template"]["spec"], injected | {"JOB_COMPLETION_INDEX": str(index)})
        for index in range(spec["completions"])
    ]


def _train_job(name: str, trainer: Manifest, runtime: Manifest, port: int) -> list[LocalPod]:
    jobs = {
        job["name"]: job["template"]["spec"]["template"]
        for job in runtime["template"]["spec"]["replicatedJobs"]
    }
    nodes, policy = trainer["numNodes"], runtime["mlPolicy"]
    names = [f"{name}-node-0-{index}" for index in range(nodes)]
    if "mpi" in policy:
        return _mpi(
            f"{name}-launcher-0-0", jobs["launcher"], names, jobs["node"], trainer["numProcPerNode"], port
        )

    def injected(index: int) -> dict[str, str]:
        if "jax" in policy:
            values = {"NUM_PROCESSES": nodes, "PROCESS_ID": index, "COORDINATOR_ADDRESS": f"127.0.0.1:{port}"}
            return {f"JAX_{key}": str(value) for key, value in values.items()}
        values = {"NNODES": nodes, "NPROC_PER_NODE": trainer["numProcPerNode"], "NODE_RANK": index}
        values |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        return {f"PET_{key}": str(value) for key, value in values.items()}

    return [LocalPod(pod_name, jobs["node"]["spec"], injected(index)) for index, pod_name in enumerate(names)]


def _mpi(
    name: str,
    launcher: Manifest,
    names: list[str],
    worker: Manifest,
    slots: int,
    port: int,
    intel: bool = False,
) -> list[LocalPod]:
    workers = [
        LocalPod(
            pod_name,
            worker["spec"],
            {"MASTER_PORT": str(port)},
            address=f"127.0.{2 + index // 250}.{1 + index % 250}",
            serves=True,
        )
        for index, pod_name in enumerate(names)
    ]
    retry = "-o ConnectionAttempts=10"
    if intel:
        line = "{}:{}\n"
        injected = {
            "I_MPI_HYDRA_HOST_FILE": HOSTFILE,
            "I_MPI_HYDRA_BOOTSTRAP_EXEC_EXTRA_ARGS": retry,
            "I_MPI_PERHOST": str(slots),
        }
    else:
        line = "{} slots={}\n"
        injected = {
            "OMPI_MCA_orte_default_hostfile": HOSTFILE,
            "OMPI_MCA_orte_keep_fqdn_hostnames": "true",
            "OMPI_MCA_orte_set_default_slots": str(slots),
            "OMPI_MCA_plm_rsh_args": retry,
        }
    hostfile = "".join(line.format(pod.address, slots) for pod in workers)
    return [*workers, LocalPod(name, launcher["spec"], injected, hostfile)]
