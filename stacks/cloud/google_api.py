"""Makes the few calls to Google Cloud that Terraform can't make for us, with the credentials that it uses.

Cloud Storage goes through Google's client, in `buckets`. Those of the other services each bring gRPC
and take about a second to import, for one or two requests, so these are plain REST.
"""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

import google.auth
import google.auth.exceptions
import requests
from google.auth.credentials import Credentials
from google.auth.transport.requests import AuthorizedSession, Request
from google.oauth2.credentials import Credentials as UserCredentials
from requests.adapters import HTTPAdapter, Retry

from stacks.cloud.errors import CloudError
from trainer.errors import BadInput

# Each service's address, and its name in the variable with which the provider, too, is pointed elsewhere.
SERVICES = {
    "artifactregistry": ("https://artifactregistry.googleapis.com/v1/", "ARTIFACT_REGISTRY"),
    "cloudbilling": ("https://cloudbilling.googleapis.com/v1/", "CLOUD_BILLING"),
    "cloudbuild": ("https://cloudbuild.googleapis.com/v1/", "CLOUD_BUILD"),
    "cloudquotas": ("https://cloudquotas.googleapis.com/v1/", "CLOUD_QUOTAS"),
    "cloudresourcemanager": ("https://cloudresourcemanager.googleapis.com/v1/", "RESOURCE_MANAGER"),
    "compute": ("https://compute.googleapis.com/compute/v1/", "COMPUTE"),
    "container": ("https://container.googleapis.com/v1/", "CONTAINER"),
    "secretmanager": ("https://secretmanager.googleapis.com/v1/", "SECRET_MANAGER"),
    "serviceusage": ("https://serviceusage.googleapis.com/v1/", "SERVICE_USAGE"),
    "storage": ("https://storage.googleapis.com/storage/v1/", "STORAGE"),
}
# For a passing fault on Google's side. A POST isn't sent again, unless it only reads.
RETRIES = Retry(
    3, connect=0, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False
)
# Without the second, GKE knows a service account only by its number, and ignores roles bound to its address.
SCOPES = [f"https://www.googleapis.com/auth/{name}" for name in ("cloud-platform", "userinfo.email")]
READING_POSTS = ("testIamPermissions", "getIamPolicy")


@cache
def credentials() -> Credentials:
    if token := os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN"):
        return UserCredentials(token)
    with _signing_in():
        found: Credentials = google.auth.default(scopes=SCOPES)[0]
        # gcloud notes its current project in a person's credentials, and Google would then want each API
        # turned on in that project. Terraform doesn't send it.
        if isinstance(found, UserCredentials):
            found = found.with_quota_project(None)
        found.refresh(Request())
    return found


@contextlib.contextmanager
def _signing_in() -> Iterator[None]:
    try:
        yield
    except google.auth.exceptions.TransportError as error:
        raise CloudError("can't reach Google to sign in; check the network") from error
    except google.auth.exceptions.GoogleAuthError as error:
        raise BadInput("no valid Google credentials; run `gcloud auth application-default login`") from error


def access_token() -> str:
    if not credentials().valid:
        with _signing_in():
            credentials().refresh(Request())
    return str(credentials().token)


def call(method: str, service: str, path: str, **options: Any) -> dict[str, Any]:
    """Makes a request, and returns the answer's JSON. `options` are those of `requests`."""
    default, name = SERVICES[service]
    top = os.environ.get(f"GOOGLE_{name}_CUSTOM_ENDPOINT", default)
    retries = RETRIES.new(allowed_methods=None) if path.endswith(READING_POSTS) else RETRIES
    try:
        with _signing_in(), AuthorizedSession(credentials(), refresh_status_codes=()) as session:
            session.mount(top, HTTPAdapter(max_retries=retries))
            response = session.request(method, top + path, timeout=(10, 120), **options)
    except requests.RequestException as error:
        raise CloudError(f"can't reach {service}; check the network ({type(error).__name__})") from error
    if not response.ok:
        is_json = response.headers.get("content-type", "").startswith("application/json")
        refusal = response.json()["error"] if is_json else {"message": response.reason}
        reason = next((info["reason"] for info in refusal.get("details", ()) if "reason" in info), None)
        message = f"{service} answered {response.status_code}: {refusal['message']}"
        raise CloudError(message, response.status_code, reason)
    answer: dict[str, Any] = response.json() if response.content else {}
    return answer


def find(service: str, path: str, **options: Any) -> dict[str, Any] | None:
    """Returns a resource, or None if there is none."""
    try:
        return call("GET", service, path, **options)
    except CloudError as error:
        if error.status == 404:
            return None
        raise


def listed(service: str, path: str, key: str, **params: Any) -> Iterator[dict[str, Any]]:
    """Yields the items under `key` on every page of a list. An empty page may still have a next one."""
    while True:
        page = call("GET", service, path, params=params)
        yield from page.get(key, ())
        if not page.get("nextPageToken"):
            return
        params["pageToken"] = page["nextPageToken"]
