"""Gathers the statuses of several runs, with each sweep ranked."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from trainer.errors import BadInput
from tunestack.runs.handle import RunHandle
from tunestack.runs.status import DAMAGED, RunStatus, status
from tunestack.runs.sweeps import Sweep, rank_sweeps


@dataclass(frozen=True)
class Overview:
    """The statuses of several runs, with each sweep among them ranked."""

    runs: list[RunHandle]
    """Each sweep's are together, best first."""
    statuses: list[RunStatus]
    """In the same order."""
    sweeps: list[Sweep]

    def require_undamaged(self) -> None:
        """Call it last, once the other runs have been shown."""
        if damaged := [now.note for now in self.statuses if now.state == DAMAGED]:
            raise BadInput(*"\n".join(damaged).split("\n"))


def overview(runs: Sequence[RunHandle], whole: bool = False) -> Overview:
    """`whole` checks all of each run's metrics for damage, and not only the latest."""
    with ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda found: status(found, whole), runs)
        rows, sweeps = rank_sweeps(list(zip(runs, statuses, strict=True)))
    return Overview([found for found, _ in rows], [now for _, now in rows], sweeps)
