"""Stores secrets' values straight in Secret Manager or a Secret, never through Terraform."""

import base64
import getpass
import sys

from stacks.cloud import google_api
from stacks.cloud.errors import DISABLED, CloudError
from stacks.cloud.kubernetes_api import SECRETS, connect
from stacks.config.target import Target
from trainer.errors import BadInput

MOST_BYTES = 65536  # Secret Manager's limit


def read_value(name: str) -> bytes:
    """Reads a value from the terminal without echo, or else from standard input."""
    if sys.stdin.isatty():
        value = getpass.getpass(f"Value of {name}: ").encode()
    else:
        value = sys.stdin.buffer.read(MOST_BYTES + 1)
    if len(value) > MOST_BYTES or b"\0" in value:
        raise BadInput(f"{name} becomes a variable, so it must be text of at most 64 KiB; nothing was set")
    value = value.removeprefix(b"\xef\xbb\xbf").strip()
    if not value:
        raise BadInput(f"the value of {name} is empty; type it at the prompt, or pipe it in")
    return value


def store(target: Target, name: str, value: bytes) -> None:
    encoded = base64.b64encode(value).decode()
    if not target.on_gke:
        cluster = connect(target)
        assert cluster
        cluster.merge(SECRETS, target.secrets, {name: encoded})
        return
    try:
        google_api.call(
            "POST", "secretmanager", f"{_path(target, name)}:addVersion", json={"payload": {"data": encoded}}
        )
    except CloudError as error:
        if error.status == 404 or error.reason == DISABLED:
            raise BadInput(
                f"{name} doesn't exist yet; `tunestack up --env {target.name}` creates it"
            ) from None
        raise


def missing(target: Target) -> list[str]:
    """Returns the environment's secrets that have no value."""
    names = target.environment.secrets
    if target.on_gke:
        latest = {
            name: google_api.find("secretmanager", f"{_path(target, name)}/versions/latest") for name in names
        }
        return [name for name, version in latest.items() if not version or version["state"] != "ENABLED"]
    values = _cluster_secret(target)
    return [name for name in names if not values.get(name)]


def value(target: Target, name: str) -> bytes | None:
    """Reads a value back. Only `doctor` does, to show the hub or a judge the key that the runs will."""
    if target.on_gke:
        version = google_api.find("secretmanager", f"{_path(target, name)}/versions/latest:access")
        return base64.b64decode(version["payload"]["data"]) if version else None
    return base64.b64decode(_cluster_secret(target).get(name, "")) or None


def ask_for_missing(target: Target) -> None:
    names = missing(target)
    if names and not sys.stdin.isatty():
        command = f"tunestack secret set {{}} --env {target.name}"
        raise BadInput(
            *(f"{name} has no value; run `{command.format(name)}`, then `up` again" for name in names)
        )
    for name in names:
        store(target, name, read_value(name))


def _cluster_secret(target: Target) -> dict[str, str]:
    """Returns the values, in base64, of the Secret on an existing cluster."""
    if (cluster := connect(target)) and target.environment.secrets:
        return dict((cluster.get(SECRETS, target.secrets, target.namespace) or {}).get("data", {}))
    return {}


def _path(target: Target, name: str) -> str:
    return f"projects/{target.project}/secrets/{target.secret_id(name)}"
