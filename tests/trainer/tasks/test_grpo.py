from functools import partial

import pytest

from tests.fixtures import faults
from tests.fixtures.training import assert_same_run, start, write_rows
from trainer.errors import BadInput
from trainer.inference.scoring.user_functions import load_rewards

REWARDS = """
def letters(completions, letter, **kwargs):
    for (turn,) in completions:
        assert turn["text"] in turn["content"] and (turn["reasoning_content"], turn["tool_calls"]) == ("", [])
    return [min(1, turns[0]["content"].count(wanted) / 4) for turns, wanted in zip(completions, letter)]

def closed(completions):
    return [0] * len(completions)
"""

# The trainer imports this with the rewards. A completion then follows from the greedy one and its place.
FIXED_DRAWS = """
import random
from trainer.inference.sampling.sampler import Sampler

def draw(*arguments, greedy=Sampler.sample):
    draws = [random.Random(sum(tokens) * 4 + place % 4) for place, tokens in enumerate(greedy(*arguments))]
    return [each.choices(range(270, 320), k=each.randint(1, 6)) for each in draws]

Sampler.sample = draw
"""


@pytest.fixture(scope="module")
def rewards(tmp_path_factory):
    file = tmp_path_factory.mktemp("rewards") / "rewards.py"
    file.write_text(REWARDS, encoding="utf-8-sig", newline="\r\n")
    return file


@pytest.fixture(scope="module")
def recipe(quick_model, rewards):
    rows = [{"prompt": f"Describe thing {'very ' * (row % 3)}{row}.", "letter": "e"} for row in range(10)]
    return {
        "model": str(quick_model),
        "task": "grpo",
        "rewards": [f"{rewards}:letters"],
        "data": {"train": write_rows(rewards.with_name("prompts.jsonl"), rows), "eval_fraction": 0.3},
        "train": {"global_batch_size": 3, "learning_rate": 1e-2, "precision": "fp32"},
        "eval": {"every_steps": 100},
        "trl": {"max_completion_length": 6, "num_generations": 4},
    }


@pytest.mark.slow
def test_a_simple_reward_rises(recipe, tmp_path):
    run = start(tmp_path / "run", recipe, train={"max_steps": 30}, trl={"num_generations": 8}).succeeded()
    result = run.json("result.json")
    assert result["eval_reward_after"] > result["eval_reward_before"] + 0.3
    test, gain = result["held_out_test"], result["eval_reward_after"] - result["eval_reward_before"]
    assert (test["by"], test["better"]) == ("reward", test["rows"])
    assert test["total"] == pytest.approx(gain * test["rows"] * 8)
    assert sum(run.column("reward")[-5:]) > sum(run.column("reward")[:5]) + 1.5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "sharding", "loss"),
    [("lora", "ddp", "dapo"), ("full", "zero3", "grpo"), ("full", "fsdp", "dapo")],
)
def test_two_ranks_equal_one_given_the_same_draws(recipe, rewards, tmp_path, method, sharding, loss):
    fixed = rewards.with_name("fixed.py")
    fixed.write_text(FIXED_DRAWS + REWARDS)
    recipe = recipe | {"method": method, "rewards": [f"{fixed}:letters"]}
    trl = {"beta": 0.1, "loss_type": loss, "generation_kwargs": {"do_sample": False}}
    alone = start(tmp_path / "alone", recipe, trl=trl).succeeded()
    compute = {"sharding": sharding, "micro_batch_size": 3}
    two = start(tmp_path / "two", recipe, 2, trl=trl, compute=compute).succeeded()
    assert_same_run(two, alone)
    assert two.column("reward") + two.column("eval_reward") == pytest.approx(
        alone.column("reward") + alone.column("eval_reward")
    )
    assert min(alone.column("grad_norm")) > 0.01


@pytest.mark.slow
def test_trl_samples_from_fsdps_shards_what_ours_does_from_the_whole_model(recipe, tmp_path):
    recipe = recipe | {"method": "qlora", "trl": recipe["trl"] | {"generation_kwargs": {"do_sample": False}}}
    alone = start(tmp_path / "alone", recipe, train={"max_steps": 1}).succeeded()
    sharded = {"compute": {"sharding": "fsdp"}, "trl": {"ds3_gather_for_generation": False}}
    two = start(tmp_path / "two", recipe, 2, train={"max_steps": 1}, **sharded).succeeded()
    assert "sampling with TRL's sampler" in two.output and "sampling with TRL's" not in alone.output
    for column in "reward", "eval_reward", "tokens":
        assert two.column(column) == pytest.approx(alone.column(column))


@pytest.mark.slow
def test_trl_samples_what_our_sampler_does_not_cover(recipe, tmp_path):
    kept = {"min_new_tokens": 6, "sequence_bias": [[[2], 50.0]]}  # the end of a turn would come at once
    run = start(tmp_path / "run", recipe, train={"max_steps": 1}, trl={"generation_kwargs": kept}).succeeded()
    assert (
        "sampling with TRL's sampler, which is slower: ours has no min_new_tokens, sequence_bias"
        in run.output
    )
    assert run.column("completions/min_length") == [6]


def test_all_wrong_reward_functions_are_named(rewards):
    with pytest.raises(BadInput) as refusal:
        load_rewards([f"{rewards}:leters", f"{rewards}:letters", f"{rewards}:closed"])
    first, second = map(str, refusal.value.problems)
    assert "did you mean 'letters'?" in first
    assert "def closed(completions, **kwargs)" in second


def test_a_reward_file_that_does_not_import_is_bad_input(tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_package\n")
    with pytest.raises(BadInput, match=r"broken\.py: rewards: can't be imported.*no_such_package"):
        load_rewards([f"{tmp_path}/broken.py:reward"])


@pytest.mark.slow
def test_zero_does_not_round_the_advantages_to_16_bits(recipe, tmp_path):
    keys = {"train": {"max_steps": 1, "precision": "bf16"}, "compute": {"sharding": "zero2"}}
    fault = partial(faults.show_types_of, "advantages", "ref_per_token_logps")
    said = start(tmp_path / "run", recipe, fault=fault, trl={"beta": 0.1}, **keys).succeeded().output
    assert {line for line in said.splitlines() if "the loss gets" in line} == {
        "the loss gets torch.float32 torch.float32"
    }
