"""`rewards: [run://NAME]`: the id, the wait, the paths, and what is refused."""

import json

import pytest

from tests.fixtures.workspace import pod_specs
from trainer import variables
from trainer.supervisor import objects
from tunestack.local.paths import local_paths, run_folder

CPU = {"environments": ["dev"], "compute": {"pool": "cpu"}}


def test_the_reward_models_run_counts_in_the_id(workspace):
    workspace.experiment(task="grpo", rewards=["run://judge"])

    def id_with(**keys):
        workspace.experiment("judge", task="reward", **keys)
        return workspace.load().id

    assert id_with() == id_with(compute={"nodes": 2}) != id_with(train={"seed": 7})


def test_a_run_waits_for_its_model_and_its_reward_model_and_finds_both(workspace):
    workspace.write("base/config.json", "{}")
    workspace.experiment("sft", **CPU)
    workspace.experiment("judge", task="reward", model="base", **CPU)
    workspace.experiment(task="grpo", model="run://sft", rewards=["run://judge"], **CPU)
    run, held = workspace.load(), workspace.render()[-1]
    sft, judge = run.ancestors
    assert [each.run for each in objects.awaited(held)] == [sft.id, judge.id] and run.roots == [sft]
    (container,) = next(iter(pod_specs(held)))["containers"]
    paths = json.loads(next(each["value"] for each in container["env"] if each["name"] == variables.PATHS))
    assert paths["run://judge"].endswith(f"{judge.id}/model") and paths["run://sft"].endswith(
        f"{sft.id}/model"
    )
    assert "base" in paths  # which the reward model's adapter names

    (run_folder(sft) / "model").mkdir(parents=True)
    (run_folder(sft) / "result.json").write_text("{}")
    assert "run://judge" not in local_paths(run, to_train=False)
    (run_folder(judge) / "model").mkdir(parents=True)
    assert local_paths(run)["run://judge"] == str(run_folder(judge) / "model")


@pytest.mark.parametrize(
    ("judge", "own", "message"),
    [
        ({"task": "dpo"}, {}, "rewards: judge trains no reward model"),
        ({"sweep": {"train.seed": [1, 2]}}, {}, "rewards: judge is a sweep; name one of its runs"),
        ({}, {"rewards": ["run://jugde"]}, "rewards: there is no experiment 'jugde'; did you mean 'judge'?"),
        ({}, {"rewards": ["run://judge/last"]}, "must have the form run://NAME or run://NAME/HASH"),
        ({}, {"model": "run://judge"}, "model: judge trains a reward model, which writes no text"),
        ({}, CPU, "rewards: its parent judge isn't deployed in dev"),
    ],
)
def test_a_reward_model_that_cannot_be_used_is_refused(workspace, judge, own, message):
    workspace.experiment("judge", **{"task": "reward"} | judge)
    workspace.experiment(**{"task": "grpo", "rewards": ["run://judge"]} | own)
    (problem,) = workspace.problems()
    assert message in problem
