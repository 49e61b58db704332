"""Grants the account that reviews pull requests what a plan needs to read, and nothing that holds rows."""

from collections.abc import Mapping

from cdktf_cdktf_provider_google.project_iam_custom_role import ProjectIamCustomRole
from cdktf_cdktf_provider_google.project_iam_member import ProjectIamMember
from cdktf_cdktf_provider_google.storage_bucket_iam_member import StorageBucketIamMember
from constructs import Construct

from stacks.cluster.stack import Dependencies
from stacks.config.target import Target
from trainer.runs.folder import METRICS_JSONL, MODEL, RUN_JSON, RUNS

# Google's viewer roles reach too far: to logs, serial consoles, backups, images, and every cluster's objects.
PERMISSIONS = {
    "artifactregistry": "repositories.get repositories.getIamPolicy tags.get versions.get",
    "compute": "acceleratorTypes.get firewalls.get instanceGroupManagers.get instanceGroupManagers.list "
    "machineTypes.get networks.get projects.get regions.get reservations.get routers.get routers.list "
    "subnetworks.get",
    "container": "clusters.connect clusters.get",
    "file": "instances.get",
    "iam": "roles.get serviceAccounts.get serviceAccounts.getIamPolicy",
    "resourcemanager": "projects.get projects.getIamPolicy",
    "secretmanager": "secrets.get secrets.getIamPolicy versions.get",
    "serviceusage": "services.get services.list",
}
# For the forecast. A run's result.json, its logs and its predictions quote rows, and inputs/ holds them.
READABLE = (
    RUN_JSON,
    METRICS_JSONL,
    *(f"{MODEL}/{name}.json" for name in ("config", "adapter_config", "tokenizer")),
)


def grant_planning(
    scope: Construct, target: Target, member: str, buckets: Mapping[str, str], after: Dependencies
) -> None:
    """`buckets` has the names of `state`, `results` and any other of ours."""
    role = ProjectIamCustomRole(
        scope,
        "plan_role",
        role_id=f"{target.prefix}-plan".replace("-", "_"),
        title=f"Plans {target.prefix}",
        permissions=[f"{service}.{name}" for service, names in PERMISSIONS.items() for name in names.split()],
        depends_on=after,
    )
    ProjectIamMember(scope, "plan_reads", project=target.project, role=role.name, member=member)
    for name, bucket in buckets.items():
        # On a bucket, these show its settings, its policy and its objects' names.
        for each in ("storage.legacyBucketReader", "iam.securityReviewer"):
            id = f"plan_{name}_{each.partition('.')[2]}"
            StorageBucketIamMember(scope, id, bucket=bucket, role=f"roles/{each}", member=member)
    for name, expression in {"state": _own_state(target), "results": _no_rows(target)}.items():
        StorageBucketIamMember(
            scope,
            f"plan_{name}_objectViewer",
            bucket=buckets[name],
            role="roles/storage.objectViewer",
            member=member,
            condition={"title": f"{target.prefix}-plan", "expression": expression},
        )


def _own_state(target: Target) -> str:
    top = f"projects/_/buckets/{target.environment.state_bucket}/objects"
    return " || ".join(
        f'resource.name.startsWith("{top}/{target.state_prefix(part)}/")' for part in target.stacks
    )


def _no_rows(target: Target) -> str:
    names = " || ".join(f'resource.name.endsWith("/{name}")' for name in READABLE)
    return f'resource.name.startsWith("projects/_/buckets/{target.bucket}/objects/{RUNS}/") && ({names})'
