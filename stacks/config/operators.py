"""Lists the operators, with the API that our manifests need of each."""

from dataclasses import dataclass
from typing import Literal

from trainer.supervisor.objects import KUEUE_WORKLOADS, WORKLOADS, Resource

Operator = Literal["jobset", "kubeflow-trainer", "mpi", "kueue"]


@dataclass(frozen=True)
class OperatorApi:
    """What an operator adds to a cluster."""

    resource: Resource
    """Its main type."""
    since: str
    """Its first release that serves that type with `field`."""
    field: str
    """The field of the type's spec, dotted, that came last among those that we rely on."""
    owns_group: bool = True
    """False if other operators have types in the same API group."""

    @property
    def crd(self) -> str:
        return f"{self.resource[2]}.{self.resource[0]}"


# In the order of a deploy. Trainer needs JobSet's API, and Kueue looks for the others' APIs as it starts.
APIS: dict[Operator, OperatorApi] = {
    "jobset": OperatorApi(WORKLOADS["jobset"], "0.10", "failurePolicy.rules.onJobFailureMessagePatterns"),
    "kubeflow-trainer": OperatorApi(WORKLOADS["kubeflow-trainer"], "2.2", "runtimePatches"),
    "mpi": OperatorApi(WORKLOADS["mpi"], "0.5", "launcherCreationPolicy", owns_group=False),
    "kueue": OperatorApi(KUEUE_WORKLOADS, "0.15", "active"),
}
QUEUES = "queues"  # the release with our flavours and ClusterQueues, which comes after the operators
# Their namespace in Terraform's state. On an existing cluster, a deploy drops it from there.
NAMESPACE_RESOURCE = "kubernetes_namespace_v1.operators"
