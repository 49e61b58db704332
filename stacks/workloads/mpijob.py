"""Builds an MPIJob, whose small launcher pod starts the ranks on the workers with mpirun over SSH."""

from stacks.workloads.pod import SSH_KEYS, Role, pod
from stacks.workloads.workload import Manifest, Workload, granted
from trainer.supervisor.objects import MAX_RESTARTS

# The launcher's Job counts every restart alike. So it gets no limit, and the supervisor keeps the count.
UNLIMITED = 1_000_000


def manifests(workload: Workload) -> list[Manifest]:
    compute = workload.compute
    restarts = UNLIMITED if workload.target.environment.supervisor.enabled else compute.max_restarts

    def replicas(role: Role, count: int) -> Manifest:
        template = pod(workload, compute.mpi, role)
        # The operator wants the policy beside the template, and warns about one inside it.
        return {
            "replicas": count,
            "restartPolicy": template["spec"].pop("restartPolicy"),
            "template": template,
        }

    spec = {
        "mpiImplementation": "Intel" if compute.mpi == "intel" else "OpenMPI",
        "slotsPerWorker": workload.processes,
        "sshAuthMountPath": SSH_KEYS,
        "launcherCreationPolicy": "WaitForWorkersReady",
        "runPolicy": {"cleanPodPolicy": "Running", "backoffLimit": restarts},
        "mpiReplicaSpecs": {
            "Launcher": replicas("mpi-launcher", 1),
            "Worker": replicas("mpi-worker", compute.nodes),
        },
    }
    job = workload.manifest("kubeflow.org/v2beta1", "MPIJob", queued=True, spec=spec)
    job["metadata"]["annotations"][MAX_RESTARTS] = str(compute.max_restarts)
    return [job]


def right_to_resume() -> list[Manifest]:
    """Returns a role that the operator's own manifest lacks. Without it, a suspended run never resumes."""
    rule = {"apiGroups": ["batch"], "resources": ["jobs/status"], "verbs": ["update"]}
    operator = {"kind": "ServiceAccount", "name": "mpi-operator", "namespace": "mpi-operator"}
    return granted("ClusterRole", {"name": "mpi-operator-resume"}, [rule], operator)
