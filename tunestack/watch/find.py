"""What RUN stands for: a run folder, NAME/HASH, or an experiment's name. Every command resolves it here."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from stacks.config.run import Run
from stacks.config.workspace import Workspace
from stacks.workloads.target import Target
from trainer.errors import BadInput, Problem, suggest
from tunestack.watch.files import Files, LocalFiles, is_run_folder
from tunestack.watch.record import Record

if TYPE_CHECKING:
    from tunestack.deploy.cluster import Cluster
    from tunestack.watch.bucket import Bucket
    from tunestack.watch.live import Live


@dataclass
class Found:
    id: str
    place: Place
    files: Files | None
    """None on an existing cluster."""

    @cached_property
    def record(self) -> Record:
        return Record(self.files)

    @property
    def live(self) -> Live | None:
        return self.place.deployed.get(self.id)

    @property
    def siblings(self) -> list[Run]:
        """The current runs of its experiment. All have the same `compute`."""
        return self.place.current(self.id.partition("/")[0])

    @property
    def run(self) -> Run | None:
        """None if the workspace no longer has this run."""
        return next((run for run in self.siblings if run.id == self.id), None)

    @property
    def out_of_reach(self) -> str | None:
        """If the run folder is on a volume that only pods can mount: that, and the way to it."""
        target = self.place.target
        on_nfs = self.run and self.run.experiment.compute.storage == "nfs" and not self.record.starts
        if not target or (target.on_gke and not on_nfs):
            return None
        return (
            f"the folder of {self.id} is on the claim {target.claim}, which only pods can read; "
            f"mount or copy its runs/{self.id}, and name that folder without --env"
        )


class Place:
    """Where runs are looked for: an environment, or else this machine."""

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

    @cached_property
    def cluster(self) -> Cluster | None:
        """None if the environment is down."""
        if not (self.target and self.ask_cluster):
            return None
        from tunestack.deploy.cluster import connect

        return connect(self.target)

    @cached_property
    def bucket(self) -> Bucket | None:
        if not (self.target and self.target.on_gke):
            return None
        from tunestack.watch.bucket import Bucket

        return Bucket(self.target)

    @cached_property
    def deployed(self) -> dict[str, Live]:
        if not self.cluster:
            return {}
        from tunestack.watch.live import deployed

        return deployed(self.cluster)

    @cached_property
    def stored(self) -> set[str]:
        """The ids of the runs that have a folder that we can read."""
        if self.target:
            return self.bucket.runs() if self.bucket else set()
        folders = filter(is_run_folder, self.workspace.root.glob("runs/*/*"))
        return {f"{folder.parent.name}/{folder.name}" for folder in folders}

    @cached_property
    def notes(self) -> dict[str, str]:
        """On an existing cluster: the attempt of each release that must not start again."""
        if not self.cluster or self.cluster.target.on_gke:
            return {}
        from tunestack.watch.live import ended_runs

        return ended_runs(self.cluster)

    def current(self, name: str) -> list[Run]:
        """The runs that an experiment's file describes now; none if it is missing or has mistakes."""
        if name not in self._experiments:
            try:
                self._experiments[name] = self.workspace.experiment(name)
            except BadInput as error:
                self._experiments[name] = error
        runs = self._experiments[name]
        return [] if isinstance(runs, BadInput) else runs

    def all(self) -> list[Found]:
        """Every run that has left a trace here, or that the workspace deploys here."""
        ids = {*self.deployed, *self.stored}
        for name in self._names() if self.target else ():
            ids |= {run.id for run in self.current(name) if self._wanted(run)}
            if isinstance(self._experiments[name], BadInput):
                print(f"warning: the experiment {name} has mistakes; see `tunestack check`", file=sys.stderr)
        return [self._found(id) for id in sorted(ids)]

    def find(self, names: Sequence[str]) -> list[Found]:
        found: dict[Path | str, Found] = {}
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

    def one(self, name: str) -> Found:
        found = self.find([name])
        if len(found) > 1:
            raise BadInput(f"'{name}' has {len(found)} runs; name one: {', '.join(f.id for f in found)}")
        return found[0]

    def _find(self, name: str) -> list[Found]:
        if is_run_folder(Path(name)):
            return self._folders([Path(name)])
        known = {*self.deployed, *self.stored}
        experiment, _, hash = name.removeprefix("runs/").rstrip("/").partition("/")
        if Path(name).suffix.lower() in (".yaml", ".yml") and name not in self._names():
            experiment, hash = name, ""
        known |= {run.id for run in self.current(experiment) if self._wanted(run)}
        if hash:
            ids = [id for id in known if id == f"{experiment}/{hash}"]
        else:
            # A run stays current while it is deployed, though its file may have been edited or removed since.
            ids = [run.id for run in self.current(experiment) if run.id in known]
            ids += [id for id in self.deployed if id.startswith(f"{experiment}/") and id not in ids]
        if ids and not (name.startswith("runs/") and not hash):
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

    def _folders(self, paths: list[Path]) -> list[Found]:
        """In an environment, a local folder stands for the run of the same id there."""
        ids = [Record(LocalFiles(path)).run for path in paths]
        if not self.target:
            return [
                Found(id or str(path), self, LocalFiles(path)) for id, path in zip(ids, paths, strict=True)
            ]
        for id, path in zip(ids, paths, strict=True):
            if id not in {*self.deployed, *self.stored}:
                raise BadInput(f"{path} holds a run that {self.target.name} doesn't have; leave out --env")
        return [self._found(str(id)) for id in ids]

    def _found(self, id: str) -> Found:
        if self.target:
            return Found(id, self, self.bucket.folder(id) if self.bucket else None)
        return Found(id, self, LocalFiles(self.workspace.root / "runs" / id))

    def _wanted(self, run: Run) -> bool:
        return bool(self.target and self.target.name in run.experiment.environments)

    def _names(self) -> list[str]:
        files = self.workspace.root.glob("experiments/[!.]*")
        return sorted({file.stem for file in files if file.suffix.lower() in (".yaml", ".yml")})


def local_folders(name: str) -> list[Path]:
    """The folders, on this machine, of the runs that RUN stands for."""
    place = Place(Path.cwd(), None, elsewhere="`tunestack fetch` it from its environment")
    return [Path(str(found.files)) for found in place.find([name])]
