"""`model: run://NAME`: the child's id, and what is refused."""

import pytest

from stacks.workloads import checks, keys
from stacks.workspace import Workspace
from tests.fixtures.workspace import DEV
from trainer.errors import BadInput

HELD_OUT = {"train": "data/rows.jsonl", "eval_fraction": 0.1}
SWEEP = {"data": HELD_OUT, "sweep": {"train.seed": [1, 2]}}
DEPLOYED = {"environments": ["dev"], "compute": {"pool": "cpu"}}


@pytest.fixture
def child(workspace):
    """Writes the parent `sft` with these keys, and returns the id of its child `x`."""
    workspace.experiment(model="run://sft")

    def id_with(**parent):
        workspace.experiment("sft", **parent)
        return workspace.load().id

    return id_with


def test_an_edit_that_changes_the_parents_id_changes_every_descendants(workspace, child):
    workspace.experiment("last", model="run://x", sweep={"train.seed": [1, 2]})

    def ids(**parent):
        return {child(**parent), *(run.id for run in Workspace(workspace.root).experiment("last"))}

    assert len(ids() | ids(train={"seed": 7})) == 6
    assert ids() == ids(compute={"nodes": 2}, checkpoint={"every_steps": 5})


def test_a_run_named_with_its_hash_has_no_parent_and_keeps_its_id(workspace):
    workspace.experiment(model="run://sft/0123abcd")
    run = workspace.load()
    assert (run.parent, run.id) == (None, "x/b881ff3394")


def test_a_sweeps_ranking_and_all_that_decides_it_count_in_the_id(workspace, child):
    workspace.write("scores.py", "def mine(completions, **_): ...")
    rankings = [
        {},
        {"scores": ["exact_match"]},
        {"scores": ["contains"]},
        {"scores": ["contains"], "max_rows": 5},
        {"scores": ["contains"], "max_new_tokens": 5},
        {"scores": ["scores.py:mine"]},
    ]
    ids = [child(**SWEEP, eval=each) for each in rankings]
    workspace.write("scores.py", "def mine(completions, **_): return []")
    assert len({*ids, child(**SWEEP, eval=rankings[-1])}) == 7
    assert child(**SWEEP, eval={"scores": ["exact_match", "scores.py:mine"]}) == ids[1]
    assert child(data=HELD_OUT, sweep={"train.seed": [2, 1]}) == ids[0]
    assert child(data=HELD_OUT, eval={"scores": ["contains"]}) == child(data=HELD_OUT)


def test_the_review_can_say_that_the_parent_has_changed(workspace, child):
    child()
    before = keys.decode(keys.encode(workspace.load()))
    child(train={"seed": 7})
    after = keys.decode(keys.encode(workspace.load()))
    assert [key for key in after if after[key] != before[key]] == ["parent.runs"]


@pytest.mark.parametrize(
    ("parent", "own", "message"),
    [
        ({}, {"model": "run://stf"}, "there is no experiment 'stf'; did you mean 'sft'?"),
        ({}, {"model": "run://x"}, "makes a cycle, x -> x;"),
        ({"model": "run://x"}, {}, "makes a cycle, x -> sft -> x;"),
        ({}, {"model": "org/model", "accept_worse": True}, "accept_worse: has an effect only with a run://"),
        ({"train": {"epoch": 1}}, {}, "experiments/sft.yaml"),
        ({"sweep": SWEEP["sweep"]}, {}, "the sweep sft has no held-out rows"),
        (SWEEP | {"script": "program.py"}, {}, "the sweep sft runs a script"),
        (SWEEP | {"sweep": {"eval": [{"best": "loss"}, {"best": "json"}]}}, {}, "ranked in different ways"),
        (SWEEP | {"sweep": {"data.max_rows": [10, 20]}}, {}, "held-out rows differ by data.max_rows"),
        ({}, DEPLOYED, "its parent sft isn't deployed in dev; add dev to its `environments`"),
        (DEPLOYED | {"compute": {"storage": "nfs"}}, DEPLOYED, "compute.storage: must be nfs"),
    ],
)
def test_a_parent_that_cannot_be_followed_is_refused(workspace, parent, own, message):
    workspace.write("program.py", "pass")
    workspace.experiment("sft", **parent)
    workspace.experiment(**{"model": "run://sft", "compute": {"pool": "cpu"}} | own)
    (problem,) = workspace.problems(env="dev")
    assert message in problem
    with pytest.raises(BadInput) as raised:
        Workspace.load(workspace.root)
    assert message.partition(",")[0] in str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["s{:03}".format, lambda n: f"s{999 - n}"], ids=["first to last", "last to first"]
)
def test_a_pipeline_that_is_too_long_is_refused_with_the_cause(workspace, name):
    for stage in range(300):
        workspace.experiment(name(stage), **({"model": f"run://{name(stage - 1)}"} if stage else {}))
    (longest,) = Workspace(workspace.root).experiment(name(99))
    assert len(longest.ancestors) == 99 and longest.id
    with pytest.raises(BadInput, match="model: makes a pipeline of over 100 experiments") as raised:
        Workspace.load(workspace.root)
    assert len(raised.value.problems) < 4


def test_a_child_needs_the_supervisor(workspace):
    workspace.write("environments/dev.yaml", DEV | {"supervisor": {"enabled": False}})
    workspace.experiment("sft", **DEPLOYED)
    workspace.experiment(model="run://sft", **DEPLOYED)
    assert "dev has no supervisor" in workspace.problems(env="dev")[0]


def test_a_hash_that_nothing_produces_is_flagged(workspace):
    def flagged(model):
        workspace.experiment(model=model, **DEPLOYED)
        return list(checks.unproduced(workspace.target(), Workspace(workspace.root).runs("dev")))

    workspace.experiment("sft", **DEPLOYED)
    assert not flagged("run://sft") and not flagged(f"run://{workspace.load(name='sft').id}")
    assert "nothing in dev produces run://sft/0123" in flagged("run://sft/0123")[0].message


def test_a_parent_and_its_child_cannot_deadlock(workspace):
    def deadlocks(model):
        workspace.experiment(model=model, **both)
        return list(checks.deadlocks(workspace.target(), Workspace(workspace.root).runs("dev")))

    workspace.write("environments/dev.yaml", DEV | {"operators": []})
    both = {"environments": ["dev"], "compute": {"pool": "l4", "nodes": 4}}
    workspace.experiment("sft", **both)
    assert deadlocks("org/model") and not deadlocks("run://sft")
