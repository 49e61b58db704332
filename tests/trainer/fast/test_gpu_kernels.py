"""What can be said of a GPU's kernels without one."""

import json
import subprocess
import sys
from dataclasses import replace
from itertools import islice, product
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoConfig, LlamaConfig
from trl.kernels import chunked_logprob

from tests.fixtures.flash import flash_on_cpu
from tests.fixtures.triton_kernels import ARCHITECTURES
from tests.trainer.fast.test_equivalence import assert_same, batch, build
from trainer.__main__ import set_cuda_variables
from trainer.fast import attention, check
from trainer.fast.check import KernelCheck, LayerSizes
from trainer.fast.forward import speed_up
from trainer.fast.lora import FusedLora
from trainer.inference.sampling.replay import CudaGraphRunner
from trainer.model.kernels import prove_kernels

TRLS = {"_forward_kernel", "_backward_kernel"}
LIGERS = {"_triton_rope_strided", "_rms_norm_forward_kernel", "_rms_norm_backward_kernel"}
LIGERS |= {f"_{gate}_{way}_kernel" for gate in ("swiglu", "geglu_tanh") for way in ("forward", "backward")}
CONFIG = LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
CONFIG.vocab_size = 200
CPU = torch.device("cpu")


def found_by(mode):
    command = [sys.executable, "-m", "tests.fixtures.triton_kernels", mode]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return json.loads(run.stdout.splitlines()[-1])


@pytest.mark.models
def test_every_triton_kernel_matches_pytorch_in_the_interpreter():
    found = found_by("interpret")
    assert found["faults"] == dict.fromkeys(found["faults"]) and len(found["faults"]) == 8
    assert set(found["used"]) == LIGERS and set(found["checked"]) == LIGERS | TRLS


@pytest.mark.models
def test_every_triton_kernel_compiles_for_every_gpu(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    built = found_by("compile")
    assert list(built) == list(map(str, ARCHITECTURES))
    for architecture, kernels in built.items():
        assert {name.removesuffix("_tiled") for name in kernels} == LIGERS | TRLS, architecture


class WrongOnlyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 1.01


@pytest.mark.slow
def test_a_kernel_that_is_off_or_fails_is_replaced_at_start_up(monkeypatch, capsys):
    def norm(x, weight, epsilon, offset):
        return torch.nn.functional.rms_norm(x, x.shape[-1:], weight + offset, epsilon)

    def gate(gelu, gate, up):
        return torch.nn.functional.silu(WrongOnlyBackward.apply(gate)) * up

    def across_rows(tensors, bounds, scale):
        query, key, value = (tensor[: len(tensors[0])].transpose(0, 1) for tensor in tensors)
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(
            0, 1
        )

    liger = SimpleNamespace(norm=norm, gate=gate, rotate=lambda query, key, *_: (query * torch.nan, key))
    monkeypatch.setattr(check, "liger", lambda: liger)
    monkeypatch.setattr(attention, "efficient_attention", across_rows)
    monkeypatch.setattr(chunked_logprob, "_TRITON_AVAILABLE", True)
    monkeypatch.setattr(chunked_logprob, "_use_triton", lambda _: chunked_logprob._TRITON_AVAILABLE)
    monkeypatch.setattr("trainer.distributed.ranks.device", lambda: torch.device("cpu"))

    kernels = prove_kernels(CONFIG, torch.float32, ["flash", "efficient", "sdpa"])
    assert (kernels.attention, kernels.proven) == ("sdpa", ["sdpa", "norm", "lora"])
    assert list(kernels.replaced) == ["flash", "efficient", "gate", "rotation", "head"]
    assert kernels.replaced["gate"] == "it is off by 1.00%"
    assert kernels.replaced["flash"].startswith("NotImplementedError")
    assert not chunked_logprob._TRITON_AVAILABLE
    assert "warning: the gate kernel failed its check, so PyTorch's is used" in capsys.readouterr().err


@pytest.mark.parametrize("offset", [False, True])
@pytest.mark.parametrize("is_trained", [False, True])
@pytest.mark.parametrize("types", list(product([torch.float16, torch.float32], repeat=2)), ids=str)
def test_a_fault_in_any_one_build_of_the_norm_is_found(types, is_trained, offset, monkeypatch):
    def norm(x, weight, epsilon, added):
        is_hit = ((x.dtype, weight.dtype), weight.requires_grad, added) == (types, is_trained, faulty)
        x = WrongOnlyBackward.apply(x) if is_hit and x.shape[-1] == 16 else x
        return torch.nn.functional.rms_norm(x.float(), x.shape[-1:], weight.float() + added, epsilon)

    monkeypatch.setattr(check, "liger", lambda: SimpleNamespace(norm=norm))
    sizes = replace(LayerSizes.of(CONFIG), offset_norms=offset, whole_qk_norms=True)  # its keys are 16 wide
    faulty = not offset
    assert KernelCheck(sizes, torch.float16, CPU).fault_of("norm") is None
    faulty = offset
    assert KernelCheck(sizes, torch.float16, CPU).fault_of("norm").startswith("it is off by")


@pytest.mark.parametrize(
    ("family", "trait"), [("gemma2", "offset_norms"), ("olmo2", "whole_qk_norms"), ("gpt_oss", "sinks")]
)
def test_the_check_knows_what_a_family_has(family, trait):
    assert getattr(LayerSizes.of(AutoConfig.for_model(family)), trait)
    assert not getattr(LayerSizes.of(CONFIG), trait)


@pytest.mark.parametrize("four_bits", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_fused_lora_layer_is_checked_and_no_draw_is_spent(dtype, four_bits, monkeypatch):
    def wrong(ctx, *d_outputs, backward=FusedLora.backward):
        *others, last = backward(ctx, *d_outputs)
        return *others, last * 1.05

    sizes, draws = replace(LayerSizes.of(CONFIG), hidden=64, inner=128), torch.get_rng_state()
    assert KernelCheck(sizes, dtype, CPU, four_bits).fault_of("lora") is None
    assert torch.equal(torch.get_rng_state(), draws)
    monkeypatch.setattr(FusedLora, "backward", staticmethod(wrong))
    assert KernelCheck(sizes, dtype, CPU, four_bits).fault_of("lora").startswith("it is off by")


@pytest.mark.parametrize("window", [False, True])
def test_flash_attention_applies_sinks_in_one_call_and_is_checked_with_them(window, monkeypatch):
    sizes = replace(LayerSizes.of(CONFIG), sinks=True, window=window)
    with flash_on_cpu() as calls:
        assert KernelCheck(sizes, torch.float32, CPU).fault_of("flash") is None
        assert calls == {"forward": 1 + window, "backward": 1 + window}
        monkeypatch.setattr(torch, "logaddexp", lambda of_keys, _: of_keys)
        assert KernelCheck(sizes, torch.float32, CPU).fault_of("flash").startswith("it is off by")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "full"])
def test_gpt_oss_on_flash_attention_has_the_plain_paths_loss_and_gradients(method, monkeypatch):
    fast = build("gpt_oss", method)
    speed_up(fast, "flash", native=False, own_head=False)
    monkeypatch.delattr(attention, "_one_row")
    with flash_on_cpu():
        assert_same(build("gpt_oss", method), fast, batch())


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ({}, "0"),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, "2"),
        ({"CUDA_VISIBLE_DEVICES": ""}, ""),
        ({"WORLD_SIZE": "4"}, None),
    ],
)
def test_a_lone_rank_sees_one_gpu(given, shown):
    set_cuda_variables(environ := dict(given))
    assert environ.get("CUDA_VISIBLE_DEVICES") == shown


@pytest.mark.parametrize(("torch_version", "options"), [("2.11.0+cu130", 1), ("2.13.0", 3)])
def test_the_allocator_gets_only_the_options_that_this_torch_knows(monkeypatch, torch_version, options):
    monkeypatch.setattr("trainer.__main__.version", lambda _: torch_version)
    set_cuda_variables(environ := {})
    assert len(environ["PYTORCH_CUDA_ALLOC_CONF"].split(",")) == options


def test_the_users_settings_for_the_allocator_win():
    for name in "PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF":
        set_cuda_variables(environ := {name: "backend:native"})
        assert [value for key, value in environ.items() if "ALLOC" in key] == ["backend:native"]


@pytest.mark.parametrize(
    ("captures", "said"),
    [
        ([1.0], ""),
        ([torch.OutOfMemoryError(), 1.0], ""),
        ([1.1], "a graph's result is off by 10.00%"),
        ([RuntimeError("operation not permitted\nwhen capturing")], "slower: operation not permitted\n"),
    ],
)
def test_a_graph_that_is_off_or_fails_is_not_replayed(captures, said, capsys):
    class OnCpu(CudaGraphRunner):
        def __init__(self):
            self.proven, self.given_up, self.anchor, self.replayed = False, False, Mock(), Mock()

        def _warm_up(self, step):
            return step(), False

        def _captured(self, step, pool):
            if isinstance(factor := left.pop(0), Exception):
                raise factor
            return self.replayed, step() * factor

    left, replays = list(captures), OnCpu()
    results = list(islice(replays(lambda: torch.ones(4)), 5))
    assert torch.equal(torch.stack(results), torch.ones(5, 4)) and said in capsys.readouterr().err
    assert (replays.replayed.replay.call_count == 5) == (not said) != replays.given_up
