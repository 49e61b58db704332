"""Downloads a model or data from `gs://BUCKET/PATH`, where no mount provides it."""

import hashlib
import json
from pathlib import Path

from filelock import FileLock
from google.api_core import exceptions
from google.auth.exceptions import DefaultCredentialsError

from trainer.errors import BadInput, Problem
from trainer.location import BucketPath
from trainer.sources import scratch
from trainer.storage import client
from trainer.storage.client import open_bucket


def download(location: BucketPath, key: str) -> Path:
    """Downloads the object, or the folder of them, and returns its local path."""

    def refuse(message: str) -> BadInput:
        return BadInput(Problem(message, file=location.text))

    bucket, name = location.bucket, location.name
    if not bucket:
        raise refuse("names no bucket; write gs://BUCKET/PATH")
    inside = f"{name}/" if name else ""
    try:
        listed = [b for b in open_bucket(bucket).list_blobs(prefix=name) if b.name[-1] != "/"]
        blobs = [b for b in listed if b.name == name] or [b for b in listed if b.name.startswith(inside)]
        if not blobs:
            raise refuse("there is no such object or folder")
        # Named after the objects' generations, so that an object written again is fetched again.
        versions = json.dumps([bucket, *((blob.name, blob.generation) for blob in blobs)])
        folder = scratch().resolve() / "buckets" / hashlib.sha256(versions.encode()).hexdigest()[:24]
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            for blob in blobs:
                target = (folder / blob.name).resolve()
                if not target.is_relative_to(folder):
                    raise refuse(f"the object '{blob.name}' has no safe name as a file; rename it")
                if not target.exists():
                    target.parent.mkdir(parents=True, exist_ok=True)
                    client.download(blob, folder.with_suffix(".part"), blob.size or 0)
                    folder.with_suffix(".part").rename(target)
        return folder / name
    except DefaultCredentialsError:
        raise refuse("needs credentials; run `gcloud auth application-default login`") from None
    except exceptions.NotFound:
        raise refuse("there is no such bucket or object") from None
    except (exceptions.Forbidden, exceptions.Unauthorized):
        raise refuse("this account may not read it; grant it roles/storage.objectViewer") from None
