"""What the supervisor decides for a child, from what the cluster knows of its parent's runs."""

import pytest

from trainer.supervisor.objects import AwaitedRun
from trainer.supervisor.parents import REPLACEMENT_SECONDS, RunOutcomes, follow, refuse_worse
from trainer.supervisor.usage import Usage

SWEEP = [AwaitedRun("sft/a", "a", 2), AwaitedRun("sft/b", "b", 2)]


def known(active="", finished="", failures=None, notes=None):
    return RunOutcomes(set(active), set(finished), failures or {}, notes or {})


CASES = {
    "one run is still active": ([known("b", "a")], "waits"),
    "all have finished": ([known("ab"), known(finished="ab")], "released"),
    "they finished before a down": ([known()], "released"),
    "one finished and was cleaned up": ([known("ab"), known("b", "a"), known(finished="b")], "released"),
    "one has failed": ([known("a", failures={"b": "no memory"})], "sft/b failed (no memory)"),
    "one was stopped": ([known("a", notes={"b.stopped": "2"})], "sft/b was stopped"),
    "one failed before a down": ([known(notes={"a.failed": "2"})], "sft/a had failed before"),
    "an earlier attempt was stopped": ([known(notes={"a.stopped": "1"})], "released"),
    "a stopped one is active again": ([known("a", notes={"a.stopped": "2"})], "waits"),
    "one is being replaced": ([known("ab"), known(finished="a")], "waits"),
    "one stays away": ([known("ab"), known("a"), known("a")], "sft/b was deleted"),
}


@pytest.mark.parametrize(("passes", "expected"), CASES.values(), ids=CASES)
def test_a_child_waits_starts_or_ends(passes, expected):
    child = Usage("uid", "dpo/c", 1)
    for number, outcomes in enumerate(passes):
        follow(child, SWEEP, outcomes, number * REPLACEMENT_SECONDS * 0.6)
    assert expected in (child.message or ("waits" if child.active_parents else "released"))


@pytest.mark.parametrize(
    ("passes", "expected"),
    [(["a"], ""), (["a", "b"], "every run of its parent sft is worse"), (["r"], "its parent rm/r is worse")],
    ids=["another run may be the best", "the first one's pod is gone by then", "a reward model"],
)
def test_a_child_ends_once_all_runs_of_one_parent_are_worse(passes, expected):
    child = Usage("uid", "dpo/c", 1)
    for worse in passes:
        refuse_worse(child, [*SWEEP, AwaitedRun("rm/r", "r", 1)], RunOutcomes(set(), set(), {}, {}, {worse}))
    assert child.message.partition(" than")[0] == expected
