"""Gives a finished run's checkpoints and tokens a custom time, from which a lifecycle rule counts their days.

Nothing else is given one, so the rule can delete nothing else.
"""

import datetime
from typing import Any

from trainer.runs.folder import RESUMING


def start_clock(bucket: Any, run_folder: str, **options: Any) -> None:
    """Sets the custom time on each of their files that has none. `run_folder` is a prefix in the bucket."""
    for folder in RESUMING:
        for blob in bucket.list_blobs(prefix=f"{run_folder}/{folder}/", **options):
            if not blob.custom_time:
                blob.custom_time = datetime.datetime.now(datetime.UTC)
                blob.patch(**options)
