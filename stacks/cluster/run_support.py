"""Creates what runs need on GKE: a namespace, an identity, their files, the secrets and the NFS share."""

import json
from collections.abc import Sequence
from functools import cached_property

from cdktf import ITerraformDependable
from cdktf_cdktf_provider_google.artifact_registry_repository_iam_member import (
    ArtifactRegistryRepositoryIamMember,
)
from cdktf_cdktf_provider_google.data_google_filestore_instance import DataGoogleFilestoreInstance
from cdktf_cdktf_provider_google.storage_bucket_iam_member import StorageBucketIamMember
from cdktf_cdktf_provider_google.storage_bucket_object import StorageBucketObject
from cdktf_cdktf_provider_kubernetes.service_account_v1 import ServiceAccountV1

from stacks.cluster import steps
from stacks.cluster.chart_values import chart_values
from stacks.cluster.identity import trainer_principal
from stacks.cluster.kubernetes import KubernetesStack
from stacks.cluster.stack import Dependencies, count_if_deployed, literal, looked_up
from stacks.config.run import Run
from stacks.workloads import planner
from stacks.workloads.nfs import SERVER, nfs_manifests
from stacks.workloads.serving.engines import needs_token
from stacks.workloads.serving.server import Server
from stacks.workloads.volumes import Upload, buckets
from stacks.workloads.workload import Manifest, kubernetes_object

SECRETS_STORE = "secrets-store.csi.x-k8s.io/v1"


class GkeRunSupport:
    """What runs need on GKE: a namespace, an identity, their files, the secrets and the NFS share."""

    def __init__(self, stack: KubernetesStack, runs: Sequence[Run], servers: Sequence[Server]) -> None:
        self.stack, self.target = stack, stack.target
        self._attempts = {run.id: run.experiment.compute.attempt for run in runs}
        target, environment = self.target, self.target.environment
        namespace = stack.namespace("runs", target.namespace, security="restricted")
        steps.before_destroying(stack, namespace, "before_removing_namespace", namespace=target.namespace)
        accounts = [self._account("trainer", target.service_account, namespace)]
        if environment.serve:
            accounts.append(self._account("server", target.server_account, namespace))
        self.first: Dependencies = [*accounts, *self._read_grants(runs), *self._pull_grants(runs)]
        """The resources that must exist before any release."""
        secrets = {target.secrets: environment.secrets, target.server_secret_provider: target.server_secrets}
        self.manifests = [self._secret_provider(name, each) for name, each in secrets.items() if each]
        """The objects to add to the release that the runs share."""
        self.values: list[str] = []
        """The values to add to each run's release."""
        # A pod would find out that a secret has no value only once it holds GPUs.
        if (runs and environment.secrets) or any(map(needs_token, servers)):
            steps.look_up(stack, "secrets_found", "find_secrets", count_if_deployed("base"))
        if environment.nfs or environment.github:  # The review of a change that adds `nfs` must read it.
            setup = stack.namespace("setup", target.setup_namespace, security="baseline")
            self.first.append(self._nfs([namespace, setup]) if environment.nfs else setup)
            self.manifests += [
                *planner.within(target, target.namespace),
                *planner.within(target, target.setup_namespace),
            ]

    def upload(self, file: Upload) -> ITerraformDependable:
        return StorageBucketObject(
            self.stack,
            f"input_{file.id}",
            bucket=self.target.bucket,
            name=literal(file.object_name),
            source=literal(file.source),
            lifecycle={"ignore_changes": "all"},  # The name says the content, wherever the workspace is.
        )

    def ended(self, run: Run) -> str:
        """Returns a Terraform expression: whether the run is finished, or this attempt has ended."""
        return f'lookup({self._over}, "{run.id}", "") == "true"'

    @cached_property
    def _over(self) -> str:
        """A step reads the runs' endings, since a data source would copy their errors into the state."""
        count = count_if_deployed("cluster")
        return steps.look_up(self.stack, "over", "find_runs_over", count, attempts=self._attempts)

    def _account(self, id: str, name: str | None, namespace: ITerraformDependable) -> ITerraformDependable:
        return ServiceAccountV1(
            self.stack,
            id,
            metadata={"name": name, "namespace": self.target.namespace, "labels": self.stack.labels},
            automount_service_account_token=False,
            depends_on=[namespace],
        )

    def _read_grants(self, runs: Sequence[Run]) -> Dependencies:
        readable = {self.target.bucket, *self.target.environment.readable_buckets}
        others = sorted({bucket for run in runs for bucket in buckets(run)} - readable)
        if not others:
            return []
        member = trainer_principal(self.stack, self.target)
        return [
            StorageBucketIamMember(
                self.stack,
                f"read_{bucket.replace('.', '-DOT-')}",
                bucket=bucket,
                role="roles/storage.objectViewer",
                member=member,
            )
            for bucket in others
        ]

    def _pull_grants(self, runs: Sequence[Run]) -> Dependencies:
        """Lets the nodes pull the runs' own images, since a node is billed while it fails to."""
        target = self.target
        return [
            ArtifactRegistryRepositoryIamMember(
                self.stack,
                f"pull_{location}_{repository}",
                repository=repository,
                location=location,
                role="roles/artifactregistry.reader",
                member=f"serviceAccount:{target.account_email('nodes')}",
            )
            for location, repository in target.other_repositories(run.experiment.image for run in runs)
        ]

    def _secret_provider(self, provider: str, secrets: Sequence[str]) -> Manifest:
        target = self.target
        files = [
            {
                "resourceName": f"projects/{target.project}/secrets/{target.secret_id(name)}/versions/latest",
                "path": name,
            }
            for name in secrets
        ]
        spec = {"provider": "gke", "parameters": {"secrets": json.dumps(files)}}
        return kubernetes_object(SECRETS_STORE, "SecretProviderClass", provider, spec=spec)

    def _nfs(self, namespaces: Dependencies) -> ITerraformDependable:
        target, name = self.target, self.target.setup_namespace
        values = chart_values(nfs_manifests(target))
        if self.stack.purpose == "deploy":
            filestore = DataGoogleFilestoreInstance(
                self.stack,
                "nfs_share",
                name=target.prefix,
                location=target.zone,
                count=count_if_deployed("base"),
            )
            values = values.replace(SERVER, looked_up(filestore, "networks[0].ip_addresses[0]", SERVER))
        return self.stack.release(
            "nfs",
            name="nfs",
            namespace=name,
            values=[values],
            wait_for_jobs=True,
            depends_on=namespaces,
            # Volumes and Jobs are immutable, and the address is for life.
            lifecycle={"ignore_changes": "all"},
        )
