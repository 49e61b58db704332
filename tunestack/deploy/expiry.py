"""Starts the expiry of checkpoints for finished runs that didn't do so themselves, such as scripts."""

from stacks.cloud import buckets
from stacks.config.target import Target
from trainer.runs.folder import ANY_RUN, CHECKPOINTS, RESULT_JSON, RUNS, run_of, run_path
from trainer.storage.client import PATIENTLY
from trainer.storage.expiry import start_clock


def expire_checkpoints(target: Target) -> None:
    if not target.environment.keep_checkpoints_days:
        return
    bucket = buckets.bucket(target.bucket)

    def runs_with(glob: str, *, timed: bool = True) -> set[str]:
        blobs = bucket.list_blobs(prefix=f"{RUNS}/", match_glob=f"{ANY_RUN}/{glob}", **PATIENTLY)
        return {run_of(blob.name) for blob in blobs if timed or not blob.custom_time}

    with buckets.translate_errors(target.bucket):
        for run in runs_with(RESULT_JSON) & runs_with(f"{CHECKPOINTS}/**", timed=False):
            start_clock(bucket, run_path(run), **PATIENTLY)
