"""Pairs a run with its environment, and settles what the experiment leaves out, such as kind and pool."""

import hashlib
import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from stacks.config.experiment import Compute, Kind
from stacks.config.pool import Node
from stacks.config.run import HASH_LENGTH, Run
from stacks.config.target import Target
from stacks.workloads.placement import Placement, placement
from stacks.workloads.volumes import Storage, storage
from trainer.supervisor import objects

Manifest = dict[str, Any]

# The longest derived name is a TrainJob's pod, NAME-dataset-initializer-0-0-xxxxx, which must fit 63.
MAX_NAME = 33
RBAC = "rbac.authorization.k8s.io"


def release_name(run_id: str) -> str:
    """Returns the name of the run's Helm release and of its objects. Distinct runs get distinct names."""
    name, _, hash = run_id.rpartition("/")
    room = MAX_NAME - HASH_LENGTH - 1
    if re.fullmatch(rf"[a-z][a-z0-9-]{{0,{room - 1}}}", name):
        return f"{name}-{hash}"
    slug = re.sub(r"[^a-z0-9]+", "-", name.lower())
    slug = (slug if slug[:1].isalpha() else f"r{slug}")[: room - 7].rstrip("-")
    return f"{slug}-{hashlib.sha256(name.encode()).hexdigest()[:6]}-{hash}"


@dataclass(frozen=True)
class Workload:
    """A run in an environment, with its kind, pool and processes settled. Manifests are built from it."""

    target: Target
    run: Run

    @property
    def name(self) -> str:
        return release_name(self.run.id)

    @property
    def compute(self) -> Compute:
        return self.run.experiment.compute

    @property
    def kind(self) -> Kind:
        if self.compute.kind:
            return self.compute.kind
        if self.compute.runtime != "torch":
            return "trainjob"
        return "jobset" if "jobset" in self.target.environment.operators else "job"

    @property
    def pool(self) -> str:
        return self.compute.pool or next(iter(self.target.environment.pools))

    @property
    def node(self) -> Node:
        return self.target.environment.node(self.pool)

    @property
    def processes(self) -> int:
        """The number of processes on each node."""
        return 1 if self.compute.runtime == "jax" else self.compute.processes_per_node or self.node.gpus or 1

    @property
    def gpus(self) -> int:
        """The GPUs of each pod. A script may use several in a process, and Autopilot allows few counts."""
        if self.run.experiment.script or self.target.environment.autopilot:
            return self.node.gpus
        return min(self.node.gpus, self.processes)

    @property
    def has_foreign_image(self) -> bool:
        """Whether its image isn't ours, so that the launcher has to be mounted."""
        return bool(self.run.experiment.image) or self.compute.runtime in ("jax", "mlx")

    @cached_property
    def placement(self) -> Placement:
        return placement(self.target, self.pool, gpus=self.gpus, cpus=self.compute.cpus_per_node)

    @cached_property
    def storage(self) -> Storage:
        return storage(self.target, self.run)

    @cached_property
    def settings(self) -> str:
        """A digest of what the user wrote that reaches the run's pods, but for the attempt.

        How a release of tunestack renders those keys is no part of it, so an upgrade replaces no run.
        """
        environment, pool = self.target.environment, self.target.environment.pools[self.pool]
        resolved = {"kind", "pool", "processes_per_node", "attempt"}
        left_out: dict[str, Any] = {"environments": True, "sweep": True, "compute": resolved}
        if self.run.experiment.train.max_steps and self.run.experiment.train.epochs == 1:
            left_out["train"] = {"epochs"}  # which counts in no id, and in no deployed revision
        keys = self.run.experiment.model_dump(mode="json", exclude_defaults=True, exclude=left_out)
        cluster = environment.existing_cluster
        facts = {
            "run": self.run.id,
            "keys": {key: value for key, value in keys.items() if value != {}},
            "inputs": {location: found.digest for location, found in self.run.inputs.items()},
            "resolved": [
                self.kind,
                self.pool,
                self.processes,
                pool.needs_queue,
                "kueue" in environment.operators,
            ],
            "pool": pool.model_dump(
                mode="json", exclude_defaults=True, exclude={"max_nodes", "usd_per_hour"}
            ),
            "environment": environment.model_dump(
                mode="json", exclude_defaults=True, include={"project", "mode"}
            ),
            # GKE mounts whichever secrets there are when a pod starts.
            "secrets": sorted(environment.secrets) if cluster else bool(environment.secrets),
            "claim": [cluster.namespace, cluster.volume_claim] if cluster else None,
        }
        return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def revision(self) -> str:
        return f"{self.settings}-{self.compute.attempt}"

    @property
    def labels(self) -> dict[str, str]:
        return {objects.RUN_LABEL: self.name}

    def manifest(self, api_version: str, kind: str, *, queued: bool = False, **body: Any) -> Manifest:
        """Returns one of the run's objects. The one that is `queued` is the one that Kueue admits."""
        annotations = {objects.RUN_ID: self.run.id}
        if kind.lower() == self.kind:
            annotations |= {
                objects.REVISION: self.revision,
                objects.NODES: str(self.compute.nodes),
                objects.MAX_HOURS: str(self.compute.max_hours),
            }
        labels = self.labels
        if queued and "kueue" in self.target.environment.operators:
            labels[objects.KUEUE_QUEUE_LABEL] = self.target.queue(self.pool)
        metadata = {
            "name": self.name,
            "namespace": self.target.namespace,
            "labels": labels,
            "annotations": annotations,
        }
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def kubernetes_object(api_version: str, kind: str, name: str, **body: Any) -> Manifest:
    """Returns an object that belongs to no run. If it needs a namespace, it gets that of its release."""
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, **body}


def rule(resource: objects.Resource, *verbs: str) -> Manifest:
    """Returns the rule of a role that allows these verbs on one type."""
    group, _, plural = resource
    return {"apiGroups": [group], "resources": [plural], "verbs": list(verbs)}


def granted(kind: str, metadata: dict[str, str], rules: list[Manifest], subject: Manifest) -> list[Manifest]:
    """Returns a Role or a ClusterRole, and its binding to `subject` under the same name."""
    head = {"apiVersion": f"{RBAC}/v1", "metadata": metadata}
    binding = {"roleRef": {"apiGroup": RBAC, "kind": kind, "name": metadata["name"]}, "subjects": [subject]}
    return [head | {"kind": kind, "rules": rules}, head | {"kind": f"{kind}Binding", **binding}]
