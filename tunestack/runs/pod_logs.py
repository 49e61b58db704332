"""Merges the output of a run's pods, or of a server's, as it arrives."""

import queue
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import Cluster, connect
from trainer.supervisor.objects import lost_since
from tunestack.runs.live import LivePod, output

POLL_SECONDS = 1


class PodOwner(Protocol):
    """A run's workload or a server, with its pods as they were when it was read."""

    @property
    def cluster(self) -> Cluster: ...

    @property
    def name(self) -> str: ...

    @property
    def pods(self) -> list[LivePod]: ...

    def why_waiting(self) -> str | None: ...

    def refreshed(self, cluster: Cluster) -> "tuple[PodOwner, bool]":
        """Returns it as it is now, and whether more output may come."""


class PodLogs:
    """The merged log streams of a workload's pods. It takes in new pods, and reopens a stream that broke."""

    def __init__(self, live: PodOwner) -> None:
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
        told = None
        while self._refresh() or any(reader.is_alive() for reader in self.readers.values()):
            if not self.readers and (why := self.live.why_waiting()) not in (None, told):
                print(f"Waiting: {why}", file=sys.stderr)
                told = why
            next_poll = time.monotonic() + POLL_SECONDS
            with suppress(queue.Empty):
                while (left := next_poll - time.monotonic()) > 0:
                    yield self.arrived.get(timeout=left)
        while not self.arrived.empty():
            yield self.arrived.get()

    def _refresh(self) -> bool:
        """Starts readers for the containers that need one. Returns False once its owner is over."""
        old = self.live
        try:
            self.live, goes_on = old.refreshed(old.cluster)
        except CloudError:  # A token lasts an hour.
            self.live, goes_on = old.refreshed(connect(old.cluster.target) or old.cluster)
        if not goes_on:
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
