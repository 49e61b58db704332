"""Connects a command on this machine to a judge."""

import sys

from trainer.inference.scoring.judge.client import JudgeClient
from trainer.inference.scoring.judge.server import JudgeServer, Outage
from trainer.runs.folder import RunFolder
from trainer.spec import Eval
from trainer.spec.judge import JUDGE, Judge


def checked_judge(settings: Eval, folder: RunFolder, what: str) -> JudgeClient | None:
    """Says where `what` will go, and returns the judge once it has answered. None unless it is a score."""
    if not (settings.judge and JUDGE in settings.all_scores):
        return None
    judge = JudgeClient(settings.judge, folder.path / JUDGE)
    print(f"up to {what}, with their rows, go to the judge, {judge.spec.in_words}", file=sys.stderr)
    judge.check()
    return judge


def outage_of(spec: Judge, key: str) -> str | None:
    """Asks once about a made-up row, and returns why no reply came. Raises BadInput if the judge refuses."""
    try:
        JudgeServer(spec, key).probe()
    except Outage as outage:
        return outage.why
    return None
