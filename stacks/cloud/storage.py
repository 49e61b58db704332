"""Opens an environment's own storage, which is its bucket on GKE, and else its claim."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from stacks.cloud.claim.manifest import claim_pod
from stacks.cloud.claim.pod import opened
from stacks.cloud.claim.session import ClaimFiles, ClaimSession
from stacks.cloud.kubernetes_api import connect
from stacks.cloud.runs_bucket import BucketFiles, RunsBucket
from stacks.config.target import Target
from trainer.runs.replicas import SERVED, served_digests, server_path

StoredFolder = BucketFiles | ClaimFiles


@dataclass(frozen=True)
class EnvironmentStorage:
    """The place that keeps an environment's promoted models and its servers' records."""

    place: RunsBucket | ClaimSession

    def folder(self, path: str) -> StoredFolder:
        """Returns a new view, which remembers nothing of an earlier one's."""
        if isinstance(self.place, RunsBucket):
            return BucketFiles(self.place, f"{path}/")
        return ClaimFiles(self.place, f"{path}/")

    def served(self, name: str) -> list[str]:
        """Returns the digests of the models that have served under a name, the latest last."""
        return served_digests(self.folder(server_path(name)).sizes(f"{SERVED}/"))


@contextmanager
def open_storage(target: Target, *, writable: bool = False) -> Iterator[EnvironmentStorage]:
    if target.on_gke:
        yield EnvironmentStorage(RunsBucket(target))
        return
    cluster = connect(target)
    assert cluster, "an existing cluster is never down"
    with opened(cluster.api, claim_pod(target, writable=writable)) as claim:
        yield EnvironmentStorage(claim)
