"""Streams a run's output: from its pods while it is active, and else from its folder."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING

from stacks.cloud.errors import CloudError
from trainer.runs.folder import log_origin
from trainer.runs.record import RunFiles, RunRecord
from trainer.supervisor.objects import RUN_LABEL, lost_since, terminating
from tunestack.runs.handle import RunHandle

if TYPE_CHECKING:
    from stacks.cloud.kubernetes_api import Cluster
    from tunestack.runs.live import LivePod, LiveWorkload

POLL_SECONDS = 1


def logs(found: RunHandle, *, follow: bool) -> Iterator[bytes]:
    """Yields the run's lines of output, each led by where it comes from."""
    record, live, seen = found.record, found.live, False
    name, note = found.state()
    if live and (live.active or not record.logs):
        sources = _in_order(live, found.files, follow=follow)
    else:
        sources = [_saved(found.files, follow=follow and not found.site.target)]
    for source in sources:
        for line in source:
            seen = True
            yield line
        found.site.close()  # The pods may be followed for days.
    if seen:
        return
    if found.out_of_reach and not (live and live.active):
        raise CloudError(f"no pod has the output of {found.id}, and its folder can't be read")
    print(f"{found.id} has no output: it is {name}.", note, sep="\n" if note else "", file=sys.stderr)


def _in_order(live: LiveWorkload, files: RunFiles | None, *, follow: bool) -> list[Iterator[bytes]]:
    """Returns the starts that are over, from their pods or else the folder, and then the running pods."""
    from tunestack.runs.pod_logs import PodLogs

    pods = PodLogs(_RunPods(live))
    readable = [pod for pod in live.pods if not lost_since(pod.manifest, time.time())]
    past = [(pod.lifetime[0], pods.of(pod)) for pod in readable if pod.over or terminating(pod.manifest)]
    saved = {name: log_origin(name) for name in sorted(RunRecord(files).logs)} if files else {}
    of_pods = {_own_log(pod, saved.values()) for pod in readable}
    for name, origin in sorted(saved.items(), key=lambda each: each[1]):
        if origin not in of_pods:
            past.append((origin[0], _saved(files, only=name)))
    past.sort(key=lambda each: each[0])
    return [chain.from_iterable(lines for _, lines in past), pods.lines(follow=follow)]


@dataclass(frozen=True)
class _RunPods:
    """A run's workload as the owner of the pods that are followed."""

    live: LiveWorkload

    @property
    def cluster(self) -> Cluster:
        return self.live.cluster

    @property
    def name(self) -> str:
        return self.live.name

    @property
    def pods(self) -> list[LivePod]:
        return self.live.pods

    def why_waiting(self) -> str | None:
        from tunestack.runs.waiting import why_waiting

        return why_waiting(self.live) if self.live.active else None

    def refreshed(self, cluster: Cluster) -> tuple[_RunPods, bool]:
        from tunestack.runs.live import LiveWorkload, deployed

        found = next(iter(deployed(cluster, f"{RUN_LABEL}={self.name}").values()), None)
        gone = LiveWorkload(cluster, self.live.resource, self.live.workload)
        return _RunPods(found or gone), bool(found and found.active)


def _own_log(pod: LivePod, origins: Iterable[tuple[str, int]]) -> tuple[str, int] | None:
    """Returns which of the saved logs is the pod's: the first that began on its node while it existed."""
    created, ended = pod.lifetime
    own = [(began, node) for began, node in origins if node == pod.node and created <= began <= ended]
    return min(own, default=None)


def _saved(files: RunFiles | None, *, only: str | None = None, follow: bool = False) -> Iterator[bytes]:
    """Yields the lines of the folder's logs, or of one. Each file is written again, whole, as it grows."""
    shown: dict[str, int] = {}
    while files:
        record = RunRecord(files)
        more = follow and record.alive
        sizes = RunRecord(files).logs  # as they are after that answer, so that the last lines aren't missed
        for name in sorted(sorted(sizes), key=log_origin):
            node = log_origin(name)[1]
            if only in (None, name) and sizes[name] > shown.get(name, 0):
                text = files.read(name)[shown.get(name, 0) :]
                text = text[: text.rfind(b"\n") + 1] if more else text
                shown[name] = shown.get(name, 0) + len(text)
                lines = text.removesuffix(b"\n").split(b"\n") if text else []
                yield from (b"[node-%d] %b\n" % (node, line) for line in lines)
        if not more:
            return
        time.sleep(POLL_SECONDS)
