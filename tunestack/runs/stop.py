"""Ends a run's attempt: its ranks save, and no deploy starts it again until `compute.attempt` is raised."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from stacks.cloud.errors import CloudError
from stacks.lifecycle.draining import wait_for_pods
from stacks.workloads.workload import Manifest
from trainer.launch.options import GRACE_SECONDS
from trainer.runs.ending import Ending, EndingNote
from trainer.runs.folder import CHECKPOINTS, ENDED_JSON, complete_steps, format_json
from trainer.supervisor.objects import CONFIG_MAPS, awaited
from tunestack.runs.handle import RunHandle
from tunestack.runs.live import LiveWorkload, pods
from tunestack.runs.state import AGAIN

TIMEOUT_SECONDS = GRACE_SECONDS + 60


def stop(runs: Sequence[RunHandle]) -> Iterator[str]:
    """Stops the runs, and yields what became of each. All are told to stop before any is waited for."""
    stopped = []
    for found in runs:
        name, live = found.state().name, found.live
        # Between `down` and `up` a run has no workload, but it would get one.
        if (live and (live.active or live.halted)) or name == "interrupted":
            if live:
                live.delete(dry_run="All")  # A run that we may not delete must not be marked as stopped.
            _record_stop(found)
            if live:
                live.delete()  # Suspending wouldn't do: Kueue would resume it.
            stopped.append(found)
        else:
            yield f"{found.id} is left as it is: {name}."
    for found in stopped:
        if found.live:
            print(f"Waiting up to {GRACE_SECONDS} s for the ranks of {found.id} to save", file=sys.stderr)
            _wait(found.live)
        yield f"{found.id} is stopped{_checkpoint(found)}; {AGAIN}."


def _record_stop(found: RunHandle) -> None:
    """Records the stop where a deploy looks. It comes first, so that no restart can slip in."""
    site, number = found.site, found.attempt
    if found.live:  # A sweep's healthy run was spared the attempt that was deployed, and mustn't get it now.
        number = max(number, found.live.cluster.deployed_attempt(found.live.name))
    if site.bucket:
        ending = Ending(number, "stopped", "it was stopped with `tunestack stop`")
        site.bucket.folder(found.id).write(ENDED_JSON, format_json(asdict(ending)).encode())
    # The supervisor, which ends a waiting child, can't read the bucket.
    awaited_runs = {parent.run for live in site.deployed.values() for parent in awaited(live.workload)}
    if not site.bucket or (found.live and found.id in awaited_runs):
        assert site.cluster and found.live, "without a bucket, only a workload shows that a run has begun"
        data = EndingNote(over=number, stopped=number).data(found.live.name)
        site.cluster.merge(CONFIG_MAPS, site.cluster.target.ended_runs, data)


def _wait(live: LiveWorkload) -> None:
    def left() -> list[Manifest]:
        return [pod.manifest for pod in pods(live.cluster, live.name) if not pod.over]

    if names := wait_for_pods(live.cluster, left, TIMEOUT_SECONDS):
        fix = "check its node with `kubectl describe pod`"
        raise CloudError(f"the run is marked as stopped, but the pod {names[0]} is still there; {fix}")


def _checkpoint(found: RunHandle) -> str:
    if not found.files or found.out_of_reach:
        return ""
    steps = complete_steps(found.files.sizes(f"{CHECKPOINTS}/"))
    return f", with a checkpoint after step {max(steps)}" if steps else ", with no checkpoint"
