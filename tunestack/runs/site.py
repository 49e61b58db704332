"""Opens the places that hold runs: this machine, or an environment's cluster, bucket and claim."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from stacks.cloud.errors import CloudError
from stacks.config.run import Run
from stacks.workspace import Workspace
from trainer.errors import BadInput
from trainer.runs.folder import ANY_RUN, is_run_folder

if TYPE_CHECKING:
    from stacks.cloud.claim.session import ClaimSession
    from stacks.cloud.kubernetes_api import Cluster
    from stacks.cloud.runs_bucket import RunsBucket
    from trainer.supervisor.usage import Usage
    from tunestack.runs.live import LiveWorkload

BRIEF_SECONDS = 30  # for the claim's pod to start, where a command can do without it


class RunSite(ExitStack):
    """The place where a command looks for runs: an environment, or else this machine.

    Each question is asked once, when it is first needed. Closing it deletes the claim's pod, if there is one.
    """

    def __init__(self, root: Path, env: str | None, *, ask_cluster: bool = True) -> None:
        super().__init__()
        self.workspace, self.ask_cluster = Workspace(root), ask_cluster
        self.target = self.workspace.target(env) if env else None
        self.claim: ClaimSession | None = None
        self.on_claim: set[str] = set()
        self._experiments: dict[str, list[Run] | BadInput] = {}
        self._warned: set[str] = set()

    def open_claim(self, *, needed: bool) -> bool:
        """Returns whether it is open. Unless it is `needed`, a failure is only a warning."""
        from stacks.cloud.claim.manifest import claim_pod
        from stacks.cloud.claim.pod import START_SECONDS, opened
        from stacks.cloud.kubernetes_api import connect

        target = self.target
        assert target
        try:
            if not (cluster := self.cluster if self.ask_cluster else connect(target)):
                raise CloudError(f"only a pod can read the NFS share, and {target.name} is down; bring it up")
            pod = opened(cluster.api, claim_pod(target), START_SECONDS if needed else BRIEF_SECONDS)
            claim = self.enter_context(pod)
            self.claim, self.on_claim = claim, claim.runs()
        except CloudError as error:
            if needed:
                raise
            self.warn(str(error))
        return bool(self.claim)

    @cached_property
    def cluster(self) -> Cluster | None:
        """The environment's cluster, or None if it is down or isn't to be asked."""
        if not (self.target and self.ask_cluster):
            return None
        from stacks.cloud.kubernetes_api import connect

        return connect(self.target)

    @cached_property
    def bucket(self) -> RunsBucket | None:
        if not (self.target and self.target.on_gke):
            return None
        from stacks.cloud.runs_bucket import RunsBucket

        return RunsBucket(self.target)

    @cached_property
    def deployed(self) -> dict[str, LiveWorkload]:
        if not self.cluster:
            return {}
        from tunestack.runs.live import deployed

        return deployed(self.cluster)

    @property
    def stored(self) -> set[str]:
        """The ids of the runs that have a folder that we can read."""
        return self._outside_claim | self.on_claim

    @cached_property
    def _outside_claim(self) -> set[str]:
        if self.target:
            return self.bucket.runs() if self.bucket else set()
        folders = filter(is_run_folder, self.workspace.root.glob(ANY_RUN))
        return {f"{folder.parent.name}/{folder.name}" for folder in folders}

    @cached_property
    def usages(self) -> dict[str, Usage]:
        """The supervisor's records, by release."""
        return self.cluster.usages() if self.cluster else {}

    @cached_property
    def ending_notes(self) -> dict[str, str]:
        """The data of an existing cluster's ConfigMap of endings. On GKE the bucket has them."""
        if not self.cluster or self.cluster.target.on_gke:
            return {}
        return self.cluster.config_map(self.cluster.target.ended_runs)

    def experiment(self, name: str) -> list[Run] | BadInput:
        """Returns the runs that an experiment's file describes now, or why it can't be read."""
        if name not in self._experiments:
            try:
                self._experiments[name] = self.workspace.experiment(name)
            except BadInput as error:
                self._experiments[name] = error
        return self._experiments[name]

    def current(self, name: str) -> list[Run]:
        """Returns an experiment's runs; none if its file is missing or wrong."""
        runs = self.experiment(name)
        return [] if isinstance(runs, BadInput) else runs

    def warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            print(f"warning: {message}", file=sys.stderr)
