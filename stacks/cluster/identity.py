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
from trainer.runs.replicas import SERVERS
from trainer.spec.promoted import PROMOTED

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
        # A project has no Workload Identity pool until its first cluster exists.
        after: Dependencies = [cluster]
        StorageBucketIamMember(
            self,
            "bucket",
            bucket=target.bucket,
            role="roles/storage.objectUser",
            member=member,
            depends_on=after,
        )
        for name in target.environment.secrets:
            _grant_secret(self, f"secret_{name}", target.secret_id(name), member, after)
        if target.environment.notify and target.environment.supervisor.enabled:
            webhook = target.secret_id(target.environment.notify)
            _grant_secret(self, "supervisor_notify", webhook, f"{accounts}/{target.supervisor}", after)


class ServerIdentity(Construct):
    """The replicas' grants. An engine answers without a key, so it can't read a run or change a model."""

    def __init__(self, stack: Stack, cluster: ITerraformDependable) -> None:
        super().__init__(stack, "server")
        target = stack.target
        member = f"{_accounts(self, target)}/{target.server_account}"
        objects = f"projects/_/buckets/{target.bucket}/objects"
        conditions = {
            "legacyBucketReader": None,  # A mount must be able to list the whole bucket's names.
            "objectViewer": f'resource.name.startsWith("{objects}/{PROMOTED}/")',
            # FUSE asks for a file of a folder's name before it enters the folder.
            "objectUser": f'resource.name == "{objects}/{SERVERS}" || '
            f'resource.name.startsWith("{objects}/{SERVERS}/")',
            # For the records' folders, which a hierarchical namespace doesn't keep as objects.
            "objectCreator": 'resource.type != "storage.googleapis.com/Object"',
        }
        for role, expression in conditions.items():
            StorageBucketIamMember(
                self,
                role,
                bucket=target.bucket,
                role=f"roles/storage.{role}",
                member=member,
                condition={"title": f"{target.prefix}-server", "expression": expression}
                if expression
                else None,
                depends_on=[cluster],
            )
        for name in target.server_secrets:
            _grant_secret(self, f"secret_{name}", target.secret_id(name), member, [cluster])


def _grant_secret(scope: Construct, id: str, secret: str, member: str, after: Dependencies) -> None:
    role = "roles/secretmanager.secretAccessor"
    SecretManagerSecretIamMember(scope, id, secret_id=secret, role=role, member=member, depends_on=after)


def trainer_principal(scope: Construct, target: Target) -> str:
    """Returns IAM's name for the runs' Kubernetes service account."""
    return f"{_accounts(scope, target)}/{target.service_account}"


def _accounts(scope: Construct, target: Target) -> str:
    """Returns how IAM's names for the namespace's service accounts begin. A scope may ask only once."""
    project = DataGoogleProject(scope, "project", count=count_if_deployed("cluster"))
    number = looked_up(project, "number", "0")
    pool = f"projects/{number}/locations/global/workloadIdentityPools/{target.project}.svc.id.goog"
    return f"principal://iam.googleapis.com/{pool}/subject/ns/{target.namespace}/sa"
