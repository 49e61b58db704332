"""Creates the bucket for Terraform's state, which Terraform can't, and moves local state into it."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

from stacks.cloud import buckets
from stacks.config.target import Target
from trainer.errors import BadInput
from trainer.storage.client import PATIENTLY
from tunestack.terraform import StackFolder

KEPT_VERSIONS = 50


def bucket_is_missing(target: Target) -> bool:
    if not (name := target.environment.state_bucket):
        return False
    with buckets.translate_errors(name, "roles/storage.bucketViewer"):
        return not buckets.bucket(name).exists(**PATIENTLY)


def create_bucket(target: Target) -> None:
    name = target.environment.state_bucket
    if not target.on_gke:
        raise BadInput(
            f"the state bucket {name} doesn't exist, and there is no project to make it in; create it"
        )
    print(f"Creating the state bucket {name}", file=sys.stderr)
    bucket = buckets.bucket(str(name))
    bucket.labels, bucket.versioning_enabled = {"app": "tunestack"}, True
    bucket.iam_configuration.uniform_bucket_level_access_enabled = True
    bucket.iam_configuration.public_access_prevention = "enforced"
    bucket.add_lifecycle_delete_rule(number_of_newer_versions=KEPT_VERSIONS)
    with buckets.translate_errors(bucket.name, "roles/storage.admin"):
        bucket.create(project=target.project, location=target.region, **PATIENTLY)


def stranded(root: Path, target: Target) -> dict[str, Path]:
    """Returns the local state files of stacks that were deployed before `state_bucket` was set."""
    found = {}
    for part in target.stacks if target.environment.state_bucket else ():
        file = root / target.local_state(part)
        if file.exists() and json.loads(file.read_text() or "{}").get("resources"):
            found[part] = file
    return found


def move_to_bucket(root: Path, target: Target, stacks: Mapping[str, StackFolder]) -> None:
    """Pushes local state to the bucket. Terraform refuses to overwrite another state there."""
    for part, file in stranded(root, target).items():
        print(f"Moving {file.name} into the state bucket", file=sys.stderr)
        stacks[part].run("state", "push", str(file))
        file.rename(f"{file}.moved")
