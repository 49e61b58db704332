"""Derives the names of an environment's resources from its name and its keys.

Stacks find each other's resources by these, and so need no remote state.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from stacks.config.environment import Environment
from stacks.config.image import image_tag
from stacks.config.pool import DeviceKind

IN_CLUSTER = ("operators", "workloads")  # the stacks that deploy into the cluster
HUB_CACHE, HUB_CACHE_DAYS = "hub-cache", 30  # the folder of the bucket with copies of the hub's files
HUB_TOKEN = "HF_TOKEN"  # the secret
ENVIRONMENT_LABEL = "tunestack.dev/environment"  # on the Kubernetes objects that Terraform holds itself


@dataclass(frozen=True)
class Target:
    """A named environment to deploy to, with the names of its resources."""

    name: str
    environment: Environment

    @property
    def prefix(self) -> str:
        """The name of the cluster, the network and the registry, and the start of most other names."""
        return f"tunestack-{self.name}"

    @property
    def on_gke(self) -> bool:
        return self.environment.existing_cluster is None

    @property
    def stacks(self) -> tuple[str, ...]:
        """The environment's stacks, less their `<env>-` prefix, in the order of a deploy."""
        return ("base", "cluster", *IN_CLUSTER) if self.on_gke else IN_CLUSTER

    @property
    def project(self) -> str:
        assert self.environment.project, "only on GKE"
        return self.environment.project

    @property
    def region(self) -> str:
        assert self.environment.region, "only on GKE"
        return self.environment.region

    @property
    def zone(self) -> str:
        """Where the system pool and Filestore are. Not every region has a zone a, but each has b."""
        return f"{self.region}-b"

    @property
    def namespace(self) -> str:
        """Workload Identity can't tell a project's clusters apart, so each environment has its own."""
        cluster = self.environment.existing_cluster
        return cluster.namespace if cluster else self.prefix

    @property
    def operators_namespace(self) -> str:
        return f"{self.prefix}-operators"

    @property
    def setup_namespace(self) -> str:
        """Where the Job runs that makes the Filestore share writable."""
        return f"{self.prefix}-setup"

    @property
    def service_account(self) -> str | None:
        """The Kubernetes service account of the runs' pods."""
        return "trainer" if self.on_gke else None

    @property
    def server_account(self) -> str | None:
        """That of the servers' replicas."""
        return "server" if self.on_gke else None

    @property
    def bucket(self) -> str:
        return f"{self.project}-{self.prefix}"

    @property
    def claim(self) -> str | None:
        """The volume claim that `nfs://` paths are on."""
        if cluster := self.environment.existing_cluster:
            return cluster.volume_claim
        return "nfs" if self.environment.nfs else None

    @property
    def secrets(self) -> str:
        """The SecretProviderClass; on an existing cluster, the Secret."""
        return f"{self.prefix}-secrets"

    @property
    def server_secrets(self) -> list[str]:
        """Those that replicas may read."""
        return [HUB_TOKEN] if self.environment.serve and HUB_TOKEN in self.environment.secrets else []

    @property
    def server_secret_provider(self) -> str:
        """Their SecretProviderClass. A mount fails unless its pod may read all of a class's secrets."""
        return f"{self.prefix}-server-secrets"

    @property
    def ended_runs(self) -> str:
        """The ConfigMap in which `stop` and `down` note ended attempts. On GKE, only for a waiting child."""
        return f"{self.prefix}-ended"

    @property
    def supervisor(self) -> str:
        """The supervisor's CronJob, its account, and the ConfigMap with its records."""
        return f"{self.prefix}-supervisor"

    @property
    def labels(self) -> dict[str, str]:
        """On every Google resource that takes labels, so that the bill can be split by them."""
        return {"app": "tunestack", "environment": self.name}

    def local_state(self, stack: str) -> str:
        """Returns the name of a stack's state file, for an environment without a state bucket."""
        return f"terraform.{self.name}-{stack}.tfstate"

    def state_prefix(self, stack: str) -> str:
        """Returns the folder of a stack's state in the state bucket."""
        return f"tunestack/{self.name}-{stack}"

    def secret_id(self, name: str) -> str:
        return f"{self.prefix}-{name}"

    def queue(self, pool_name: str) -> str:
        """Returns the name of a pool's flavour and queues in Kueue."""
        return f"{self.prefix}-{pool_name}"

    def account_id(self, role: str) -> str:
        """Returns a Google service account's id, which has at most 30 characters."""
        return f"ts-{self.name}-{role}"

    def account_email(self, role: str) -> str:
        return f"{self.account_id(role)}@{self.project}.iam.gserviceaccount.com"

    def trainer_image(self, device: DeviceKind) -> str:
        if self.environment.image:
            return self.environment.image
        repository = f"{self.region}-docker.pkg.dev/{self.project}/{self.prefix}"
        return f"{repository}/trainer-{device}:{image_tag()}"

    def other_repositories(self, images: Iterable[str | None]) -> list[tuple[str, str]]:
        """Returns the location and name of the project's other repositories that hold an image in use."""
        pattern = re.compile(rf"([-a-z0-9]+)-docker\.pkg\.dev/{self.project}/([-a-z0-9]+)/")
        own = self.environment.image, *(server.image for server in self.environment.serve.values())
        matches = (pattern.match(image) for image in (*images, *own) if image)
        return sorted({(found[1], found[2]) for found in matches if found} - {(self.region, self.prefix)})
