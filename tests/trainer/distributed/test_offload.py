"""Offloading a checkpointed layer's input frees it on the device, and changes no gradient."""

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from tests.fixtures.training import assert_same_run, preferences, start, write_rows
from trainer.distributed.offload import offload_activations

pytestmark = pytest.mark.slow


def backward(folder, offload):
    """Returns whether the second layer's input outlived the forward pass, and the gradients."""
    model, inputs = AutoModelForCausalLM.from_pretrained(folder).train(), []
    model.activation_checkpointing_enable()
    if offload:
        offload_activations(model)
    model.model.layers[1].register_forward_pre_hook(
        lambda _, given: inputs.append(StorageWeakRef(given[0].untyped_storage()))
    )
    ids = torch.arange(20)[None]
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    kept = not inputs[0].expired()
    loss.backward()
    return kept, [parameter.grad for parameter in model.parameters()]


def test_a_layers_input_is_freed_until_the_backward_pass(quick_model, monkeypatch):
    monkeypatch.setattr("trainer.distributed.offload.BLOCK_BYTES", 1000)
    (kept, expected), (kept_if_offloaded, gradients) = (backward(quick_model, each) for each in (False, True))
    assert kept and not kept_if_offloaded
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)


def offloading():
    """Chooses that layout, and prints the shape of each tensor that is offloaded."""
    from trainer.distributed import offload
    from trainer.sizing.memory import Footprint, Layout

    def of(tensor, own=offload.Offloaded.of):
        print("offloaded", list(tensor.shape), flush=True)
        return own(tensor)

    Footprint.choose_layout = lambda *_: Layout("fsdp", False, True, 4, offload_activations=True)
    offload.Offloaded.of = of


def test_a_run_still_offloads_after_its_reference_and_its_samples(quick_model, tmp_path):
    rows = preferences(10)
    recipe = {
        "model": str(quick_model),
        "task": "dpo",
        "data": {
            "train": write_rows(tmp_path / "train.jsonl", rows[:8]),
            "eval": write_rows(tmp_path / "eval.jsonl", rows[8:]),
        },
        "train": {"max_steps": 3, "global_batch_size": 4, "learning_rate": 3e-3, "precision": "fp32"},
    }
    plain = start(tmp_path / "plain", recipe, short_samples=True)
    run = start(tmp_path / "run", recipe, fault=offloading, short_samples=True).succeeded()
    assert_same_run(run, plain.succeeded())
    config = run.json("run.json")
    assert config["offload_activations"] and run.output.count("offloaded [1, ") == 3 * 2  # steps and layers
