"""Builds one of the trainer's images with Cloud Build. The base stack runs this, as a provisioner."""

import io
import sys
import tarfile
import time
from typing import Any

from stacks.cloud import buckets, google_api
from stacks.cloud.errors import CloudError
from stacks.config.image import image_files
from trainer.errors import BadInput

POLL_SECONDS = 10
GRANT_WAITS = 30  # polls; a new account's grants take minutes to hold everywhere
SILENT_POLLS = 60  # in a row, after which the wait for a build is given up


def build(project: str, account: str, bucket: str, device: str, image: str) -> None:
    host, _, repository, name = image.split("/")
    package, tag = name.split(":")
    region = host.removesuffix("-docker.pkg.dev")
    registry = f"projects/{project}/locations/{region}/repositories/{repository}"
    if google_api.find("artifactregistry", f"{registry}/packages/{package}/tags/{tag}") is not None:
        print(f"{image} is built already")
        return
    source = f"{package}-{tag}.tar.gz"
    buckets.upload(bucket, source, archive())
    arguments = ["build", "--build-arg", f"DEVICE={device}", "--tag", image, "."]
    request = {
        "source": {"storageSource": {"bucket": bucket, "object": source}},
        "steps": [{"name": "gcr.io/cloud-builders/docker", "args": arguments}],
        "images": [image],
        "serviceAccount": f"projects/{project}/serviceAccounts/{account}",
        "options": {"logging": "CLOUD_LOGGING_ONLY"},  # A build with its own account must choose.
        "timeout": "3600s",
    }
    started = _start(project, request)
    print(f"Building {image}; its log: {started['logUrl']}", flush=True)
    state = started
    while state["status"] in ("PENDING", "QUEUED", "WORKING"):
        time.sleep(POLL_SECONDS)
        state = _poll(project, started)
    if state["status"] != "SUCCESS":
        raise CloudError(f"the build of {image} ended as {state['status']}; see {started['logUrl']}")


def archive() -> bytes:
    """Packs the build context. Its files are readable by the image's user, whatever their modes here."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, path in image_files().items():
            content, entry = path.read_bytes(), tarfile.TarInfo(name)
            entry.size, entry.mtime = len(content), int(path.stat().st_mtime)
            tar.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def _start(project: str, request: dict[str, Any], waits: int = GRANT_WAITS) -> Any:
    try:
        operation = google_api.call("POST", "cloudbuild", f"projects/{project}/builds", json=request)
        return operation["metadata"]["build"]
    except CloudError as error:
        if error.status not in (400, 403) or not waits:
            raise
        print(f"Waiting for permissions to take effect: {error}", flush=True)
    time.sleep(POLL_SECONDS)
    return _start(project, request, waits - 1)


def _poll(project: str, started: dict[str, Any], polls: int = SILENT_POLLS) -> dict[str, Any]:
    """Returns the build's state, and outlasts a lost connection, as the build itself does."""
    try:
        return google_api.call("GET", "cloudbuild", f"projects/{project}/builds/{started['id']}")
    except CloudError as error:
        passing = error.status is None or error.status in (408, 429) or error.status >= 500
        if not (passing and polls):
            raise CloudError(f"{error}; the build may still finish, see {started['logUrl']}") from error
    time.sleep(POLL_SECONDS)
    return _poll(project, started, polls - 1)


if __name__ == "__main__":
    try:
        build(*sys.argv[1:])
    except (BadInput, CloudError) as error:
        sys.exit(str(error))
