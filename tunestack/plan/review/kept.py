"""Describes what `down` has kept, and what that costs."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from google.api_core.exceptions import NotFound

from stacks.cloud import buckets, google_api
from stacks.config.catalog import BUCKET_USD, FILESTORE_USD, REGISTRY_USD, SECRET_USD
from stacks.config.target import Target
from trainer.storage.client import PATIENTLY


def describe(target: Target, base: Mapping[str, Mapping[str, Any]]) -> str:
    """Lists what is kept, with its monthly cost. `base` is the state of the base stack."""
    if cluster := target.environment.existing_cluster:
        return (
            f"{target.name} is down. Kept: the namespace {cluster.namespace}, with its secrets "
            f"and the results on the claim {cluster.volume_claim}. They cost what your cluster charges."
        )
    items = list(_items(target, base))
    lines = [f"  ${usd:>8.2f}  {what}" for what, usd in items]
    if bucket := target.environment.state_bucket:
        lines.append(f"  ${0:>8.2f}  Terraform's state in gs://{bucket}")
    if not lines:
        return f"{target.name} is down, and nothing is kept."
    total = sum(usd for _, usd in items)
    head = f"{target.name} is down. Kept, for about ${total:.2f} a month at us-central1's prices:"
    tail = [f"`tunestack down --env {target.name} --purge` deletes all but the state."] if items else []
    return "\n".join([head, *lines, *tail])


def _items(target: Target, base: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, float]]:
    for address, attributes in base.items():
        match address.split(".")[0]:
            case "google_storage_bucket" if attributes["name"] == target.bucket:
                gib = _bucket_bytes(target.bucket) / 2**30
                yield f"results in gs://{target.bucket} ({gib:.1f} GiB)", gib * BUCKET_USD
            case "google_filestore_instance":
                gib = attributes["file_shares"][0]["capacity_gb"]
                yield f"the Filestore share ({gib} GiB, billed full or empty)", gib * FILESTORE_USD
            case "google_artifact_registry_repository":
                registry = google_api.find("artifactregistry", attributes["id"]) or {}
                gib = int(registry.get("sizeBytes", 0)) / 2**30
                yield f"the trainer's images ({gib:.1f} GiB)", gib * REGISTRY_USD
            case "google_secret_manager_secret":
                yield f"the secret {attributes['secret_id']}", SECRET_USD
            case "google_compute_network":
                yield "the network", 0


def _bucket_bytes(bucket: str) -> int:
    with buckets.translate_errors(bucket), contextlib.suppress(NotFound):
        fields = "items(name,size),nextPageToken"
        return sum(blob.size for blob in buckets.bucket(bucket).list_blobs(fields=fields, **PATIENTLY))
    return 0
