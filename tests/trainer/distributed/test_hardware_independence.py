"""Ranks, micro-batches, sharding and recomputation leave the losses and the weights as they are."""

import functools

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.fixtures import faults, training
from tests.fixtures.training import assert_same_run, chats, preferences, write_rows
from trainer.distributed.zero import Zero2

pytestmark = pytest.mark.slow
start = functools.partial(training.start, short_samples=True)


@pytest.fixture(scope="module")
def recipes(quick_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")

    def recipe(task, method):
        rows = preferences(16) if task == "dpo" else chats(16)
        return {
            "model": str(quick_model),
            "task": task,
            "method": method,
            # Steps of 5, 5 and 1 rows: no number of ranks here divides them, and the last leaves ranks empty.
            "data": {
                "train": write_rows(folder / f"{task}.jsonl", rows[:11]),
                "eval": write_rows(folder / f"{task}-eval.jsonl", rows[11:]),
            },
            "train": {"epochs": 2, "global_batch_size": 5, "learning_rate": 3e-3, "precision": "fp32"},
        }

    return functools.cache(recipe)


@pytest.fixture(scope="module")
def alone(recipes, tmp_path_factory):
    return functools.cache(
        lambda *kind: start(tmp_path_factory.mktemp("alone") / "run", recipes(*kind)).succeeded()
    )


@pytest.mark.parametrize(
    ("task", "method", "ranks", "compute"),
    [
        ("sft", "lora", 1, {"micro_batch_size": 1, "gradient_checkpointing": True, "attention": "eager"}),
        ("sft", "lora", 2, {"fast_path": False}),
        ("dpo", "full", 1, {"fast_path": False}),
        ("sft", "lora", 3, {"attention": "flash"}),
        ("sft", "lora", 2, {"sharding": "zero2"}),
        ("sft", "lora", 2, {"sharding": "zero3", "gradient_checkpointing": True}),
        ("sft", "full", 2, {"gradient_checkpointing": True}),
        ("sft", "full", 2, {"sharding": "zero2", "micro_batch_size": 1}),
        ("sft", "full", 2, {"sharding": "zero3"}),
        ("sft", "full", 1, {"offload": True, "micro_batch_size": 2}),
        ("sft", "full", 2, {"sharding": "zero3", "offload": True}),
        ("sft", "qlora", 2, {}),
        ("sft", "qlora", 2, {"sharding": "zero2"}),
        ("sft", "lora", 2, {"sharding": "fsdp"}),
        ("sft", "qlora", 2, {"sharding": "fsdp", "gradient_checkpointing": True}),
        ("sft", "full", 2, {"sharding": "fsdp", "micro_batch_size": 1}),
        ("sft", "full", 1, {"sharding": "fsdp", "offload": True}),
        ("dpo", "full", 2, {"sharding": "fsdp", "gradient_checkpointing": True}),
        ("dpo", "qlora", 2, {"sharding": "fsdp", "fast_path": False}),
        ("dpo", "lora", 2, {}),
        ("dpo", "full", 2, {"sharding": "zero3"}),
    ],
    ids=lambda value: "-".join(f"{k}={v}" for k, v in value.items()) if isinstance(value, dict) else None,
)
def test_the_run_equals_that_of_one_process(recipes, alone, tmp_path, task, method, ranks, compute):
    expected = alone(task, method)
    run = start(tmp_path / "run", recipes(task, method), ranks, fault=faults.small_groups, compute=compute)
    assert_same_run(run.succeeded(), expected)
    assert expected.column("eval_loss")[-1] < expected.json("result.json")["eval_loss_before"] - 0.05

    found = run.json("run.json")
    assert found["world_size"] == ranks
    assert all(found[key] == value for key, value in compute.items() if key != "attention")
    held = found["parameters"]["held_by_rank"] / found["parameters"]["total"]
    assert held == pytest.approx(1 / ranks if found["sharding"] in ("fsdp", "zero3") else 1, abs=0.01)
    if method == "full":
        _, loading = AutoModelForCausalLM.from_pretrained(run.folder / "model", output_loading_info=True)
        assert not any(loading.values())


@pytest.mark.parametrize(("task", "recompute"), [("sft", True), ("dpo", False)])
def test_so_does_one_whose_weights_are_gathered_for_every_use(recipes, alone, tmp_path, task, recompute):
    """As a large model's are. ZeRO-3 would keep all of a tiny one's at hand."""
    compute = {"sharding": "zero3", "gradient_checkpointing": recompute}
    run = start(
        tmp_path / "run", recipes(task, "lora"), 2, fault=faults.keep_nothing_gathered, compute=compute
    )
    assert_same_run(run.succeeded(), alone(task, "lora"))


def test_so_does_one_that_recomputes_only_some_layers(recipes, alone, tmp_path):
    run = start(tmp_path / "run", recipes("sft", "lora"), fault=faults.recompute_one_layer).succeeded()
    assert_same_run(run, alone("sft", "lora"))
    assert "recomputed layer 0" in run.output and "recomputed layer 1" not in run.output


def test_zero_2_gets_no_group_that_bitsandbytes_could_not_count(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    parameters = [torch.nn.Parameter(torch.empty(2**28, device="meta")) for _ in range(30)]
    optimizer = torch.optim.AdamW([{"params": parameters, "weight_decay": 0.5}])
    Zero2().regroup(optimizer)
    assert [(len(group["params"]), group["weight_decay"]) for group in optimizer.param_groups] == [
        (15, 0.5)
    ] * 2


def test_each_step_logs_its_share_of_the_matrix_rate_and_its_peak_memory(alone):
    run = alone("sft", "lora")
    assert len(run.column("mfu")) == len(run.column("peak_memory")) == len(run.metrics)
    assert 0 < max(run.column("mfu")) < 1 and 2**27 < min(run.column("peak_memory")) < 2**33


@pytest.mark.parametrize(
    ("method", "sharding"),
    [("lora", "ddp"), ("full", "ddp"), ("lora", "zero2"), ("full", "zero3"), ("full", "fsdp")],
)
def test_bf16_stays_close_to_fp32(recipes, alone, tmp_path, method, sharding):
    changes = {"train": {"precision": "bf16"}, "compute": {"sharding": sharding}}
    run = start(
        tmp_path / "run", recipes("sft", method), 1 if sharding == "ddp" else 2, **changes
    ).succeeded()
    expected = alone("sft", method).column("loss")
    assert run.column("loss") == pytest.approx(expected, abs=0.1)
    assert run.column("loss") != pytest.approx(expected, abs=1e-4)
    if method == "full":
        assert run.json("model/config.json")["dtype"] == "bfloat16"
