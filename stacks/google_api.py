"""The few calls to Google Cloud that Terraform can't make for us, with the credentials that it uses."""

from __future__ import annotations

import os
from functools import cache
from typing import Any

import google.auth
import google.auth.exceptions
import requests
from google.auth.credentials import Credentials
from google.auth.transport.requests import AuthorizedSession, Request
from google.oauth2.credentials import Credentials as UserCredentials
from requests.adapters import HTTPAdapter, Retry

from stacks.errors import CloudError
from trainer.errors import BadInput

# Each service's address, and its name in the variable with which the provider, too, is pointed elsewhere.
SERVICES = {
    "artifactregistry": ("https://artifactregistry.googleapis.com/v1/", "ARTIFACT_REGISTRY"),
    "cloudbuild": ("https://cloudbuild.googleapis.com/v1/", "CLOUD_BUILD"),
    "container": ("https://container.googleapis.com/v1/", "CONTAINER"),
    "secretmanager": ("https://secretmanager.googleapis.com/v1/", "SECRET_MANAGER"),
    "storage": ("https://storage.googleapis.com/storage/v1/", "STORAGE"),
}
# For a passing fault on Google's side. A POST isn't sent again.
RETRIES = Retry(
    3, connect=0, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503), raise_on_status=False
)


@cache
def credentials() -> Credentials:
    if token := os.environ.get("GOOGLE_OAUTH_ACCESS_TOKEN"):
        return UserCredentials(token)
    try:
        found: Credentials = google.auth.default(scopes=["https://www.googleapis.com/auth/cloud-platform"])[0]
        # gcloud notes its current project in a person's credentials, and Google would then want each API
        # turned on in that project. Terraform doesn't send it.
        if isinstance(found, UserCredentials):
            found = found.with_quota_project(None)
        found.refresh(Request())
    except google.auth.exceptions.GoogleAuthError as error:
        raise BadInput("no valid Google credentials; run `gcloud auth application-default login`") from error
    return found


def access_token() -> str:
    if not credentials().valid:
        credentials().refresh(Request())
    return str(credentials().token)


def call(method: str, service: str, path: str, **options: Any) -> dict[str, Any]:
    """The answer's JSON. `options` are those of `requests`."""
    default, name = SERVICES[service]
    url = os.environ.get(f"GOOGLE_{name}_CUSTOM_ENDPOINT", default) + path
    if options.get("params", {}).get("uploadType"):
        url = url.replace("/storage/v1/", "/upload/storage/v1/")
    try:
        session = AuthorizedSession(credentials(), refresh_status_codes=())
        session.mount(url, HTTPAdapter(max_retries=RETRIES))
        response = session.request(method, url, timeout=(10, 120), **options)
    except requests.RequestException as error:
        raise CloudError(f"can't reach {service}; check the network ({type(error).__name__})") from error
    if not response.ok:
        is_json = response.headers.get("content-type", "").startswith("application/json")
        reason = response.json()["error"]["message"] if is_json else response.reason
        raise CloudError(f"{service} answered {response.status_code}: {reason}", response.status_code)
    answer: dict[str, Any] = response.json() if response.content else {}
    return answer


def find(service: str, path: str, **options: Any) -> dict[str, Any] | None:
    """A resource, or None if there is none."""
    try:
        return call("GET", service, path, **options)
    except CloudError as error:
        if error.status == 404:
            return None
        raise


def upload(bucket: str, name: str, content: bytes) -> None:
    call("POST", "storage", f"b/{bucket}/o", params={"uploadType": "media", "name": name}, data=content)
