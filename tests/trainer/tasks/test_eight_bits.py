"""8-bit AdamW keeps the embeddings' moments in 32 bits under every sharding, and updates as the library's."""

import json
import re

import pytest
import torch

from tests.fixtures.training import as_if_killed, assert_same_run, chats, start, write_rows

pytestmark = pytest.mark.slow


def tell_moments():
    """Prints after each step the types of the moments of the embeddings and of one layer's matrix."""
    from trainer.train.loop import TrainingLoop

    def on_step_end(loop, *arguments, own=TrainingLoop.on_step_end, **named):
        strategy, optimizer = loop.task.strategy, loop.task.optimizer.optimizer
        types = {
            piece.name.split(".")[-2]: str(strategy.adamw(optimizer).state[piece.buffer]["state2"].dtype)
            for piece in strategy.pieces(loop.task.model, optimizer)
        }
        print(f"\nmoments {json.dumps([types['embed_tokens'], types['down_proj']])}", flush=True)
        own(loop, *arguments, **named)

    TrainingLoop.on_step_end = on_step_end


@pytest.mark.parametrize("sharding", ["ddp", "zero2", "fsdp", "zero3"])
def test_the_embeddings_keep_32_bits_also_after_a_stop(make_model, tmp_path, sharding):
    rows = chats(10)
    recipe = {
        "model": str(make_model("llama", hidden_size=64)),
        "method": "full",
        "data": {
            "train": write_rows(tmp_path / "train.jsonl", rows[:8]),
            "eval": write_rows(tmp_path / "eval.jsonl", rows[8:]),
        },
        "train": {"max_steps": 3, "learning_rate": 1e-3, "optimizer": "adamw-8bit", "precision": "fp32"},
        "compute": {"sharding": sharding},
        "checkpoint": {"every_steps": 2},
    }
    options = {"fault": tell_moments, "short_samples": True}
    whole = start(tmp_path / "whole", recipe, **options).succeeded()
    resumed = start(as_if_killed(whole, tmp_path / "resumed", 2), recipe, **options).succeeded()
    assert_same_run(resumed, whole)
    told = re.findall(r"^moments (.*)", whole.output + resumed.output, re.M)
    assert told == ['["torch.float32", "torch.uint8"]'] * 4


def test_a_step_equals_that_of_bitsandbytes_and_never_waits(monkeypatch):
    from bitsandbytes import optim

    from trainer.internals.adamw_8bit import MixedAdamW

    waits = []
    monkeypatch.setattr(optim.optimizer, "sync_gpu", waits.append)

    def updated(make):
        torch.manual_seed(0)
        weight = torch.nn.Parameter(torch.randn(128, 64))
        optimizer = make([{"params": [weight]}], lr=0.1)
        for _ in range(3):
            weight.grad = torch.randn_like(weight)
            optimizer.step()
        return weight

    ours = updated(lambda groups, lr: MixedAdamW(groups, apart=set(), lr=lr))
    assert not waits
    assert torch.equal(ours, updated(optim.AdamW8bit)) and waits
