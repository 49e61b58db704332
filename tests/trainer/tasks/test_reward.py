"""`task: reward`, and its result as one of GRPO's rewards."""

import json
import re

import pytest
import torch
from datasets import Dataset
from transformers import AutoModelForSequenceClassification
from trl import RewardConfig, RewardTrainer

from tests.fixtures.stock import (
    TRAIN,
    assert_matches_stock,
    assert_same_under_zero3_and_resumed,
    stock_adapter,
    stock_config,
)
from tests.fixtures.training import preferences, start, write_rows
from trainer import variables
from trainer.errors import BadInput
from trainer.local.finished import FinishedRun
from trainer.local.merge import merge
from trainer.model.origin import find_origin, find_reward_model
from trainer.spec import Recipe
from trainer.tasks.reward_model import RewardModel
from tunestack.commands.results import export
from tunestack.results import chat, score

pytestmark = pytest.mark.models

TRL = {"center_rewards_coefficient": 0.05}
PAIRS = preferences(13)


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    data = {
        "train": write_rows(folder / "rows.jsonl", PAIRS),
        "eval": write_rows(folder / "held-out.jsonl", preferences(20)[13:]),
    }
    return {"model": str(quick_model), "task": "reward", "data": data, "train": TRAIN, "trl": TRL}


@pytest.fixture(scope="module")
def runs(recipe, tmp_path_factory):
    folder, compute = tmp_path_factory.mktemp("reward"), {"micro_batch_size": 2}
    return {m: start(folder / m, recipe, method=m, compute=compute).succeeded() for m in ("lora", "full")}


def by_its_card(folder):
    """Runs the card's snippet, and returns the reward that it computes for "Hi" after "Hello"."""
    names = {}
    snippet = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]
    exec(snippet.replace('folder = "."', f'folder = "{folder}"'), names)
    return names["model"](**names["inputs"]).logits.item()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_any_layout_gives_stock_trls_losses(recipe, runs, tmp_path, method):
    model = AutoModelForSequenceClassification.from_pretrained(recipe["model"], num_labels=1)
    torch.nn.init.zeros_(model.score.weight)
    config, adapter = stock_config(RewardConfig, tmp_path, **TRL), stock_adapter(method, task_type="SEQ_CLS")
    stock = RewardTrainer(model, config, None, Dataset.from_list(PAIRS), peft_config=adapter)
    assert_matches_stock(alone := runs[method], stock)
    two = assert_same_under_zero3_and_resumed(alone, recipe | {"method": method}, tmp_path)
    for column in "accuracy", "eval_accuracy":
        assert two.column(column) == pytest.approx(alone.column(column))
    result = alone.json("result.json")
    assert result["eval_accuracy_before"] == 0.5 < 0.8 < result["eval_accuracy_after"]
    test = result["held_out_test"]
    assert (test["by"], test["total"]) == (
        "accuracy",
        pytest.approx(7 * (result["eval_accuracy_after"] - 0.5)),
    )
    assert two.json("result.json")["held_out_test"] == test
    assert "plain path" in alone.output and not re.search("warning|MISSING", alone.output)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_grpo_gets_the_reward_that_the_card_gives(recipe, runs, monkeypatch, method):
    folder = runs[method].folder / "model"
    monkeypatch.setenv(variables.PATHS, json.dumps({"run://judge": str(folder)}))
    judge = RewardModel("run://judge", Recipe(**recipe), "fp32")
    prompts = [[{"role": "user", "content": "Hello"}]] * 3
    answers = [[{"role": "assistant", "content": text}] for text in ("Hi", "red green blue " * 5, "")]
    rewards = judge(prompts=prompts, completions=answers)
    assert rewards[0] == pytest.approx(by_its_card(folder), abs=1e-5) and len(set(rewards)) == 3


def test_grpo_under_zero3_weighs_a_reward_model_and_a_function(recipe, runs, tmp_path):
    (tmp_path / "own.py").write_text("def one(completions, **_): return [1.0] * len(completions)")
    grpo = recipe | {
        "task": "grpo",
        "rewards": ["run://judge", f"{tmp_path}/own.py:one"],
        "data": {"train": recipe["data"]["train"], "max_rows": 2},
        "trl": {"max_completion_length": 4, "num_generations": 4, "reward_weights": [2, 1]},
        "compute": {"sharding": "zero3"},
    }
    paths = {variables.PATHS: json.dumps({"run://judge": str(runs["lora"].folder / "model")})}
    run = start(tmp_path / "run", grpo, 2, paths).succeeded()
    judged = run.column("rewards/judge/mean")
    assert run.column("reward") == pytest.approx([2 * each + 1 for each in judged], abs=1e-5)
    assert min(run.column("grad_norm")) > 0.01


def test_a_language_models_adapter_is_trained_further_and_the_result_merges(recipe, tmp_path):
    data = {"train": recipe["data"]["train"], "columns": {"completion": "chosen"}}
    sft = start(
        tmp_path / "sft", recipe | {"task": "sft", "data": data, "trl": {}, "special_tokens": ["<x>"]}
    ).succeeded()
    run = start(tmp_path / "run", recipe, model=str(sft.folder / "model"), train={"max_steps": 1}).succeeded()
    shared = {key: weight for key, weight in sft.weights.items() if "lm_head" not in key}
    assert run.weights.keys() - sft.weights.keys() == {"base_model.model.score.weight"}
    # The head begins at zero, so no gradient reaches the adapter in the first step.
    torch.testing.assert_close({key: run.weights[key] for key in shared}, shared)
    merge(run.folder / "model", Recipe(**recipe), "fp32", tmp_path / "merged")
    assert by_its_card(tmp_path / "merged") == pytest.approx(by_its_card(run.folder / "model"), abs=1e-6)


def test_what_needs_text_refuses_a_reward_model_and_the_other_way_round(recipe, runs):
    run = FinishedRun.at(runs["lora"].folder)
    for use in (
        lambda: chat.begin(run, False, None, 8, 0),
        lambda: export(str(run.folder.path)),
        lambda: score.plan_scoring(run.folder.path, None, [], None),
        lambda: find_origin(str(run.folder.model), False).for_task(Recipe(**recipe | {"task": "dpo"})),
    ):
        with pytest.raises(BadInput, match="a reward model, which writes no"):
            use()
    with pytest.raises(BadInput, match=r"rewards: .* is no reward model"):
        find_reward_model(recipe["model"], False)
