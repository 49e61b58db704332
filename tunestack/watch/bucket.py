"""The run folders in an environment's bucket."""

from __future__ import annotations

import base64
import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import google_crc32c
import requests
from google.api_core import exceptions
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import storage
from google.cloud.storage.exceptions import DataCorruption
from google.cloud.storage.retry import DEFAULT_RETRY

from stacks import google_api
from stacks.errors import CloudError
from stacks.workloads.target import Target

# Left alone, the client would try for two minutes before it said that the network is down.
PROMPTLY = {"timeout": (5, 30), "retry": DEFAULT_RETRY.with_delay(0.3).with_timeout(3)}


class Bucket:
    def __init__(self, target: Target) -> None:
        self.target = target
        endpoint = os.environ.get("GOOGLE_STORAGE_CUSTOM_ENDPOINT", "").removesuffix("/storage/v1/")
        options = {"api_endpoint": endpoint} if endpoint else None
        client = storage.Client(target.project, google_api.credentials(), client_options=options)
        self.objects = client.bucket(target.bucket)

    def runs(self) -> set[str]:
        """Their ids. If there is no bucket, the environment has never been up."""
        with self.asking(), contextlib.suppress(exceptions.NotFound):
            glob = "runs/*/*/{run.json,ended.json,logs/start-00001.json}"
            found = self.objects.list_blobs(prefix="runs/", match_glob=glob, **PROMPTLY)
            return {"/".join(blob.name.split("/")[1:3]) for blob in found}
        return set()

    def folder(self, run: str) -> BucketFiles:
        return BucketFiles(self, f"runs/{run}/")

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Turns a failed request into one line."""
        name = f"gs://{self.target.bucket}"
        try:
            yield
        except (exceptions.RetryError, requests.RequestException, TransportError):
            raise CloudError(f"can't reach {name}; check the network") from None
        except (exceptions.Unauthorized, GoogleAuthError):
            fix = "run `gcloud auth application-default login`, or renew GOOGLE_OAUTH_ACCESS_TOKEN"
            raise CloudError(f"{name} refuses your credentials; {fix}") from None
        except exceptions.Forbidden:
            raise CloudError(f"{name} is closed to your account; ask for roles/storage.objectUser") from None
        except exceptions.GoogleAPICallError as error:
            raise CloudError(f"{name} answered {error.code}; try again") from None
        except DataCorruption:
            raise CloudError(f"a file from {name} arrived damaged; try again") from None


@dataclass(frozen=True)
class BucketFiles:
    bucket: Bucket
    prefix: str

    def __str__(self) -> str:
        return f"gs://{self.bucket.target.bucket}/{self.prefix}"

    def sizes(self, folder: str = "") -> dict[str, int]:
        return {name: blob.size for name, blob in self._listed(folder).items()}

    def checksums(self) -> dict[str, bytes]:
        return {name: base64.b64decode(blob.crc32c) for name, blob in self._listed("").items()}

    def read(self, name: str, last: int | None = None) -> bytes:
        empty = exceptions.NotFound, exceptions.RequestRangeNotSatisfiable
        with self.bucket.asking(), contextlib.suppress(*empty):
            return bytes(self._blob(name).download_as_bytes(start=-last if last else None, **PROMPTLY))
        return b""

    def write(self, name: str, content: bytes) -> None:
        with self.bucket.asking():
            self._blob(name).upload_from_string(content, **PROMPTLY)

    def download(self, name: str, target: Path) -> bool:
        """False if the file has gone since it was listed, as an old checkpoint does."""
        with self.bucket.asking(), contextlib.suppress(exceptions.NotFound):
            self._blob(name).download_to_filename(str(target))
            return True
        return False

    def _blob(self, name: str) -> Any:
        """Not one from a listing: that is tied to its generation, and a live run rewrites its files."""
        return self.bucket.objects.blob(self.prefix + name)

    def _listed(self, folder: str) -> dict[str, Any]:
        with self.bucket.asking(), contextlib.suppress(exceptions.NotFound):
            blobs = self.bucket.objects.list_blobs(prefix=self.prefix + folder, **PROMPTLY)
            # The mount makes an empty object for each folder.
            return {b.name.removeprefix(self.prefix): b for b in blobs if not b.name.endswith("/")}
        return {}


def checksum(path: Path) -> bytes:
    """Of a local file, as the bucket would give it."""
    crc: Any = google_crc32c.Checksum()  # type: ignore[no-untyped-call]
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            crc.update(chunk)
    return bytes(crc.digest())
