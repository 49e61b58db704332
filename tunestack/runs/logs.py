"""Streams a run's output: from its pods while it is active, and else from its folder."""

from __future__ import annotations

import queue
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from stacks.cloud.errors import CloudError
from trainer.runs.folder import log_origin
from trainer.runs.record import RunFiles, RunRecord
from trainer.supervisor.objects import RUN_LABEL, lost_since, terminating
from tunestack.runs.handle import RunHandle

if TYPE_CHECKING:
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
    pods = _PodLogs(live)
    readable = [pod for pod in live.pods if not lost_since(pod.manifest, time.time())]
    past = [(pod.lifetime[0], pods.of(pod)) for pod in readable if pod.over or terminating(pod.manifest)]
    saved = {name: log_origin(name) for name in sorted(RunRecord(files).logs)} if files else {}
    of_pods = {_own_log(pod, saved.values()) for pod in readable}
    for name, origin in sorted(saved.items(), key=lambda each: each[1]):
        if origin not in of_pods:
            past.append((origin[0], _saved(files, only=name)))
    past.sort(key=lambda each: each[0])
    return [chain.from_iterable(lines for _, lines in past), pods.lines(follow=follow)]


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


class _PodLogs:
    """The merged log streams of a workload's pods. It takes in new pods, and reopens a stream that broke."""

    def __init__(self, live: LiveWorkload) -> None:
        self.live = live
        self.arrived: queue.Queue[bytes] = queue.Queue(1000)
        self.latest: dict[tuple[str, str], bytes] = {}  # by pod and container: the last line's time
        self.readers: dict[tuple[str, str], threading.Thread] = {}
        self.read_to_the_end: set[tuple[str, str, int]] = set()

    def lines(self, *, follow: bool) -> Iterator[bytes]:
        if follow:
            yield from self._follow()
        for pod in self.live.pods:  # when following, what was written since the streams closed
            yield from self.of(pod)

    def of(self, pod: LivePod) -> Iterator[bytes]:
        """Yields the pod's lines that haven't been shown. A lost node can't be asked."""
        for container in () if lost_since(pod.manifest, time.time()) else pod.containers:
            yield from self._read(pod, container["name"], follow=False)

    def _follow(self) -> Iterator[bytes]:
        from tunestack.runs.waiting import why_waiting

        told = None
        while self._refresh() or any(reader.is_alive() for reader in self.readers.values()):
            if self.live.active and not self.readers and (why := why_waiting(self.live)) not in (None, told):
                print(f"Waiting: {why}", file=sys.stderr)
                told = why
            next_poll = time.monotonic() + POLL_SECONDS
            with suppress(queue.Empty):
                while (left := next_poll - time.monotonic()) > 0:
                    yield self.arrived.get(timeout=left)
        while not self.arrived.empty():
            yield self.arrived.get()

    def _refresh(self) -> bool:
        """Starts readers for the containers that need one. Returns False once the run is over."""
        from stacks.cloud.kubernetes_api import connect
        from tunestack.runs.live import LiveWorkload, deployed

        old, selector = self.live, f"{RUN_LABEL}={self.live.name}"
        try:
            cluster, found = old.cluster, deployed(old.cluster, selector)
        except CloudError:  # A token lasts an hour.
            cluster = connect(old.cluster.target) or old.cluster
            found = deployed(cluster, selector)
        self.live = next(iter(found.values()), LiveWorkload(cluster, old.resource, old.workload))
        if not (found and self.live.active):
            return False
        for pod in self.live.pods:
            for container in pod.containers:
                key = pod.manifest["metadata"]["uid"], container["name"]
                life, reader = (*key, container["restartCount"]), self.readers.get(key)
                started = "waiting" not in container["state"] or container.get("lastState")
                if started and life not in self.read_to_the_end and not (reader and reader.is_alive()):
                    if "terminated" in container["state"]:
                        self.read_to_the_end.add(life)
                    reader = threading.Thread(target=self._forward, args=(pod, key[1]), daemon=True)
                    self.readers[key] = reader
                    reader.start()
        return True

    def _forward(self, pod: LivePod, container: str) -> None:
        with suppress(CloudError):
            for line in self._read(pod, container, follow=True):
                self.arrived.put(line)

    def _read(self, pod: LivePod, container: str, *, follow: bool) -> Iterator[bytes]:
        from tunestack.runs.live import output

        key = pod.manifest["metadata"]["uid"], container
        short_name = pod.name.removeprefix(f"{self.live.name}-")
        source = short_name if container == "node" else f"{short_name}/{container}"
        shown = self.latest.get(key, b"")
        for line in output(self.live.cluster, pod, container, follow=follow, timestamps=True):
            stamp, _, text = line.removesuffix(b"\n").partition(b" ")
            # Without a time, it is the kubelet's own word that the log is gone.
            if stamp[:1].isdigit() and stamp > shown:
                self.latest[key] = max(stamp, self.latest.get(key, b""))
                yield b"[%b] %b\n" % (source.encode(), text)
