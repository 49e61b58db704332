"""Resolves a command's RUN, which is a run folder, NAME/HASH or an experiment's name, to runs."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from stacks.cloud.errors import CloudError
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workspace import Workspace
from trainer.errors import BadInput, Problem, suggest
from trainer.runs.folder import ANY_RUN, RUNS, is_run_folder, run_path
from tunestack.runs.claim import ClaimFiles
from tunestack.runs.files import Files, LocalFiles
from tunestack.runs.record import Record, numbers

if TYPE_CHECKING:
    from stacks.cloud.claim.session import Session
    from stacks.cloud.kubernetes_api import Cluster
    from tunestack.runs.bucket import RunsBucket
    from tunestack.runs.live import LiveWorkload

BRIEF_SECONDS = 30  # for the claim's pod to start, where a command can do without it


@dataclass
class RunHandle:
    id: str
    place: RunFinder
    files: Files | None
    """None on an existing cluster, unless its claim is open."""

    @cached_property
    def record(self) -> Record:
        record = Record(self.files)
        if isinstance(self.files, ClaimFiles) and self.place.bucket:  # `stop` and `down` write there.
            notes = record.ended, Record(self.place.bucket.folder(self.id)).ended
            record.ended = max(filter(None, notes), key=lambda n: numbers(n).get("attempt", 0), default=None)
        return record

    @property
    def live(self) -> LiveWorkload | None:
        return self.place.deployed.get(self.id)

    @property
    def siblings(self) -> list[Run]:
        """The current runs of its experiment. All have the same `compute`."""
        return self.place.current(self.id.partition("/")[0])

    @property
    def run(self) -> Run | None:
        """The run as the workspace describes it, or None if the workspace no longer has it."""
        return next((run for run in self.siblings if run.id == self.id), None)

    @property
    def out_of_reach(self) -> bool:
        """Whether its folder is on a claim that isn't open. On GKE, a finished run is in the bucket too."""
        target = self.place.target
        if not (target and target.claim) or isinstance(self.files, ClaimFiles):
            return False
        on_nfs = not self.run or self.run.experiment.compute.storage == "nfs"
        return not target.on_gke or (on_nfs and not self.record.starts)


class RunFinder:
    """Finds runs in an environment, or else on this machine."""

    def __init__(
        self,
        root: Path,
        env: str | None,
        *,
        ask_cluster: bool = True,
        elsewhere: str = "look in an environment with --env",
    ) -> None:
        """`elsewhere` is how the command gets at a run that isn't on this machine."""
        self.workspace, self.ask_cluster, self._elsewhere = Workspace(root), ask_cluster, elsewhere
        self.target = Target(env, self.workspace.environment(env)) if env else None
        self._experiments: dict[str, list[Run] | BadInput] = {}
        self._claim: Session | None = None
        self._on_claim: set[str] = set()
        self._cleanup = ExitStack()
        self._warned: set[str] = set()

    def __enter__(self) -> RunFinder:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Deletes the claim's pod, if there is one."""
        self._cleanup.close()

    def find_with_claim(
        self, names: Sequence[str], useful: Callable[[RunHandle], bool] | None = None
    ) -> list[RunHandle]:
        """Finds these runs, or all, and opens the claim if one of them is there. Use it within `with`.

        With `useful`, the claim is opened only for a run that it accepts, and failing to is only a warning.
        """

        def look() -> list[RunHandle]:
            return self.find(names) if names else self.all()

        try:
            found = look()
        except BadInput:  # The claim may be all that is left of the run.
            needed = not useful and any("/" in name for name in names)
            if not (self.target and self.target.claim and self._open_claim(needed=needed)):
                raise
            return look()
        wanted = any(each.out_of_reach and (not useful or useful(each)) for each in found)
        if wanted or (not found and self.target and not self.target.on_gke):
            return look() if self._open_claim(needed=not useful) else found
        return found

    def _open_claim(self, *, needed: bool) -> bool:
        from stacks.cloud.claim.manifest import claim_pod
        from stacks.cloud.claim.pod import START_SECONDS, opened
        from stacks.cloud.kubernetes_api import connect

        target = self.target
        assert target
        try:
            if not (cluster := self.cluster if self.ask_cluster else connect(target)):
                raise CloudError(f"only a pod can read the NFS share, and {target.name} is down; bring it up")
            pod = opened(cluster.api, claim_pod(target), START_SECONDS if needed else BRIEF_SECONDS)
            claim = self._cleanup.enter_context(pod)
            self._claim, self._on_claim = claim, claim.runs()
        except CloudError as error:
            if needed:
                raise
            self._warn(str(error))
        return bool(self._claim)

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
        from tunestack.runs.bucket import RunsBucket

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
        return self._outside_claim | self._on_claim

    @cached_property
    def _outside_claim(self) -> set[str]:
        if self.target:
            return self.bucket.runs() if self.bucket else set()
        folders = filter(is_run_folder, self.workspace.root.glob(ANY_RUN))
        return {f"{folder.parent.name}/{folder.name}" for folder in folders}

    @cached_property
    def notes(self) -> dict[str, str]:
        """The attempt of each release that must not start again, as an existing cluster records it."""
        if not self.cluster or self.cluster.target.on_gke:
            return {}
        return self.cluster.config_map(self.cluster.target.ended_runs)

    def current(self, name: str) -> list[Run]:
        """Returns the runs that an experiment's file describes now; none if it is missing or wrong."""
        if name not in self._experiments:
            try:
                self._experiments[name] = self.workspace.experiment(name)
            except BadInput as error:
                self._experiments[name] = error
        runs = self._experiments[name]
        return [] if isinstance(runs, BadInput) else runs

    def all(self) -> list[RunHandle]:
        """Returns every run that has left a trace here, or that the workspace deploys here."""
        ids = {*self.deployed, *self.stored}
        for name in self._names() if self.target else ():
            ids |= {run.id for run in self.current(name) if self._wanted(run)}
            if isinstance(self._experiments[name], BadInput):
                self._warn(f"the experiment {name} has mistakes; see `tunestack check`")
        return [self._found(id) for id in sorted(ids)]

    def find(self, names: Sequence[str]) -> list[RunHandle]:
        found: dict[Path | str, RunHandle] = {}
        problems: list[Problem] = []
        for name in names:
            try:
                for each in self._find(name):
                    found[each.files.path.resolve() if isinstance(each.files, LocalFiles) else each.id] = each
            except BadInput as error:
                problems += error.problems
        if problems:
            raise BadInput(*problems)
        return list(found.values())

    @staticmethod
    def only(name: str, found: Sequence[RunHandle]) -> RunHandle:
        if len(found) > 1:
            raise BadInput(f"'{name}' has {len(found)} runs; name one: {', '.join(f.id for f in found)}")
        return found[0]

    def _find(self, name: str) -> list[RunHandle]:
        if is_run_folder(Path(name)):
            return self._folders([Path(name)])
        known = {*self.deployed, *self.stored}
        experiment, _, hash = name.removeprefix(f"{RUNS}/").rstrip("/").partition("/")
        if Path(name).suffix.lower() in (".yaml", ".yml") and name not in self._names():
            experiment, hash = name, ""
        known |= {run.id for run in self.current(experiment) if self._wanted(run)}
        if hash:
            ids = [id for id in known if id == f"{experiment}/{hash}"]
        else:
            # A run stays current while it is deployed, though its file may have been edited or removed since.
            ids = [run.id for run in self.current(experiment) if run.id in known]
            ids += [id for id in self.deployed if id.startswith(f"{experiment}/") and id not in ids]
        if ids and not (name.startswith(f"{RUNS}/") and not hash):
            return [self._found(id) for id in ids]
        if folders := sorted(filter(is_run_folder, Path(name).glob("*"))) if name and len(name) < 256 else []:
            return self._folders(folders)  # a sweep's --output, or runs/NAME
        raise self._unknown(name, experiment, known)

    def _unknown(self, name: str, experiment: str, known: set[str]) -> BadInput:
        where = f"in {self.target.name}" if self.target else "on this machine"
        read = self._experiments[experiment]
        if others := sorted(id for id in known if id.startswith(f"{experiment}/")):
            what = f"no run of {name} with its present settings" if name == experiment else f"no run '{name}'"
            return BadInput(f"there is {what} {where}; choose from {', '.join(others)}")
        if isinstance(read, BadInput) and (experiment in self._names() or Path(experiment).suffix == ".yaml"):
            return read
        if isinstance(read, BadInput):
            choices = {id.partition("/")[0] for id in known} | set(self._names())
            return BadInput(f"there is no run '{name}' {where}; {suggest(experiment, choices)}")
        if self.target:
            fix = f"add {self.target.name} to its `environments`, and run `tunestack up`"
        else:
            fix = f"`tunestack run` it first, or {self._elsewhere}"
        return BadInput(f"'{name}' has no run {where}; {fix}")

    def _folders(self, paths: list[Path]) -> list[RunHandle]:
        """Returns the runs in local folders. In an environment, each stands for the run of its id there."""
        ids = [Record(LocalFiles(path)).run for path in paths]
        if not self.target:
            return [RunHandle(id or str(p), self, LocalFiles(p)) for id, p in zip(ids, paths, strict=True)]
        for id, path in zip(ids, paths, strict=True):
            if id not in {*self.deployed, *self.stored}:
                raise BadInput(f"{path} holds a run that {self.target.name} doesn't have; leave out --env")
        return [self._found(str(id)) for id in ids]

    def _found(self, id: str) -> RunHandle:
        if self.target:
            found = RunHandle(id, self, self.bucket.folder(id) if self.bucket else None)
            if self._claim and found.out_of_reach and (found.run or id in self._on_claim or not self.bucket):
                return RunHandle(id, self, ClaimFiles(self._claim, f"{run_path(id)}/"))
            return found
        return RunHandle(id, self, LocalFiles(self.workspace.root / run_path(id)))

    def _warn(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            print(f"warning: {message}", file=sys.stderr)

    def _wanted(self, run: Run) -> bool:
        return bool(self.target and self.target.name in run.experiment.environments)

    def _names(self) -> list[str]:
        files = self.workspace.root.glob("experiments/[!.]*")
        return sorted({file.stem for file in files if file.suffix.lower() in (".yaml", ".yml")})


def local_runs(name: str) -> list[RunHandle]:
    """Returns the runs, on this machine, that RUN stands for."""
    return RunFinder(Path.cwd(), None, elsewhere="`tunestack fetch` it from its environment").find([name])


def local_folders(name: str) -> list[Path]:
    return [Path(str(found.files)) for found in local_runs(name)]
