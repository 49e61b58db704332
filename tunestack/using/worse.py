"""Keeps a result that is worse than its start from leaving unasked."""

from trainer.errors import BadInput
from trainer.verdict import judged, worse
from tunestack.using.finished import FinishedRun


def require_no_worse(run: FinishedRun) -> None:
    if why := worse(judged(run.result, run.folder.path)):
        raise BadInput(f"{run.name} is {why.rstrip('.')}; add --accept-worse to take it all the same")
