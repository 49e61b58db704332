"""Records which runs have ended where the next deploy looks, before a teardown removes their workloads.

The launcher's own files aren't enough: it may have been killed, and Terraform can't read NFS.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from google.api_core.exceptions import Forbidden

from stacks.cloud import buckets
from stacks.cloud.kubernetes_api import Cluster
from stacks.lifecycle.releases import Release, releases_in
from trainer.runs.folder import (
    ENDED_JSON,
    OUTCOMES_GLOB,
    RESULT_JSON,
    RUNS,
    ended_record,
    ends_attempt,
    parse_json,
    run_path,
)
from trainer.storage.client import PATIENTLY
from trainer.supervisor.objects import REVISION, RUN_ID


@dataclass(frozen=True)
class Ending:
    """A deployed attempt that is over."""

    release: str
    run: str
    attempt: int
    state: str
    """finished, failed, or gone if its workload was deleted."""
    cause: dict[str, Any] | None
    """The content of an ended.json, if the supervisor ended it. Its records go with the environment."""


def note_ended(cluster: Cluster) -> None:
    states, usages, endings = cluster.workloads(), cluster.usages(), []
    for name, release in releases_in(cluster, cluster.target.namespace).items():
        if not (release.ours and release.deployed and (deployed := _attempt_in(release))):
            continue
        (run, attempt), state, used = deployed, states.get(name, "gone"), usages.get(name)
        supervised = used and used.reason and used.attempt == attempt
        cause = ended_record(attempt, used.reason, used.message) if used and supervised else None
        if state != "active":
            endings.append(Ending(name, run, attempt, state, cause))
    if cluster.target.on_gke:
        for ending in endings:
            _note_in_bucket(cluster.target.bucket, ending)
    elif endings:
        notes = {key: value for ending in endings for key, value in _notes(cluster, ending).items()}
        cluster.merge("config_map", cluster.target.ended_runs, {"data": notes})


def over_in_bucket(
    name: str, attempts: Mapping[str, int], patience: Mapping[str, Any] = PATIENTLY
) -> set[str]:
    """Returns those of these runs that are finished, or whose attempt has ended."""
    over = set()
    with buckets.translate_errors(name):
        listed = buckets.bucket(name).list_blobs(prefix=f"{RUNS}/", match_glob=OUTCOMES_GLOB, **patience)
        blobs = {blob.name: blob for blob in listed}
        for run, attempt in attempts.items():
            if f"{run_path(run)}/{RESULT_JSON}" in blobs:
                over.add(run)
            elif blob := blobs.get(f"{run_path(run)}/{ENDED_JSON}"):
                with suppress(Forbidden):  # to the account that reviews pull requests, which can't deploy
                    if ends_attempt(parse_json(blob.download_as_bytes(**patience)), attempt):
                        over.add(run)
    return over


def _attempt_in(release: Release) -> tuple[str, int] | None:
    """Returns the run and the attempt that a release was installed with; None if it isn't a run's."""
    manifests = release.values.get("manifests", "")
    if not (run := re.search(rf'^ *"{RUN_ID}": "(.+)"$', manifests, re.MULTILINE)):
        return None
    # The first release stated the attempt only to the launcher.
    attempt = re.search(rf'^[ -]*(?:"{REVISION}": "\w+-|"--attempt=)(\d+)"$', manifests, re.MULTILINE)
    return run[1], int(attempt[1]) if attempt else 1


def _notes(cluster: Cluster, ending: Ending) -> dict[str, str]:
    release, notes = ending.release, {ending.release: str(ending.attempt)}
    if ending.state == "finished":  # An attempt that a finished run was spared mustn't start it again.
        notes[release] = str(max(ending.attempt, cluster.deployed_attempt(release)))
    elif ending.state == "failed" or ending.cause:
        notes[f"{release}.failed"] = str(ending.attempt)  # for a child that would wait for it
    if ending.cause:
        notes[f"{release}.ended"] = json.dumps(ending.cause)
    return notes


def _note_in_bucket(name: str, ending: Ending) -> None:
    bucket = buckets.bucket(name)
    result, note = (f"{run_path(ending.run)}/{file}" for file in (RESULT_JSON, ENDED_JSON))
    with buckets.translate_errors(name):
        if bucket.get_blob(result, **PATIENTLY):
            return
        blob = bucket.get_blob(note, **PATIENTLY)
        known = parse_json(blob.download_as_bytes(**PATIENTLY)) if blob else None
    if not ends_attempt(known, ending.attempt):
        message = f"its workload was {ending.state} when the environment was taken down"
        record = ending.cause or ended_record(ending.attempt, ending.state, message)
        buckets.upload(name, note, json.dumps(record).encode())
