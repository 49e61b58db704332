from functools import partial

import pytest
from datasets import Dataset
from trl import KTOConfig, KTOTrainer

from tests.fixtures import faults
from tests.fixtures.stock import (
    TRAIN,
    assert_matches_stock,
    assert_same_under_zero3_and_resumed,
    stock_adapter,
    stock_config,
)
from tests.fixtures.training import preferences, start, write_rows

TRL = {"undesirable_weight": 1.5, "beta": 0.05}


@pytest.fixture(scope="module")
def marked():
    """Mostly good answers of the same words, which raises the KL term above its floor of 0."""
    return Dataset.from_list(
        [
            {
                "prompt": pair["prompt"],
                "completion": pair["chosen" if n % 4 else "rejected"],
                "label": n % 4 > 0,
            }
            for n, pair in enumerate(preferences(13))
        ]
    )


@pytest.fixture(scope="module")
def recipe(quick_model, marked, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kto")
    data = {
        "train": write_rows(folder / "rows.jsonl", marked.shuffle(seed=0)),  # as TRL does, once
        "eval": write_rows(folder / "held-out.jsonl", preferences(20)[17:]),
    }
    return {"model": str(quick_model), "task": "kto", "data": data, "train": TRAIN, "trl": TRL}


@pytest.mark.parametrize(
    "method", [pytest.param("lora", marks=pytest.mark.slow), pytest.param("full", marks=pytest.mark.models)]
)
def test_any_layout_gives_stock_trls_losses(recipe, marked, tmp_path, method):
    recipe = recipe | {"method": method}
    alone = start(tmp_path / "alone", recipe, compute={"micro_batch_size": 2}).succeeded()
    assert max(alone.column("kl")) > 0.5 and "3 answers marked good, 3 bad" in alone.output
    assert not any("idea" in sample["reference"] for sample in alone.json("result.json")["samples"])
    result = alone.json("result.json")
    test, gain = result["held_out_test"], result["eval_loss_before"] - result["eval_loss_after"]
    assert (test["rows"], test["total"]) == (3, pytest.approx(6 * gain, abs=1e-5))  # two rows to a prompt
    config, adapter = stock_config(KTOConfig, tmp_path, **TRL), stock_adapter(method)
    assert_matches_stock(alone, KTOTrainer(recipe["model"], None, config, None, marked, peft_config=adapter))
    assert_same_under_zero3_and_resumed(alone, recipe, tmp_path)


@pytest.mark.slow
def test_zero_does_not_round_the_kl_term_to_16_bits(recipe, tmp_path):
    keys = {"train": {"max_steps": 1, "precision": "bf16"}, "compute": {"sharding": "zero2"}}
    fault = partial(faults.show_types_of, "kl")
    said = start(tmp_path / "run", recipe, fault=fault, **keys).succeeded().output
    assert {line for line in said.splitlines() if "the loss gets" in line} == {"the loss gets torch.float32"}
