"""Checks that the images which the workspace names exist."""

import re
from collections.abc import Iterator
from urllib.parse import quote
from urllib.request import parse_http_list, parse_keqv_list

import requests

from stacks.cloud import google_api
from stacks.cloud.errors import CloudError
from stacks.workloads.workload import Workload
from tunestack.plan.doctor.deploy import Deploy
from tunestack.plan.doctor.findings import Finding, failed_if

SECONDS = 5
MANIFESTS = ", ".join(
    f"application/vnd.{kind}+json"
    for kind in (
        "oci.image.index.v1",
        "oci.image.manifest.v1",
        "docker.distribution.manifest.list.v2",
        "docker.distribution.manifest.v2",
    )
)


def image_of(workload: Workload) -> str | None:
    """Returns the run's image, or None if it is the one that `up` builds."""
    return workload.run.experiment.image or workload.target.environment.image


def image(deploy: Deploy, name: str) -> Iterator[Finding]:
    check, (host, repository, version) = f"image {name}", parts(name)
    if host.endswith("-docker.pkg.dev") and deploy.target.on_gke and repository.count("/") >= 2:
        exists = _in_artifact_registry(host, repository, version)
    else:
        exists = _in_registry(host, repository, version)
    if exists:
        yield Finding(check, "passed", "it exists")
        return
    # The nodes of an existing cluster may hold it already, or have a mirror.
    of_servers = (
        image for each in deploy.servers for image in (each.settings.image, deploy.environment.image)
    )
    stops = deploy.target.on_gke and name in [*map(image_of, deploy.pending()), *of_servers]
    yield Finding(check, failed_if(stops), f"{host} doesn't have it", "push it, or correct its name")


def parts(name: str) -> tuple[str, str, str]:
    """Splits an image's name into registry, repository, and tag or digest, by Docker's rules."""
    name, _, digest = name.partition("@")
    host, _, rest = name.partition("/")
    if not (rest and re.search(r"[.:]|^localhost$", host)):
        host, rest = "docker.io", name
    repository, _, tag = rest.partition(":")
    if host == "docker.io":
        host = "registry-1.docker.io"
        repository = repository if "/" in repository else f"library/{repository}"
    return host, repository, digest or tag or "latest"


def _in_artifact_registry(host: str, repository: str, version: str) -> bool:
    project, registry, package = repository.split("/", 2)
    path = f"projects/{project}/locations/{host.removesuffix('-docker.pkg.dev')}/repositories/{registry}"
    kind = "versions" if ":" in version else "tags"
    image_path = f"{path}/packages/{quote(package, safe='')}/{kind}/{version}"
    if google_api.find("artifactregistry", image_path) is not None:
        return True
    mode = (google_api.find("artifactregistry", path) or {}).get("mode")
    if mode in ("REMOTE_REPOSITORY", "VIRTUAL_REPOSITORY"):
        raise CloudError(f"{registry} fetches images from elsewhere, and lists only those that were pulled")
    return False


def _in_registry(host: str, repository: str, version: str) -> bool:
    """Asks a registry for the image without credentials. A public one gives anyone a token."""
    url, headers = f"https://{host}/v2/{repository}/manifests/{version}", {"Accept": MANIFESTS}
    try:
        answer = requests.head(url, headers=headers, timeout=SECONDS, allow_redirects=True)
        scheme, _, challenge = answer.headers.get("WWW-Authenticate", "").partition(" ")
        if answer.status_code == 401 and scheme == "Bearer":
            asked = parse_keqv_list(parse_http_list(challenge))
            granted = requests.get(asked.pop("realm"), params=asked, timeout=SECONDS)
            if granted.ok:
                headers["Authorization"] = f"Bearer {granted.json().get('token')}"
                answer = requests.head(url, headers=headers, timeout=SECONDS, allow_redirects=True)
    except requests.RequestException:
        raise CloudError(f"can't reach {host} from here") from None
    if answer.status_code in (401, 403):
        raise CloudError(f"{host} wants credentials, so it is private or doesn't exist")
    if answer.status_code not in (200, 404):
        raise CloudError(f"{host} answered {answer.status_code}")
    return answer.ok
