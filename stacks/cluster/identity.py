"""Creates the Google identities of the nodes and the pods, with the least roles and no keys."""

from cdktf import ITerraformDependable
from cdktf_cdktf_provider_google.artifact_registry_repository_iam_member import (
    ArtifactRegistryRepositoryIamMember,
)
from cdktf_cdktf_provider_google.data_google_project import DataGoogleProject
from cdktf_cdktf_provider_google.project_iam_member import ProjectIamMember
from cdktf_cdktf_provider_google.secret_manager_secret_iam_member import SecretManagerSecretIamMember
from cdktf_cdktf_provider_google.service_account import ServiceAccount
from cdktf_cdktf_provider_google.storage_bucket_iam_member import StorageBucketIamMember
from constructs import Construct

from stacks.cluster.stack import Dependencies, Stack, count_if_deployed, looked_up
from stacks.config.target import Target

NODE_ROLES = {
    "node": "roles/container.defaultNodeServiceAccount",
    "streaming": "roles/serviceusage.serviceUsageConsumer",
}


class NodeAccount(Construct):
    """The Google service account of the cluster's nodes, with its roles."""

    def __init__(self, stack: Stack) -> None:
        super().__init__(stack, "nodes")
        target = stack.target
        account = ServiceAccount(
            self, "account", account_id=target.account_id("nodes"), display_name=f"Nodes of {target.prefix}"
        )
        self.email = account.email
        self.grants: Dependencies = [
            ProjectIamMember(self, name, project=target.project, role=role, member=account.member)
            for name, role in NODE_ROLES.items()
        ]
        if not target.environment.image:
            ArtifactRegistryRepositoryIamMember(
                self,
                "pull",
                repository=target.prefix,
                location=target.region,
                role="roles/artifactregistry.reader",
                member=account.member,
            )


class TrainerIdentity(Construct):
    """The grants by which the runs' pods use the bucket and the secrets, and the supervisor the webhook's."""

    def __init__(self, stack: Stack, cluster: ITerraformDependable) -> None:
        super().__init__(stack, "trainer")
        target = stack.target
        accounts = _accounts(self, target)
        member = f"{accounts}/{target.service_account}"
        after = [cluster]  # A project has no Workload Identity pool until its first cluster exists.
        StorageBucketIamMember(
            self,
            "bucket",
            bucket=target.bucket,
            role="roles/storage.objectUser",
            member=member,
            depends_on=after,
        )
        for name in target.environment.secrets:
            SecretManagerSecretIamMember(
                self,
                f"secret_{name}",
                secret_id=target.secret_id(name),
                role="roles/secretmanager.secretAccessor",
                member=member,
                depends_on=after,
            )
        if target.environment.notify and target.environment.supervisor.enabled:
            SecretManagerSecretIamMember(
                self,
                "supervisor_notify",
                secret_id=target.secret_id(target.environment.notify),
                role="roles/secretmanager.secretAccessor",
                member=f"{accounts}/{target.supervisor}",
                depends_on=after,
            )


def trainer_principal(scope: Construct, target: Target) -> str:
    """Returns IAM's name for the pods' Kubernetes service account."""
    return f"{_accounts(scope, target)}/{target.service_account}"


def _accounts(scope: Construct, target: Target) -> str:
    """Returns how IAM's names for the namespace's service accounts begin. A scope may ask only once."""
    project = DataGoogleProject(scope, "project", count=count_if_deployed("cluster"))
    number = looked_up(project, "number", "0")
    pool = f"projects/{number}/locations/global/workloadIdentityPools/{target.project}.svc.id.goog"
    return f"principal://iam.googleapis.com/{pool}/subject/ns/{target.namespace}/sa"
