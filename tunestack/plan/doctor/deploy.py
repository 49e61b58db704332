"""Describes the deploy that `doctor` examines, and caches the answers that several checks share."""

import contextlib
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from stacks.cloud import buckets, google_api
from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import Cluster, connect
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.lifecycle import endings
from stacks.workloads.serving.server import Server
from stacks.workloads.workload import Workload
from trainer.errors import BadInput
from trainer.storage.client import PROMPTLY

T = TypeVar("T")


class Deploy:
    """The deploy that `doctor` examines: its runs and servers, and the answers that checks share."""

    def __init__(self, target: Target, runs: Sequence[Run], servers: Sequence[Server]) -> None:
        self.target, self.environment = target, target.environment
        self.servers = [each for each in servers if each.settings.replicas]
        self._workloads = [Workload(target, run) for run in runs]
        self._answers: dict[str, Future[Any]] = {}
        self._lock = threading.Lock()

    def once(self, question: str, ask: Callable[[], T]) -> T:
        """Asks a question once, and gives every check that answer, or that error."""
        own: Future[T] = Future()
        with self._lock:
            answer: Future[T] = self._answers.setdefault(question, own)
        if answer is own:
            try:
                own.set_result(ask())
            except Exception as error:
                own.set_exception(error)
        return answer.result()

    def find(self, service: str, path: str) -> dict[str, Any] | None:
        return self.once(f"{service}/{path}", lambda: google_api.find(service, path))

    def get(self, service: str, path: str) -> dict[str, Any]:
        if (found := self.find(service, path)) is None:
            raise CloudError(f"{service} answered 404 for {path}", 404)
        return found

    def cluster(self) -> Cluster:
        """Returns the client of an existing cluster, which is never down."""
        cluster = self.once("cluster", lambda: connect(self.target))
        assert cluster
        return cluster

    def stands(self, part: str) -> bool:
        """Tells whether an earlier deploy made that stack's main resource, as far as the caller may see."""
        target = self.target
        with contextlib.suppress(CloudError):
            if part == "base":
                with buckets.translate_errors(target.bucket):
                    return bool(buckets.bucket(target.bucket).exists(**PROMPTLY))
            path = f"projects/{target.project}/locations/{target.region}/clusters/{target.prefix}"
            return self.find("container", path) is not None
        return False

    def pending(self, pool: str | None = None) -> list[Workload]:
        """Returns the runs that aren't known to be over: all of them, or those of one pool."""
        over = self.once("over", self._over)
        return [each for each in self._workloads if each.name not in over and pool in (None, each.pool)]

    def _over(self) -> set[str]:
        with contextlib.suppress(BadInput, CloudError):
            if self._workloads:
                return self._over_in_bucket() if self.target.on_gke else self._over_in_cluster()
        return set()

    def _over_in_bucket(self) -> set[str]:
        attempts = {each.run.id: each.compute.attempt for each in self._workloads}
        over = endings.over_in_bucket(self.target.bucket, attempts, PROMPTLY)
        return {each.name for each in self._workloads if each.run.id in over}

    def _over_in_cluster(self) -> set[str]:
        """Returns the finished runs. A failed one is pending, as this deploy may be its next attempt."""
        return {name for name, state in self.cluster().workloads().items() if state == "finished"}


def named(workloads: Sequence[Workload]) -> str:
    """Lists the workloads' experiments, for a message."""
    return ", ".join(dict.fromkeys(each.run.name for each in workloads))
