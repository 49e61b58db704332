"""Waits until the operators' webhooks answer, by dry runs. Where there is no webhook, there is no wait."""

import re
from collections.abc import Iterator, Sequence

from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import RUNTIMES, Cluster
from stacks.config.operators import APIS
from stacks.config.target import Target
from stacks.lifecycle.draining import until_none
from trainer.supervisor.objects import KUEUE_WORKLOADS, WORKLOADS, Manifest, Resource

# A webhook that has only just started may be out of reach. Trainer's and Kueue's look a TrainJob's runtime
# up in a cache, which may not have it yet.
UNREACHABLE = re.compile(r"failed calling webhook")
NOT_READY = re.compile(rf"{UNREACHABLE.pattern}|must be created before the TrainJob|runtime '\S+' not found")
READY_SECONDS = 600


def wait_for_operators(cluster: Cluster) -> None:
    _wait(cluster, list(_probes(cluster.target)), UNREACHABLE)


def create_runtime(cluster: Cluster, runtime: Manifest, job: Manifest) -> None:
    """Creates a TrainJob's runtime ahead of its release, and waits until the webhooks know it.

    Helm, which would create both at once, adopts the runtime by its annotations.
    """
    metadata = runtime["metadata"]
    metadata["labels"]["app.kubernetes.io/managed-by"] = "Helm"
    metadata["annotations"]["meta.helm.sh/release-name"] = job["metadata"]["name"]
    metadata["annotations"]["meta.helm.sh/release-namespace"] = metadata["namespace"]
    cluster.create(RUNTIMES, runtime)
    _wait(cluster, [(WORKLOADS["kubeflow-trainer"], job)], NOT_READY)


def _wait(cluster: Cluster, probes: Sequence[tuple[Resource, Manifest]], passing: re.Pattern[str]) -> None:
    """Any other refusal is an answer. If it matters, Helm reports it."""

    def unanswered() -> list[str]:
        refusals = (cluster.refusal(resource, manifest) for resource, manifest in probes)
        return [why for why in refusals if why and passing.search(why)]

    if causes := until_none(unanswered, "the operators' webhooks", READY_SECONDS):
        raise CloudError(f"an operator isn't ready after {READY_SECONDS // 60} minutes: {causes[0]}")


def _probes(target: Target) -> Iterator[tuple[Resource, Manifest]]:
    """Yields, for each operator that has webhooks, the least object that reaches them."""

    def probe(resource: Resource, kind: str, spec: Manifest) -> tuple[Resource, Manifest]:
        # On GKE the runs' namespace comes with the workloads stack.
        namespace = target.operators_namespace if target.on_gke else target.namespace
        metadata = {"name": "tunestack-probe", "namespace": namespace}
        version = "/".join(resource[:2])
        return resource, {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}

    operators = target.environment.operators
    if "jobset" in operators:
        yield probe(APIS["jobset"].resource, "JobSet", {})
    if "kubeflow-trainer" in operators:
        yield probe(APIS["kubeflow-trainer"].resource, "TrainJob", {"runtimeRef": {"name": "none"}})
        yield probe(RUNTIMES, "TrainingRuntime", {})
    if "kueue" in operators:
        pod = {"restartPolicy": "Never", "containers": [{"name": "probe", "image": "none"}]}
        yield probe(WORKLOADS[None], "Job", {"template": {"spec": pod}})
        yield probe(KUEUE_WORKLOADS, "Workload", {"podSets": [{"count": 1, "template": {"spec": pod}}]})
