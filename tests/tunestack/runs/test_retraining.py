"""The ids here are the ones that 9696ac1 gives."""

import json

import pytest

from stacks.cloud.errors import CloudError
from stacks.workspace import Workspace
from trainer.errors import BadInput
from tunestack.runs import retraining
from tunestack.runs.retraining import former_run, refuse_retraining

PLAIN, TWO_EPOCHS, CHILD = "x/afde9e05cb", "x/94f4bea425", "child/6a3f6ae2e4"
SCRIPT = {"script": "program.py", "model": None, "data": None}


@pytest.mark.parametrize(
    ("keys", "former", "changes"),
    [
        ({}, PLAIN, False),
        ({"train": {"epochs": 1}}, PLAIN, True),
        ({"train": {"epochs": 2, "global_batch_size": 16, "max_length": 1024}}, TWO_EPOCHS, True),
        ({"train": {"epochs": 1, "max_steps": 5}}, "x/3a54238d5e", False),
        ({"train": {"learning_rate": 2e-4}}, PLAIN, True),
        ({"train": {"learning_rate": 2e-5}}, "x/a4016c767f", False),
        ({"train": {"learning_rate": 2e-5}, "method": "full"}, "x/c38f5c566e", True),
        ({"train": {"learning_rate": 5e-6}, "task": "dpo"}, "x/911f671992", True),
        ({"train": {"learning_rate": 2e-4, "epochs": 1}, **SCRIPT}, "x/dad4645e20", True),
    ],
)
def test_only_a_stated_default_changes_an_id_and_the_former_one_is_known(workspace, keys, former, changes):
    workspace.write("program.py", "print(1)")
    workspace.experiment(**keys)
    run = workspace.load()
    assert (former_run(run).id, run.id != former) == (former, changes)


def test_a_reward_models_stated_default_changes_the_run_that_it_judges(workspace):
    workspace.experiment(task="reward", train={"learning_rate": 1e-4})
    workspace.experiment("judged", task="grpo", rewards=["run://x"])
    run = workspace.load(name="judged")
    assert former_run(run).id == "judged/0087e9e8c5" != run.id


def refusals(workspace, deployed=()):
    try:
        refuse_retraining(workspace.target(), Workspace(workspace.root).runs(), deployed)
    except BadInput as error:
        *lines, last = str(error).splitlines()
        assert "--retrain" in last
        return [line.partition("to keep it, ")[2] for line in lines]
    return []


def test_a_run_that_is_deployed_or_stored_under_its_former_id_alone_is_refused(google, workspace):
    workspace.experiment(train={"epochs": 1, "max_length": 1024})
    workspace.experiment("child", model="run://x")
    fix, new = "remove train.epochs from x and remove train.max_length from x", workspace.load().id
    assert not refusals(workspace)  # There is no bucket yet.
    assert refusals(workspace, {PLAIN, CHILD}) == [fix, fix]

    bucket = workspace.target().bucket
    google.resources[f"storage/b/{bucket}"] = {}
    google.objects[bucket, f"runs/{PLAIN}/run.json"] = b'{"format": 1}'
    assert refusals(workspace) == [fix]
    assert not refusals(workspace, {new})
    google.objects[bucket, f"runs/{new}/run.json"] = b'{"format": 2}'
    assert not refusals(workspace)


@pytest.mark.parametrize(("chosen", "refused"), [(1, 2), (3, 0)])
def test_stating_another_value_than_a_run_chose_is_an_ordinary_edit(google, workspace, chosen, refused):
    workspace.experiment(train={"epochs": 1})
    workspace.experiment("child", model="run://x")
    bucket = workspace.target().bucket
    google.resources[f"storage/b/{bucket}"] = {}
    description = {"format": 2, "chosen": {"epochs": chosen}}
    google.objects[bucket, f"runs/{PLAIN}/run.json"] = json.dumps(description).encode()
    assert len(refusals(workspace, {PLAIN, CHILD})) == refused


def test_a_sweep_keeps_its_run_with_null_and_may_have_both(google, workspace):
    workspace.experiment(sweep={"train.epochs": [1, 2]})
    assert refusals(workspace, {PLAIN, TWO_EPOCHS}) == ["write null for 1 in x's sweep of train.epochs"]
    workspace.experiment(sweep={"train.epochs": [None, 1, 2]})
    assert not refusals(workspace, {PLAIN, TWO_EPOCHS})


def test_storage_that_cannot_be_read_stops_only_a_run_whose_id_has_changed(workspace, monkeypatch):
    def unreadable(*_):
        raise CloudError("can't open the claim")

    monkeypatch.setattr(retraining, "_stored", unreadable)
    workspace.experiment(train={"epochs": 2})
    assert not refusals(workspace)
    workspace.experiment(train={"epochs": 1})
    assert refusals(workspace, {PLAIN}) == ["remove train.epochs from x"]
    with pytest.raises(CloudError, match=r"can't open the claim.*--retrain"):
        refusals(workspace)
