"""Waits until runs have ended, and turns their outcome into an exit code."""

import sys
from collections.abc import Sequence
from pathlib import Path
from time import monotonic, sleep

from stacks.cloud.errors import CloudError
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, BadInput
from tunestack.runs.find import find_with_claim
from tunestack.runs.handle import RunHandle
from tunestack.runs.site import RunSite
from tunestack.runs.status import needs_folder
from tunestack.runs.sweeps import Overview, overview

POLL_SECONDS, LOCAL_POLL_SECONDS = 10, 1
# How long the cluster or the bucket may keep failing: before it has ever answered, and after.
FIRST_OUTAGE_SECONDS, OUTAGE_SECONDS = 30, 600
GAP_SECONDS = 30  # between two runs of a local sweep, or while a deploy replaces a workload
ACTIVE = "waiting", "running", "stopping"
IDLE = {"not deployed": EXIT_BAD_INPUT, "not started": EXIT_BAD_INPUT, "interrupted": EXIT_INTERRUPTED}


def until_ended(root: Path, env: str | None, names: Sequence[str]) -> Overview:
    """Returns the runs' overview once none is active. They are those that the names mean now."""
    runs: list[RunHandle] = []
    said, answered_at, gap_ends = "", monotonic(), 0.0

    def say(message: str) -> None:
        nonlocal said
        if message != said:
            print("".join(filter(str.isprintable, message)), file=sys.stderr)
        said = message

    while True:
        try:
            with RunSite(root, env) as site:
                first = not runs
                runs = _first_look(site, names) if first else _look_again(site, runs)
                states = [(found, *found.state()) for found in runs]
                active = [(found.id, name, note) for found, name, note in states if name in ACTIVE]
                # An unread claim may hold the result of a run whose workload is gone.
                unread = any(found.out_of_reach and not found.live for found in runs) and site.cluster
                if active or (first and unread):
                    gap_ends = monotonic() + GAP_SECONDS
                may_go_on = unread or any(name in IDLE for _, name, _ in states)
                if not (active or (may_go_on and monotonic() < gap_ends)):
                    return overview(runs)
            answered_at = monotonic()
            say(_progress(active))
        except CloudError as error:
            if monotonic() - answered_at >= (OUTAGE_SECONDS if runs else FIRST_OUTAGE_SECONDS):
                raise
            say(f"warning: {error} (trying again)")
        sleep(POLL_SECONDS if env else LOCAL_POLL_SECONDS)


def exit_code(ended: Overview) -> int:
    """Returns 0 if every run has finished, and else the gravest one's code."""
    codes = {_code(found, now.state) for found, now in zip(ended.runs, ended.statuses, strict=True)}
    return next((code for code in (EXIT_FAILED, EXIT_BAD_INPUT, EXIT_INTERRUPTED) if code in codes), 0)


def _code(found: RunHandle, name: str) -> int:
    if name == "finished":
        return 0
    ending = found.record.ending
    refused = name == "failed" and ending and ending.reason == "bad input"
    return EXIT_BAD_INPUT if refused or name == "out of time" else IDLE.get(name, EXIT_FAILED)


def _first_look(site: RunSite, names: Sequence[str]) -> list[RunHandle]:
    found = find_with_claim(site, names, useful=needs_folder)
    if not found:
        raise BadInput(
            f"there is no run to wait for; `tunestack {'up' if site.target else 'run'}` starts some"
        )
    if site.target:
        return found
    # `run` takes a sweep's runs in turn, so the later ones have no folder yet.
    begun = {each.id for each in found}
    named = {each.experiment for each in found if each.run}
    named &= {Path(name).stem for name in names if not Path(name).is_dir()} if names else named
    later = [run.id for name in sorted(named) for run in site.current(name) if run.id not in begun]
    return found + [RunHandle.at(site, id) for id in later]


def _look_again(site: RunSite, runs: Sequence[RunHandle]) -> list[RunHandle]:
    if not site.target:
        return [RunHandle(each.id, site, each.files) for each in runs]
    ids = [each.id for each in runs]
    # The claim's pod is started only at the end.
    over = not any(live.active for id, live in site.deployed.items() if id in ids)
    return find_with_claim(site, ids, useful=lambda found: over and needs_folder(found))


def _progress(active: Sequence[tuple[str, str, str]]) -> str:
    if not active:
        return f"No run is active; waiting up to {GAP_SECONDS} s for the others to start."
    run, name, note = min(active, key=lambda each: each[1] != "running")
    why = f": {note.splitlines()[0]}" if note else ""
    return f"{run} is {name}{why}" + (f" (and {len(active) - 1} more to end)" if len(active) > 1 else "")
