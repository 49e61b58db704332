"""What `down` notes on an existing cluster about each way in which a run can be over."""

from unittest.mock import Mock

import pytest

from stacks.lifecycle import endings
from trainer.supervisor.objects import REVISION, RUN_ID
from trainer.supervisor.usage import Usage

CAUSE = '{"attempt": 2, "reason": "time", "message": "used up"}'


@pytest.mark.parametrize(
    ("phase", "ended_attempt", "notes"),
    [
        ("active", None, None),
        ("finished", None, {"x-1": "3"}),
        ("failed", None, {"x-1": "2", "x-1.failed": "2"}),
        (None, None, {"x-1": "2"}),
        (None, 1, {"x-1": "2"}),
        (None, 2, {"x-1": "2", "x-1.failed": "2", "x-1.ended": CAUSE}),
    ],
)
def test_the_notes(monkeypatch, phase, ended_attempt, notes):
    release = Mock(values={"manifests": f'"{RUN_ID}": "x/1"\n"{REVISION}": "abc-2"\n'})
    monkeypatch.setattr(endings, "releases_in", lambda *_: {"x-1": release})
    used = Usage("uid", "x/1", ended_attempt, reason="time", message="used up")
    cluster = Mock(
        target=Mock(on_gke=False),
        workloads=lambda: {"x-1": phase} if phase else {},
        usages=lambda: {"x-1": used} if ended_attempt else {},
        deployed_attempt=lambda _: 3,
    )
    endings.note_ended(cluster)
    assert [call.args[-1] for call in cluster.merge.call_args_list] == ([notes] if notes else [])
