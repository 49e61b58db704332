"""Defines and checks the keys of an environment's file: a cluster, its pools and its storage."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, Literal

from pydantic import Field, model_validator

from stacks.config.catalog import Capacity, catalog
from stacks.config.operators import Operator
from stacks.config.pool import QUEUED_SUFFIX, Node, Pool
from stacks.config.server import ServerSettings
from trainer.errors import Problem, suggest
from trainer.spec import Section

SYSTEM_POOL = "system"
WORKLOAD_OPERATORS: tuple[Operator, ...] = ("jobset", "kubeflow-trainer", "mpi")


def _lowercase(shortest: int, longest: int) -> tuple[str, str]:
    return (
        rf"(?=.{{{shortest},{longest}}}$)[a-z]([-a-z0-9]*[a-z0-9])?",
        f"{shortest} to {longest} lowercase letters, digits and '-', from a letter to a letter or digit",
    )


# Each kind of name: its pattern, and that in words. An environment's name is part of service accounts' ids.
NAMES = {
    "environment": _lowercase(1, 20),
    "pool": _lowercase(1, 30),
    "server": _lowercase(1, 30),
    "project": _lowercase(6, 30),
    "network": _lowercase(1, 63),
    "region": (r"[a-z]+-[a-z]+\d+", "one such as us-central1, without a zone's letter"),
    "bucket": (
        r"(?!goog)(?!.*(google|\.\.))[a-z0-9][-a-z0-9_.]{1,61}[a-z0-9]",
        "3 to 63 lowercase letters, digits, '-', '_' and '.', without gs:// or 'google'",
    ),
    "secret": (
        r"[A-Za-z_]\w{0,127}",
        "a variable's name, such as HF_TOKEN; `tunestack secret set` takes the value",
    ),
    "namespace": (r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", "at most 63 lowercase letters, digits and '-'"),
    "claim": (r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?", "lowercase letters, digits, '-' and '.'"),
    "branch": (r"\w[-\w./]{0,99}", "letters, digits, '-', '_', '.' and '/'"),
    "image": (r"[a-z0-9][-\w.:/@]*", "one such as example.com/team/trainer:1"),
}


def _name_problems(kind: str, name: str, key: str) -> Iterator[Problem]:
    pattern, rule = NAMES[kind]
    if not re.fullmatch(pattern, name, re.ASCII):
        shown = "this" if kind == "secret" else f"'{name}'"  # It may be the value, written by mistake.
        yield Problem(f"{shown} isn't a valid {kind} name; use {rule}", key)


class ExistingNetwork(Section):
    """The `network` block: an existing VPC to use in place of a new one."""

    name: str
    """The VPC's name."""
    subnet: str
    """A subnet of it in the environment's region, for the nodes."""
    pods_range: str
    """The name of the subnet's secondary range for pods."""
    services_range: str | None = None
    """The name of its secondary range for Services. Omitted: a range that GKE manages."""
    project: str | None = None
    """The host project of a Shared VPC. Omitted: the environment's own."""

    def is_shared(self, own_project: str | None) -> bool:
        return self.project not in (None, own_project)

    def path(self, own_project: str) -> str:
        return f"projects/{self.project or own_project}/global/networks/{self.name}"

    def subnet_path(self, own_project: str, region: str) -> str:
        return f"projects/{self.project or own_project}/regions/{region}/subnetworks/{self.subnet}"


class ExistingCluster(Section):
    """The `existing_cluster` block: a Kubernetes cluster to use in place of a new GKE one."""

    context: str = Field(min_length=1)
    """A context of your kubeconfig."""
    namespace: str
    """It must exist, and is never deleted."""
    volume_claim: str
    """A claim in that namespace that every node can write to. It holds the runs, and `nfs://` paths."""
    install_operators: bool = True
    """true: the `operators` that the cluster lacks are installed. false: none is installed or removed."""


class Supervisor(Section):
    """The `supervisor` block: the settings of the CronJob that watches over the runs."""

    enabled: bool = True
    """false: no CronJob ends stuck runs or gives up pods on lost nodes, and a run can exceed its ceiling."""
    image: str = "python:3.11-slim-bookworm"
    """Any image with `python3`, 3.10 or later, that the nodes can pull."""


class Nfs(Section):
    """The `nfs` block: the settings of the Filestore share."""

    size_gb: int = Field(1024, ge=1024, le=65433)
    """The size of the Filestore share. It can grow, but not shrink."""


class GitHub(Section):
    """The `github` block: the repository whose workflows review and deploy the environment."""

    repository_id: int = Field(ge=1)
    """The repository whose workflows may sign in: `gh api repos/OWNER/NAME --jq .id`."""
    project_number: int = Field(ge=1)
    """That of `project`: `gcloud projects describe PROJECT --format='value(projectNumber)'`."""
    branch: str = "main"
    """The only branch whose workflows may deploy."""
    nightly_down: bool = False
    """true: the environment is taken down each night, unless a run is active or a model is served."""


class Environment(Section):
    """An environment's file: a cluster, its pools and its storage."""

    project: str | None = None
    """The Google Cloud project's id."""
    region: str | None = None
    mode: Literal["standard", "autopilot"] = "standard"
    state_bucket: str | None = None
    """The bucket for Terraform's state. Omitted: files in the workspace."""
    pools: dict[str, Pool] = Field(min_length=1)
    operators: tuple[Operator, ...] = (*WORKLOAD_OPERATORS, "kueue")
    """Omitted on an existing cluster: all but kueue."""
    supervisor: Supervisor = Supervisor()
    secrets: tuple[str, ...] = ()
    """Names only. Every run gets each as a variable."""
    serve: dict[str, ServerSettings] = Field(default_factory=dict)
    """The models that it serves, by name."""
    notify: str | None = None
    """One of `secrets`, which holds the URL of a webhook. That is told when a run ends."""
    network: ExistingNetwork | None = None
    """A network that exists, which may be a Shared VPC. Omitted: the deploy creates one."""
    keep_checkpoints_days: int | None = Field(None, ge=1, le=36_500)
    """How long the bucket keeps a finished run's checkpoints and tokenized rows. Omitted: for ever."""
    nfs: Nfs | None = None
    """A Filestore share. Omitted: none."""
    readable_buckets: tuple[str, ...] = ()
    """Buckets that runs can read already, such as public ones: the deploy grants nothing on these."""
    max_run_usd: float | None = Field(None, gt=0)
    """The highest ceiling that an experiment may have, with its whole sweep. Omitted: any."""
    github: GitHub | None = None
    """Identities for the GitHub workflows. Omitted: none, and the workflows pass the environment over."""
    protect: bool = False
    """true: the cluster can't be deleted."""
    existing_cluster: ExistingCluster | None = None
    """Use this cluster, and create nothing in Google Cloud."""
    image: str | None = None
    """The trainer's image. Required on an existing cluster; omitted on GKE, the deploy builds it."""

    @model_validator(mode="before")
    @classmethod
    def _kueue_is_a_choice_on_an_existing_cluster(cls, values: Any) -> Any:
        """Leaves Kueue out by default there, since its webhooks would see every team's Jobs and pods."""
        if isinstance(values, dict) and values.get("existing_cluster"):
            return {"operators": WORKLOAD_OPERATORS} | values
        return values

    @property
    def autopilot(self) -> bool:
        return self.mode == "autopilot"

    @property
    def operators_to_install(self) -> tuple[Operator, ...]:
        theirs = self.existing_cluster and not self.existing_cluster.install_operators
        return () if theirs else self.operators

    def node(self, pool_name: str) -> Node:
        return self.pools[pool_name].node(self.region)

    def pool_of(self, server: str) -> str:
        return self.serve[server].pool or next(iter(self.pools))

    def queued(self, pool_name: str) -> bool:
        """Tells whether Kueue asks for the pool's nodes, by queued provisioning."""
        return self.pools[pool_name].capacity == "flex-start" and "kueue" in self.operators

    def node_pools(self, pool_name: str) -> list[tuple[str, Capacity, bool]]:
        """Returns the pool's node pools on GKE Standard: each one's name, capacity, and if it is queued."""
        pool = self.pools[pool_name]
        found = [(name, capacity, pool.needs_queue) for capacity, name in pool.node_pools(pool_name).items()]
        if self.queued(pool_name) and not pool.needs_queue:  # The plain one serves what Kueue can't run.
            found.append((f"{pool_name}-{QUEUED_SUFFIX}", "flex-start", True))
        return found

    def problems(self, name: str) -> Iterator[Problem]:
        """Yields the mistakes that involve several keys, or a name's form."""
        yield from _name_problems("environment", name, "")
        for pool_name in self.pools:
            yield from _name_problems("pool", pool_name, f"pools.{pool_name}")
        for secret in self.secrets:
            yield from _name_problems("secret", secret, "secrets")
        for key, names in (("operators", self.operators), ("secrets", self.secrets)):
            if len(set(names)) < len(names):
                yield Problem("has the same name twice; remove one", key)
        if "kubeflow-trainer" in self.operators and "jobset" not in self.operators:
            yield Problem("kubeflow-trainer runs its jobs as JobSets; add jobset", "operators")
        if self.state_bucket is not None:
            yield from _name_problems("bucket", self.state_bucket, "state_bucket")
        if self.image is not None:
            yield from _name_problems("image", self.image, "image")
        yield from _name_problems("image", self.supervisor.image, "supervisor.image")
        if self.notify is not None and self.notify not in self.secrets:  # It may be the URL, by mistake.
            yield Problem("must be one of `secrets`; `tunestack secret set` takes the URL", "notify")
        cluster = self.existing_cluster
        of_place = list(self._existing_cluster_problems(cluster) if cluster else self._gke_problems(name))
        yield from of_place
        for server in self.serve:
            yield from _name_problems("server", server, f"serve.{server}")
            for problem in self._server_problems(server, pools_are_valid=not of_place):
                yield replace(problem, key=f"serve.{server}.{problem.key}")

    def _server_problems(self, name: str, *, pools_are_valid: bool) -> Iterator[Problem]:
        settings = self.serve[name]
        yield from settings.problems()
        for namespace in settings.clients:
            yield from _name_problems("namespace", namespace, "clients")
        if settings.image is not None:
            yield from _name_problems("image", settings.image, "image")
        if settings.pool is None and len(self.pools) > 1:
            yield Problem(f"there are several pools; choose from {', '.join(self.pools)}", "pool")
        elif (pool := self.pool_of(name)) not in self.pools:
            yield Problem(f"there is no pool '{pool}'; {suggest(pool, self.pools)}", "pool")
        elif pools_are_valid:
            yield from settings.pool_problems(
                self.pools[pool], self.node(pool).gpus, autopilot=self.autopilot
            )

    def deploy_problems(self) -> Iterator[Problem]:
        """Yields what stops a deploy, and no other command. The environment must be valid."""
        if self.serve and not self.supervisor.enabled:
            message = "a server needs it, or a replica that fails its check would keep its node; enable it"
            yield Problem(message, "supervisor.enabled")
        for name, pool in self.pools.items():
            falls_back_from_flex = "flex-start" in pool.capacities[:-1]
            if falls_back_from_flex and self.region and len(zones := pool.zones_in(self.region)) > 1:
                fix = f"put it last, or give the pool `zones: [{zones[0]}]`"
                message = f"flex-start waits in each zone in turn, so it may not fall back for hours; {fix}"
                yield Problem(message, f"pools.{name}.capacity")

    def warnings(self) -> Iterator[Problem]:
        """Yields what works, but worse than the user may expect. The environment must be valid."""
        for name, pool in self.pools.items():
            machine = self.node(name).machine
            if machine and machine.fast_network and pool.max_nodes > 1:
                yield Problem(
                    f"{machine.name} nodes talk over the ordinary network, because {machine.fast_network} "
                    "isn't set up; a run on several nodes will be slower than the hardware allows",
                    f"pools.{name}",
                )
            if pool.capacity == "flex-start" and not self.queued(name):
                message = (
                    "GKE gives up a request for flex-start after 15 minutes, unless it is queued; add kueue"
                )
                yield Problem(message, "operators")
        if not self.supervisor.enabled:
            message = "without it, a run that can't start keeps its nodes, and can cost more than its ceiling"
            yield Problem(message, "supervisor.enabled")
        if self.region and self.region not in catalog().regions:
            yield Problem("isn't in the catalog, so zones go unchecked and prices are unknown", "region")

    def _existing_cluster_problems(self, cluster: ExistingCluster) -> Iterator[Problem]:
        yield from _name_problems("namespace", cluster.namespace, "existing_cluster.namespace")
        yield from _name_problems("claim", cluster.volume_claim, "existing_cluster.volume_claim")
        if self.image is None:
            yield Problem("is required with existing_cluster: the trainer's image, built and pushed", "image")
        only_on_gke = "project region mode nfs readable_buckets github protect network keep_checkpoints_days"
        for key in only_on_gke.split():
            if getattr(self, key) != Environment.model_fields[key].default:
                yield Problem("has no effect with existing_cluster; remove one of them", key)
        for name, pool in self.pools.items():
            yield from _in_pool(name, pool.problems_on_existing_cluster())

    def _gke_problems(self, name: str) -> Iterator[Problem]:
        for key, value in (("project", self.project), ("region", self.region)):
            if value is None:
                yield Problem("is required, unless existing_cluster is set", key)
            else:
                yield from _name_problems(key, value, key)
        if re.search("g[o0]{2}gle", name):
            yield Problem("the name becomes part of a bucket's, which can't hold 'google'; rename the file")
        if self.github:
            yield from _name_problems("branch", self.github.branch, "github.branch")
            if not self.state_bucket:
                yield Problem("the workflows need the state in a bucket; set state_bucket", "github")
            if self.github.nightly_down and self.protect:
                yield Problem("protect keeps the cluster up; remove one of them", "github.nightly_down")
        for bucket in self.readable_buckets:
            yield from _name_problems("bucket", bucket, "readable_buckets")
        for key, value in self.network or ():
            if value is not None:
                kind = "project" if key == "project" else "network"
                yield from _name_problems(kind, value, f"network.{key}")
        if self.network and self.network.pods_range == self.network.services_range:
            yield Problem("is the pods' range too; name another, or leave it out", "network.services_range")
        region = self.region if re.fullmatch(NAMES["region"][0], self.region or "") else None
        for pool_name, pool in self.pools.items():
            yield from _in_pool(pool_name, pool.problems_on_gke(region, autopilot=self.autopilot))
            if pool_name in (SYSTEM_POOL, "default-pool"):
                yield Problem("the cluster uses this name itself; choose another", f"pools.{pool_name}")
            derived = {each for each, _, _ in self.node_pools(pool_name) if each != pool_name}
            for taken in self.pools.keys() & derived:
                yield Problem(f"{pool_name} uses this name for a capacity; choose another", f"pools.{taken}")
            if pool.needs_queue and "kueue" not in self.operators:
                yield Problem(
                    "flex-start gets several nodes together only through Kueue; "
                    "add kueue to operators, or set max_nodes: 1",
                    f"pools.{pool_name}.max_nodes",
                )


def _in_pool(name: str, problems: Iterable[Problem]) -> Iterator[Problem]:
    return (replace(problem, key=f"pools.{name}.{problem.key}") for problem in problems)
