"""Defines the base stack, which holds what outlives the cluster: network, storage, secrets and images."""

from pathlib import Path

from cdktf_cdktf_provider_google.project_service import ProjectService
from cdktf_cdktf_provider_google.secret_manager_secret import SecretManagerSecret
from constructs import Construct

from stacks.cloud.apis import apis as needed_apis
from stacks.cluster import steps
from stacks.cluster.github import GitHubIdentities
from stacks.cluster.image import TrainerImages
from stacks.cluster.network import Network
from stacks.cluster.stack import Dependencies, Stack
from stacks.cluster.storage import Filestore, ResultsBucket
from stacks.config.purpose import Purpose
from stacks.config.target import Target


class BaseStack(Stack):
    """The stack of what outlives the cluster: the network, storage, secrets and images."""

    def __init__(self, scope: Construct, target: Target, root: Path, purpose: Purpose) -> None:
        super().__init__(scope, "base", target, root, purpose)
        self.use_google()
        environment = target.environment
        # Other environments, and whatever else the project holds, may need an API after we are gone.
        apis: Dependencies = [
            ProjectService(self, f"api_{api}", service=f"{api}.googleapis.com", disable_on_destroy=False)
            for api in needed_apis(environment)
        ]
        network = None if environment.network else Network(self, after=apis)
        results = ResultsBucket(self, protected=purpose != "purge", after=apis)
        if environment.nfs:
            Filestore(self, network, protected=purpose != "purge", after=apis)
        for name in environment.secrets:
            SecretManagerSecret(
                self,
                f"secret_{name}",
                secret_id=target.secret_id(name),
                replication={"auto": {}},
                depends_on=apis,
            )
        buckets = {"results": results.bucket.name}
        if not environment.image:
            buckets["sources"] = TrainerImages(self, after=apis).sources.name
        if environment.github:
            GitHubIdentities(self, buckets, after=apis)
        if purpose != "purge":
            steps.on_destroy(self, "guard", "before_deleting_results", self.resources())
