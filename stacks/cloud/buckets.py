"""Reaches Cloud Storage with Terraform's credentials and endpoint, and explains its errors."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import requests
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud.storage.exceptions import DataCorruption

from stacks.cloud import google_api
from stacks.cloud.errors import CloudError
from trainer.storage.client import PATIENTLY, open_bucket


def bucket(name: str) -> Any:
    """Returns a handle on a bucket. Nothing is asked yet, so it need not exist."""
    endpoint = os.environ.get("GOOGLE_STORAGE_CUSTOM_ENDPOINT", "").removesuffix("/storage/v1/")
    return open_bucket(name, google_api.credentials(), endpoint)


def upload(bucket_name: str, name: str, content: bytes) -> None:
    with translate_errors(bucket_name):
        bucket(bucket_name).blob(name).upload_from_string(content, **PATIENTLY)


@contextlib.contextmanager
def translate_errors(name: str, role: str = "roles/storage.objectUser") -> Iterator[None]:
    """Turns a failed request about that bucket into one line. `role` would allow the request."""
    url = f"gs://{name}"
    try:
        yield
    except (exceptions.RetryError, requests.RequestException, TransportError) as error:
        if isinstance(cause := getattr(error, "cause", None), exceptions.GoogleAPICallError):
            raise CloudError(f"{url} keeps answering {cause.code}; try again", cause.code) from None
        raise CloudError(f"can't reach {url}; check the network") from None
    except (exceptions.Unauthorized, GoogleAuthError):
        fix = "run `gcloud auth application-default login`, or renew GOOGLE_OAUTH_ACCESS_TOKEN"
        raise CloudError(f"{url} refuses your credentials; {fix}", 401) from None
    except exceptions.Forbidden as error:
        raise CloudError(f"{url} is closed to your account; ask for {role} ({_why(error)})", 403) from None
    except exceptions.GoogleAPICallError as error:
        raise CloudError(f"{url} answered {error.code}: {_why(error)}", error.code) from None
    except DataCorruption:
        raise CloudError(f"a file from {url} arrived damaged; try again") from None


def _why(error: Exception) -> str:
    """Returns Google's own words, without the request that the client puts before them."""
    return str(getattr(error, "message", error)).partition(": ")[2].partition("\n")[0]
