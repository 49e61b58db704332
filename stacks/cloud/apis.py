"""Lists the Google APIs that a deploy turns on."""

from stacks.config.environment import Environment

APIS = (
    "artifactregistry",
    "cloudbilling",  # for `doctor`, as is the next
    "cloudquotas",
    "cloudbuild",
    "cloudresourcemanager",
    "compute",
    "container",
    "containerfilesystem",
    "file",
    "iam",
    "logging",
    "monitoring",
    "secretmanager",
    "storage",
)


def apis(environment: Environment) -> tuple[str, ...]:
    shared = environment.network and environment.network.is_shared(environment.project)
    return (*APIS, "servicenetworking") if shared and environment.nfs else APIS
