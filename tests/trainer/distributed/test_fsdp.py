"""What is particular to FSDP: nodes, what each rank holds, loading in shards, fp16 and generating."""

import functools
import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.fixtures import training
from tests.fixtures.architectures import save_family
from tests.fixtures.training import as_if_killed, assert_same_run, chats, write_rows
from trainer import variables

pytestmark = pytest.mark.slow
start = functools.partial(training.start, short_samples=True)
FSDP = {"sharding": "fsdp"}


@pytest.fixture(scope="module")
def recipe(make_model, tmp_path_factory):
    """Untied embeddings are gathered on their own."""
    folder, rows = tmp_path_factory.mktemp("data"), chats(14)
    return {
        "model": str(make_model("llama", tie_word_embeddings=False)),
        "data": {
            "train": write_rows(folder / "train.jsonl", rows[:11]),
            "eval": write_rows(folder / "eval.jsonl", rows[11:]),
        },
        # Steps of 9 and 2 rows: the first has several micro-batches, and the second leaves ranks empty.
        "train": {"epochs": 2, "global_batch_size": 9, "learning_rate": 3e-3, "precision": "fp32"},
        "checkpoint": {"every_steps": 2},
    }


def stored_bytes(tensors):
    storages = (getattr(each, "_local_tensor", each).untyped_storage() for each in tensors)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def tell_holdings():
    """Prints the bytes in this rank's layers once they are loaded, and in all its tensors after a step."""
    from trainer.distributed.sharding import decoder_layers
    from trainer.tasks import assembly
    from trainer.train.loop import TrainingLoop

    held = {}

    def load(*arguments, own=assembly.load_for_training):
        from trainer.distributed.fsdp import _KEPT_ROWS

        model, adapter = own(*arguments)
        weights = [each for layer in decoder_layers(model) for each in layer.parameters()]
        weights = [each for each in weights if len(getattr(each, "ds_shape", each.shape)) > 1]
        kept = [getattr(each, "ds_tensor", _KEPT_ROWS.get(each, each)) for each in weights]
        held["loaded"] = stored_bytes([*weights, *kept])
        return model, adapter

    def on_step_end(loop, *arguments, own=TrainingLoop.on_step_end, **named):
        states = loop.task.strategy.adamw(loop.task.optimizer.optimizer).state.values()
        held["weights"] = stored_bytes(loop.task.model.parameters())
        held["moments"] = stored_bytes(state["exp_avg"] for state in states)
        print(f"\nholds {json.dumps(held)}", flush=True)
        own(loop, *arguments, **named)

    assembly.load_for_training, TrainingLoop.on_step_end = load, on_step_end


def holdings(run):
    lines = ([line for line in log.read_text().splitlines() if line.startswith("holds ")] for log in run.logs)
    return [json.loads(own[-1].removeprefix("holds ")) for own in lines]


def on_two_nodes():
    node, local_rank = divmod(int(os.environ["RANK"]), 2)
    scratch = Path(os.environ[variables.SCRATCH], f"node-{node}")
    scratch.mkdir(exist_ok=True)
    os.environ.update(
        {"LOCAL_WORLD_SIZE": "2", "LOCAL_RANK": str(local_rank), variables.SCRATCH: str(scratch)}
    )
    tell_holdings()


@pytest.fixture(scope="module")
def alone(recipe, tmp_path_factory):
    def run(method):
        folder = tmp_path_factory.mktemp("alone") / "run"
        return start(folder, recipe, method=method, fault=tell_holdings).succeeded()

    return functools.cache(run)


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_two_nodes_each_hold_all_shards_and_train_as_one_process_does(recipe, alone, tmp_path, method):
    compute = FSDP | {"micro_batch_size": 1}
    run = start(tmp_path / "run", recipe, 4, method=method, compute=compute, fault=on_two_nodes).succeeded()
    assert_same_run(run, alone(method))
    assert run.json("run.json")["replicas"] == 2 and "fsdp within each node" in run.output
    (whole,) = holdings(alone(method))
    half = {what: pytest.approx(size / 2, rel=0.02) for what, size in whole.items()}
    assert holdings(run) == [half] * 4
    saved = {file.name for file in run.folder.glob("checkpoints/step-2/weights-*")}
    assert saved == {"weights-0.safetensors", "weights-1.safetensors"}
    if method == "full":
        resumed = start(as_if_killed(run, tmp_path / "resumed", 2), recipe, method=method).succeeded()
        assert "resuming after step 2" in resumed.output
        assert_same_run(resumed, alone(method))


def test_dora_and_a_merge_read_weights_that_are_loaded_in_shards(recipe, tmp_path):
    recipe = recipe | {"train": recipe["train"] | {"epochs": 1}}
    keys = {"lora": {"dora": True, "modules_to_save": ["o_proj"]}, "special_tokens": ["<new>"]}
    first = start(tmp_path / "first", recipe, **keys).succeeded()
    assert_same_run(start(tmp_path / "two", recipe, 2, compute=FSDP, **keys).succeeded(), first)
    keys = {"model": str(first.folder / "model"), "method": "full"}
    whole = start(tmp_path / "whole", recipe, **keys).succeeded()
    assert_same_run(start(tmp_path / "sharded", recipe, 2, compute=FSDP, **keys).succeeded(), whole)


def overflow_on_one_rank():
    """Gives the run fp16's loss scale, and the second rank an infinite gradient in the first step."""
    from trainer.distributed.fsdp import Fsdp
    from trainer.train.progress import ProgressLogger

    def shard(strategy, task, own=Fsdp.shard):
        task.accelerator.scaler = torch.amp.GradScaler("cpu")
        own(strategy, task)
        weight = next(each for each in task.model.parameters() if each.requires_grad)

        def clip(*arguments, own=task.accelerator.clip_grad_norm_):
            if task.state.global_step == 0 and os.environ["RANK"] == "1":
                weight.grad.to_local().fill_(math.inf)
            norm = own(*arguments)
            print(f"\nscale {task.accelerator.scaler.get_scale():.0f}, norm {norm:.4f}", flush=True)
            return norm

        task.accelerator.clip_grad_norm_ = clip

    Fsdp.shard = shard
    ProgressLogger._require_finite = lambda *_: None  # which allows an overflow only in fp16


def test_an_overflow_on_one_rank_has_all_skip_the_step(recipe, tmp_path):
    train = {"shuffle": False, "global_batch_size": 11, "epochs": 3}
    run = start(
        tmp_path / "run", recipe, 2, compute=FSDP, train=train, fault=overflow_on_one_rank
    ).succeeded()
    unscaled = start(tmp_path / "unscaled", recipe, train=train).succeeded()
    first_norm = unscaled.column("grad_norm")[0]
    for log in run.logs:
        scales, norms = zip(*re.findall(r"^scale (\d+), norm (\S+)", log.read_text(), re.M), strict=True)
        assert scales == ("65536", "32768", "32768")
        assert float(norms[1]) == pytest.approx(first_norm, abs=1e-3)
    assert run.column("loss")[1:] == pytest.approx(unscaled.column("loss")[:2], abs=1e-3)


def test_the_norm_of_a_large_offloaded_gradient_is_exact():
    from trainer.distributed.shard_updates import hand_over_gradients

    weight = torch.nn.Parameter(torch.empty(2**26))
    weight.grad = torch.full_like(weight, 0.1)
    assert hand_over_gradients(None, 1, [weight], math.inf).item() == pytest.approx(0.1 * 2**13, rel=2e-3)


def test_the_loss_scale_moves_as_torchs_does():
    from trainer.distributed.shard_updates import LossScaler

    ours, torchs = LossScaler(), torch.amp.GradScaler("cpu")
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, scales = torch.optim.SGD([weight]), set()
    for step in range(4100):
        ours.overflowed = step in (3, 4, 50)
        weight.grad = torchs.scale(torch.tensor([math.inf if ours.overflowed else 1.0]))
        torchs.step(optimizer)
        for scaler in ours, torchs:
            scaler.update()
        assert ours.get_scale() == torchs.get_scale()
        scales.add(ours.get_scale())
    assert ours.get_scale() == 2**15 and min(scales) == 2**13


def without_room_to_gather():
    from transformers import GenerationMixin

    from trainer.sizing.memory import Footprint

    def generate(model, *arguments, own=GenerationMixin.generate, **named):
        assert not hasattr(next(model.parameters()), "device_mesh"), "its device would be that of a shard"
        return own(model, *arguments, **named)

    Footprint.gathers_to_sample, GenerationMixin.generate = lambda *_: False, generate


def test_a_model_that_cannot_be_gathered_gives_the_same_answers(recipe, alone, tmp_path):
    run = start(tmp_path / "run", recipe, 2, method="qlora", compute=FSDP, fault=without_room_to_gather)
    samples = run.succeeded().json("result.json")["samples"]
    assert samples and samples == alone("qlora").json("result.json")["samples"]


@pytest.mark.parametrize("sharding", ["fsdp", "zero3"])
def test_packed_weights_are_sharded_as_they_are_unpacked(recipe, packed_alone, tmp_path, sharding):
    model, compute = packed_alone.json("run.json")["recipe"]["model"], {"sharding": sharding}
    run = start(tmp_path / "run", recipe, 2, model=model, compute=compute, fault=tell_holdings).succeeded()
    assert_same_run(run, packed_alone)
    half = pytest.approx(holdings(packed_alone)[0]["loaded"] / 2, rel=0.02)
    assert [held["loaded"] for held in holdings(run)] == [half, half]
    counts = run.json("run.json")["parameters"]
    assert counts["held_by_rank"] == pytest.approx(counts["total"] / 2, rel=0.02)


def store_as_mxfp4(base):
    """Replaces the experts by random 4-bit values, scaled to the size of usual weights."""
    weights, draw = load_file(base / "model.safetensors"), torch.Generator().manual_seed(0)
    weights = {key: weight.clone() for key, weight in weights.items()}
    for key in [key for key in weights if re.search(r"experts.*_proj$", key)]:
        experts, inputs, outputs = weights.pop(key).shape
        blocks = experts, outputs, inputs // 32
        weights[f"{key}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8, generator=draw)
        weights[f"{key}_scales"] = torch.full(blocks, 121, dtype=torch.uint8)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return base


@pytest.fixture(scope="module")
def packed_alone(recipe, small_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    base = store_as_mxfp4(save_family(folder / "base", small_tokenizer, "gpt_oss"))
    return start(folder / "run", recipe, model=str(base), fault=tell_holdings).succeeded()
