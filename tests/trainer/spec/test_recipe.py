import dataclasses

import pytest
from pydantic import ValidationError

from trainer.spec import Recipe
from trainer.spec.trl import ACCEPTED, SET_BY

GRPO = {"task": "grpo", "rewards": ["rewards.py:correct"]}


def recipe(**keys):
    return Recipe.model_validate({"model": "org/name", "data": {"train": "rows.jsonl"}, **keys})


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"task": "grpo"}, "rewards: task: grpo needs reward functions"),
        ({"rewards": "rewards.py:correct"}, "rewards: has no effect with task: sft"),
        ({"method": "qlora", "compute": {"sharding": "zero3"}}, "compute.sharding: zero3 can't shard"),
        ({"compute": {"sharding": "ddp", "offload": True}}, "compute.offload: needs sharding"),
        ({"trl": {"learning_rate": 1}}, "can't be set here; remove it, and use `train.learning_rate`"),
        ({"trl": {"packing": True}}, "trl.packing: can't be set: tunestack packs rows itself"),
        ({"trl": {"output_dir": "x"}}, "writes all results to the run folder"),
        ({"trl": {"load_best_model_at_end": True}}, "#trl-arguments lists those that are); remove it"),
        ({"trl": {"weight_decy": 1}}, "did you mean 'weight_decay'?"),
        ({"trl": {"beta": 1}}, "trl.beta: isn't supported with task: sft"),
        ({"trl": {"weight_decay": "much"}}, "trl.weight_decay: Input should be a valid number"),
        ({"trl": {"report_to": "comet"}}, "'tensorboard', 'wandb' or 'mlflow'"),
        ({"task": "dpo", "trl": {"loss_type": "aot"}}, "trl.loss_type: Input should be"),
        ({"task": "dpo", "trl": {"loss_type": ["sigmoid", "sft"]}}, "set compute.micro_batch_size: 1"),
        ({**GRPO, "trl": {"reward_weights": [1, 2]}}, "one weight for each of rewards.py:correct"),
        ({"trl": {"lr_scheduler_kwargs": {"min_lr": 1}}}, "trl.lr_scheduler_kwargs"),
    ],
)
def test_keys_that_do_not_go_together(keys, problem):
    (found,) = recipe(**keys).problems()
    assert problem in str(found)


def test_a_reward_names_a_file_and_a_function():
    assert ("rewards", "rewards.py") in recipe(**GRPO).locations()
    with pytest.raises(ValidationError, match=r"FILE\.py:FUNCTION"):
        recipe(task="grpo", rewards=["rewards.correct"])


@pytest.mark.parametrize(
    "keys",
    [
        {"trl": {"report_to": "wandb", "run_name": "first"}},
        {"trust_remote_code": True, "compute": {"sharding": "zero3"}, "checkpoint": {"keep": 5}},
        {"train": {"schedule": "cosine"}, "lora": {"targets": "all-linear"}},
    ],
)
def test_keys_that_leave_the_result_alone_leave_the_id_alone(keys):
    assert recipe(**keys).result_keys() == recipe().result_keys()


@pytest.mark.parametrize("keys", [{"trl": {"weight_decay": 0.1}}, {"task": "dpo"}, {"method": "qlora"}])
def test_keys_that_decide_the_result_change_the_id(keys):
    assert recipe(**keys).result_keys() != recipe().result_keys()


@pytest.mark.slow
def test_the_listed_arguments_are_those_of_the_installed_trl():
    import trl

    names = {"reward": "Reward"}
    fields = {
        task: {
            field.name for field in dataclasses.fields(getattr(trl, f"{names.get(task, task.upper())}Config"))
        }
        for task in ACCEPTED
    }
    for task, accepted in ACCEPTED.items():
        assert accepted.keys() <= fields[task] - SET_BY.keys()
    assert SET_BY.keys() <= set().union(*fields.values())
