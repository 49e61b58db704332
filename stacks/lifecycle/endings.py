"""Records which runs have ended where the next deploy looks, before a teardown removes their workloads.

The launcher's own files aren't enough: it may have been killed, and Terraform can't read NFS.
"""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Literal

from google.api_core.exceptions import Forbidden

from stacks.cloud import buckets
from stacks.cloud.kubernetes_api import Cluster
from stacks.lifecycle.releases import Release, releases_in
from trainer.runs.ending import Ending, EndingNote, of_attempt
from trainer.runs.folder import ENDED_JSON, OUTCOMES_GLOB, RESULT_JSON, RUNS, parse_json, run_path
from trainer.storage.client import PATIENTLY
from trainer.supervisor.objects import CONFIG_MAPS, REVISION, RUN_ID, Phase


def note_ended(cluster: Cluster) -> None:
    states, usages = cluster.workloads(), cluster.usages()
    notes: dict[str, str] = {}
    for name, release in releases_in(cluster, cluster.target.namespace).items():
        if not (release.ours and release.deployed and (deployed := _attempt_in(release))):
            continue
        run, attempt = deployed
        state: Phase | Literal["gone"] = states.get(name) or "gone"
        if state == "active":
            continue
        by_supervisor = of_attempt(usages[name].ending, attempt) if name in usages else None
        if cluster.target.on_gke:
            message = f"its workload was {state} when the environment was taken down"
            _note_in_bucket(cluster.target.bucket, run, by_supervisor or Ending(attempt, state, message))
        elif state == "finished":  # An attempt that a finished run was spared mustn't start it again.
            over = max(attempt, cluster.deployed_attempt(name))
            notes |= EndingNote(over, by_supervisor=by_supervisor).data(name)
        else:
            failed = attempt if state == "failed" or by_supervisor else 0
            notes |= EndingNote(attempt, failed=failed, by_supervisor=by_supervisor).data(name)
    if notes:
        cluster.merge(CONFIG_MAPS, cluster.target.ended_runs, notes)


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
                    if of_attempt(Ending.parse(parse_json(blob.download_as_bytes(**patience))), attempt):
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


def _note_in_bucket(name: str, run: str, ending: Ending) -> None:
    bucket = buckets.bucket(name)
    result, note = (f"{run_path(run)}/{file}" for file in (RESULT_JSON, ENDED_JSON))
    with buckets.translate_errors(name):
        if bucket.get_blob(result, **PATIENTLY):
            return
        blob = bucket.get_blob(note, **PATIENTLY)
        known = Ending.parse(parse_json(blob.download_as_bytes(**PATIENTLY))) if blob else None
    if not of_attempt(known, ending.attempt):
        buckets.upload(name, note, ending.as_json().encode())
