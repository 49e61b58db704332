"""Checks the credentials and the project: its billing, its APIs, and the caller's permissions."""

from collections.abc import Iterator
from contextlib import suppress

from google.api_core.exceptions import NotFound

from stacks.cloud import buckets, google_api
from stacks.cloud.apis import apis
from stacks.cloud.errors import DISABLED, CloudError
from trainer.errors import BadInput
from trainer.storage.client import PROMPTLY
from tunestack.plan.doctor.deploy import Deploy
from tunestack.plan.doctor.findings import Finding

SIGN_IN = "run `gcloud auth application-default login`, or renew GOOGLE_OAUTH_ACCESS_TOKEN"
# Terraform can't turn these on, because it needs them to turn on any.
FIRST_APIS = "cloudresourcemanager.googleapis.com serviceusage.googleapis.com"
# What a first deploy uses: the stack, what makes it necessary, a role that grants it, the permissions.
# None is inside a bucket: an owner has those on each bucket, and not on the project, where they are tested.
NEEDS = (
    ("base", "", "serviceusage.serviceUsageAdmin", "serviceusage.services.enable serviceusage.services.list"),
    ("base", "", "storage.admin", "storage.buckets.create"),
    ("base", "own network", "compute.networkAdmin", "compute.networks.create compute.subnetworks.create"),
    ("base", "own image", "artifactregistry.admin", "artifactregistry.repositories.create"),
    ("base", "own image", "cloudbuild.builds.editor", "cloudbuild.builds.create cloudbuild.builds.get"),
    ("base", "own image", "logging.viewer", "logging.logEntries.list"),
    ("base", "github", "iam.roleAdmin", "iam.roles.create"),
    ("base", "secrets", "secretmanager.admin", "secretmanager.secrets.create secretmanager.versions.add"),
    ("base", "nfs", "file.editor", "file.instances.create"),
    ("cluster", "", "iam.serviceAccountAdmin", "iam.serviceAccounts.create"),
    ("cluster", "", "iam.serviceAccountUser", "iam.serviceAccounts.actAs"),
    ("cluster", "", "resourcemanager.projectIamAdmin", "resourcemanager.projects.setIamPolicy"),
    ("cluster", "", "compute.viewer", "compute.instanceGroupManagers.list"),
    ("cluster", "own network", "compute.networkAdmin", "compute.routers.create compute.routers.update"),
    ("cluster", "own network", "compute.securityAdmin", "compute.firewalls.create"),
    ("cluster", "", "container.admin", "container.clusters.create container.clusterRoleBindings.create"),
)


def access(deploy: Deploy) -> Iterator[Finding]:
    """Checks the credentials and the project. If this fails, nothing else is asked."""
    project = deploy.target.project
    try:
        found = deploy.get("cloudresourcemanager", f"projects/{project}")
    except BadInput:
        yield Finding("credentials", "failed", "there are no valid ones", SIGN_IN)
        return
    except CloudError as error:
        if error.status == 401:
            yield Finding("credentials", "failed", "Google refuses them", SIGN_IN)
        elif error.reason == DISABLED:
            yield Finding("APIs", "failed", str(error), f"run `gcloud services enable {FIRST_APIS}` there")
        elif error.status in (403, 404):
            fix = "correct `project`, or ask for a role in it"
            yield Finding("project", "failed", f"{project} doesn't exist, or is closed to you ({error})", fix)
        else:
            raise
        return
    yield Finding("credentials", "passed", "Google accepts them")
    if found.get("lifecycleState") != "ACTIVE":
        fix = f"run `gcloud projects undelete {project}`"
        yield Finding("project", "failed", f"{project} is being deleted", fix)


def billing(deploy: Deploy) -> Iterator[Finding]:
    project = deploy.target.project
    if deploy.get("cloudbilling", f"projects/{project}/billingInfo").get("billingEnabled"):
        yield Finding("billing", "passed", f"{project} has an open billing account")
    else:
        fix = f"run `gcloud billing projects link {project} --billing-account ACCOUNT`"
        yield Finding("billing", "failed", f"{project} has no open billing account", fix)


def services(deploy: Deploy) -> Iterator[Finding]:
    path = f"projects/{deploy.target.project}/services"
    listed = google_api.listed("serviceusage", path, "services", filter="state:ENABLED", pageSize=200)
    try:
        on = {service["name"].rpartition("/")[2] for service in listed}
    except CloudError as error:
        if error.reason != DISABLED:
            raise
        yield Finding("APIs", "failed", str(error), f"run `gcloud services enable {FIRST_APIS}` there")
        return
    off = [api for api in apis(deploy.environment) if f"{api}.googleapis.com" not in on]
    yield Finding("APIs", "passed", f"`up` turns on {', '.join(off)}" if off else "all are on")


def state_bucket(deploy: Deploy) -> Iterator[Finding]:
    """Checks that the planner's access can be limited to this environment's state."""
    name = str(deploy.environment.state_bucket)
    with buckets.translate_errors(name, "roles/storage.legacyBucketReader"), suppress(NotFound):
        bucket = buckets.bucket(name)
        bucket.reload(**PROMPTLY)
        if not bucket.iam_configuration.uniform_bucket_level_access_enabled:
            fix = f"run `gcloud storage buckets update gs://{name} --uniform-bucket-level-access`"
            yield Finding("state bucket", "failed", "access to it can't be limited to a folder", fix)
            return
    yield Finding("state bucket", "passed", "access to it can be limited to a folder")


def permissions(deploy: Deploy) -> Iterator[Finding]:
    """Checks the caller's permissions. A missing one fails only if its stack is yet to be made."""
    environment, project = deploy.environment, deploy.target.project
    applies = {
        "": True,
        "own network": not environment.network,
        "own image": not environment.image,
        "secrets": environment.secrets,
        "nfs": environment.nfs,
        "github": environment.github,
    }
    needs = [(part, role, names.split()) for part, key, role, names in NEEDS if applies[key]]
    asked = {"permissions": [name for _, _, names in needs for name in names]}
    answer = google_api.call(
        "POST", "cloudresourcemanager", f"projects/{project}:testIamPermissions", json=asked
    )
    lacking: dict[str, list[tuple[str, str]]] = {}
    for part, role, names in needs:
        for name in names:
            if name not in answer.get("permissions", ()):
                lacking.setdefault(role, []).append((part, name))
    if not lacking:
        yield Finding("permissions", "passed", f"you have all {len(asked['permissions'])} that were tested")
    for role, missing in lacking.items():
        message = f"you lack {', '.join(name for _, name in missing)}"
        fix = f"ask for roles/{role} in {project}"
        if role == "logging.viewer":
            yield Finding(
                "permissions", "warning", f"{message}, to read why an image's build has failed", fix
            )
        elif all(deploy.stands(part) for part in {part for part, _ in missing}):
            yield Finding("permissions", "warning", f"{message}, which a change to what stands may need", fix)
        else:
            yield Finding("permissions", "failed", message, fix)
