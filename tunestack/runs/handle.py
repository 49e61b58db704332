"""Joins a run's folder, its workload and its experiment, and observes them for `state_of`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

from stacks.cloud.claim.session import ClaimFiles
from stacks.config.run import Run
from stacks.workloads.workload import release_name
from trainer.runs.ending import Ending, EndingNote
from trainer.runs.folder import run_path
from trainer.runs.record import LocalFiles, RunFiles, RunRecord
from tunestack.runs.site import RunSite
from tunestack.runs.state import Observation, RunState, WorkloadObservation, state_of

if TYPE_CHECKING:
    from tunestack.runs.live import LiveWorkload


@dataclass
class RunHandle:
    """One run at a site: the way to its folder, its workload and its experiment, as far as they exist."""

    id: str
    site: RunSite
    files: RunFiles | None
    """None on an existing cluster, unless its claim is open."""

    @classmethod
    def at(cls, site: RunSite, id: str) -> RunHandle:
        """Returns the run with its folder in the usual place."""
        if not site.target:
            return cls(id, site, LocalFiles(site.workspace.root / run_path(id)))
        found = cls(id, site, site.bucket.folder(id) if site.bucket else None)
        if site.claim and found.out_of_reach and (found.run or id in site.on_claim or not site.bucket):
            return cls(id, site, ClaimFiles.of_run(site.claim, id))
        return found

    @cached_property
    def record(self) -> RunRecord:
        record = RunRecord(self.files)
        if isinstance(self.files, ClaimFiles) and self.site.bucket:  # `stop` and `down` write there.
            endings = record.ending, RunRecord(self.site.bucket.folder(self.id)).ending
            record.ending = max(filter(None, endings), key=lambda each: each.attempt, default=None)
        return record

    @property
    def experiment(self) -> str:
        return self.id.partition("/")[0]

    @property
    def live(self) -> LiveWorkload | None:
        return self.site.deployed.get(self.id)

    @property
    def siblings(self) -> list[Run]:
        """The current runs of its experiment. All have the same `compute`."""
        return self.site.current(self.experiment)

    @property
    def run(self) -> Run | None:
        """The run as the workspace describes it, or None if the workspace no longer has it."""
        return next((run for run in self.siblings if run.id == self.id), None)

    @property
    def out_of_reach(self) -> bool:
        """Whether its folder is on a claim that isn't open. On GKE, a finished run is in the bucket too."""
        target = self.site.target
        if not (target and target.claim) or isinstance(self.files, ClaimFiles):
            return False
        on_nfs = not self.run or self.run.experiment.compute.storage == "nfs"
        return not target.on_gke or (on_nfs and not self.record.starts)

    @property
    def attempt(self) -> int:
        """The attempt that is deployed, or else that would be."""
        if self.live and self.live.options:
            return self.live.options.attempt
        if self.run and self.site.target:
            return self.run.experiment.compute.attempt
        attempts = [start.attempt for start in self.record.starts]
        if self.record.ending:
            attempts.append(self.record.ending.attempt)
        return max(1, self._note.over, *attempts)

    def state(self) -> RunState:
        return state_of(self.observe())

    def observe(self) -> Observation:
        """Gathers the facts. It saves the requests for those that a result, or a workload, makes moot."""
        record, site = self.record, self.site
        if record.result is not None:
            return Observation(has_result=True)
        if self.live and self.live.succeeded:
            return Observation(workload=WorkloadObservation("finished"))
        seen = Observation(self.attempt, in_folder=record.ending, in_environment=bool(site.target))
        if self.live:
            from tunestack.runs.waiting import observe_workload

            return replace(seen, workload=observe_workload(self.live))
        if site.target and site.ask_cluster:
            seen = replace(seen, cluster="up" if site.cluster else "down")
        return replace(
            seen,
            has_begun=bool(record.starts or record.description),
            has_heartbeat=record.alive,
            last_exit_code=record.starts[-1].exit_code if record.starts else None,
            by_supervisor=self._ending_by_supervisor(),
            note=self._note,
            in_workspace=bool(self.run),
        )

    @property
    def _note(self) -> EndingNote:
        return EndingNote.read(self.site.ending_notes, release_name(self.id))

    def _ending_by_supervisor(self) -> Ending | None:
        """A sweep's healthy run was spared the attempt that was last deployed, so its end is that one's."""
        for release, used in self.site.usages.items():
            if used.ending and used.run == self.id and self.site.cluster:
                deployed = self.site.cluster.deployed_attempt(release)
                return replace(used.ending, attempt=max(used.attempt, deployed))
        return None
