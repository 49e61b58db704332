"""Finds out who has installed an operator, and prepares the cluster for one of ours."""

from dataclasses import dataclass
from typing import Any, Literal

from stacks.cloud.kubernetes_api import NAMESPACES, Cluster
from stacks.config.operators import APIS, Operator
from stacks.config.target import ENVIRONMENT_LABEL
from stacks.lifecycle.releases import release_of, releases_in
from trainer.errors import BadInput
from trainer.supervisor.objects import DEPLOYMENTS, Manifest

CRDS = ("apiextensions.k8s.io", "v1", "customresourcedefinitions")
WEBHOOKS = [
    ("admissionregistration.k8s.io", "v1", f"{kind}webhookconfigurations")
    for kind in ("mutating", "validating")
]
# On the operators' namespace, once a step has seen to it: the CRDs that were there before our release.
FOUND_CRDS = "tunestack.dev/found-crds"
RUNS_NAMESPACE = "tunestack.dev/runs-namespace"  # beside it, to tell environments of one name apart


@dataclass(frozen=True)
class Installation:
    """The state of one operator in a cluster: whether it is installed, and by whom."""

    state: Literal["absent", "ours", "theirs", "crds"]
    """`crds`: someone else's CRD is there, and no controller can be seen."""
    problem: str = ""
    """Why our runs can't use it."""


def find(cluster: Cluster, name: Operator) -> Installation:
    api, namespace = APIS[name], cluster.target.operators_namespace
    if name in cluster.target.environment.operators_to_install and (clash := namesake(cluster)):
        return Installation("theirs", clash)
    if name in releases_in(cluster, namespace, needed=False):
        return Installation("ours")
    if not (crd := cluster.get(CRDS, api.crd)):
        return Installation("absent")
    if release_of(crd)[0] == namespace:
        return Installation("ours")
    state: Literal["theirs", "crds"] = "theirs" if _has_controller(cluster, name) else "crds"
    if any(_fits(version, name) for version in crd["spec"]["versions"]):
        return Installation(state)
    fix = f"ask its owner to upgrade it, or remove {name} from operators"
    return Installation(state, f"the cluster has a {name} that is older than {api.since}; {fix}")


def namesake(cluster: Cluster) -> str | None:
    """Returns the problem, if the operators' namespace is in use by another environment of our name."""
    target = cluster.target
    releases = releases_in(cluster, target.operators_namespace, needed=False)
    if all(release.kept for release in releases.values()):
        return None
    metadata = (cluster.get(NAMESPACES, target.operators_namespace) or {}).get("metadata", {})
    if (other := metadata.get("annotations", {}).get(RUNS_NAMESPACE)) in (None, target.namespace):
        return None
    return (
        f"the cluster has an environment named {target.name} already, in the namespace {other}; "
        "rename this one's file or, if that is this one, take it down there first"
    )


def _fits(version: Manifest, name: Operator) -> bool:
    if not (version["served"] and version["name"] == APIS[name].resource[1]):
        return False
    schema: Any = version["schema"]["openAPIV3Schema"]
    for key in ("spec", *APIS[name].field.split(".")):
        schema = schema.get("items", schema)
        if key not in schema.get("properties", {}):
            return bool(schema.get("x-kubernetes-preserve-unknown-fields"))
        schema = schema["properties"][key]
    return True


def _has_controller(cluster: Cluster, name: Operator) -> bool:
    """Looks for the operator's webhook or, since the MPI Operator has none, for its Deployment."""
    group, _, plural = APIS[name].resource
    if name == "mpi":
        pods = (each["spec"]["template"]["spec"] for each in cluster.listed(DEPLOYMENTS, "", namespace=""))
        return any("mpi-operator" in c["image"] + c["name"] for pod in pods for c in pod["containers"])
    for configuration in cluster.listed(WEBHOOKS[1], "", namespace=""):
        for webhook in configuration.get("webhooks", ()):
            # Kueue has a webhook for each of the other operators' types too.
            of_kueue = webhook["name"].endswith(".kb.io") and "kueue" in configuration["metadata"]["name"]
            rules = () if of_kueue and name != "kueue" else webhook.get("rules", ())
            if any(group in rule["apiGroups"] and plural in rule["resources"] for rule in rules):
                return True
    return False


def prepare(cluster: Cluster, release: str) -> None:
    """Comes before Helm installs a release of the operators stack. It takes over one that was kept."""
    target = cluster.target
    if clash := namesake(cluster):
        raise BadInput(clash)
    labels = {ENVIRONMENT_LABEL: target.name, "pod-security.kubernetes.io/enforce": "baseline"}
    metadata = {"name": target.operators_namespace, "labels": labels}
    cluster.create(NAMESPACES, {"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})
    found = []
    if earlier := releases_in(cluster, target.operators_namespace).get(release):
        earlier.take_over()
    elif release == "jobset" and cluster.get(CRDS, APIS["jobset"].crd):
        found = [APIS["jobset"].crd]
    mark_namespace(cluster, *found)


def mark_namespace(cluster: Cluster, *found: str) -> None:
    """Records that Terraform doesn't hold the operators' namespace, whose it is, and others' CRDs."""
    namespace = cluster.get(NAMESPACES, cluster.target.operators_namespace)
    if namespace and not cluster.target.on_gke:  # There Terraform does, and the whole cluster is ours.
        crds = " ".join(sorted({*(found_crds(namespace) or ()), *found}))
        cluster.set_metadata(
            NAMESPACES, namespace, annotations={FOUND_CRDS: crds, RUNS_NAMESPACE: cluster.target.namespace}
        )


def found_crds(namespace: Manifest) -> list[str] | None:
    """Returns what `mark_namespace` has recorded, or None if the namespace isn't marked."""
    marked = namespace["metadata"].get("annotations", {}).get(FOUND_CRDS)
    return None if marked is None else list(marked.split())
