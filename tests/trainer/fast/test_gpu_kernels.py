"""What can be said of a GPU's kernels without one."""

import json
import subprocess
import sys
from itertools import islice
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from transformers import LlamaConfig
from trl.kernels import chunked_logprob

from tests.fixtures.triton_kernels import ARCHITECTURES
from trainer.__main__ import set_cuda_variables
from trainer.fast import attention, check
from trainer.inference.sampling.replay import CudaGraphRunner
from trainer.model.kernels import prove_kernels

TRLS = {"_forward_kernel", "_backward_kernel"}
LIGERS = {"_triton_rope_strided", "_rms_norm_forward_kernel", "_rms_norm_backward_kernel"}
LIGERS |= {f"_{gate}_{way}_kernel" for gate in ("swiglu", "geglu_tanh") for way in ("forward", "backward")}
CONFIG = LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=4, num_key_value_heads=2)
CONFIG.vocab_size = 200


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
    assert (kernels.attention, kernels.proven) == ("sdpa", ["sdpa", "norm"])
    assert list(kernels.replaced) == ["flash", "efficient", "gate", "rotation", "head"]
    assert kernels.replaced["gate"] == "it is off by 1.00%"
    assert kernels.replaced["flash"].startswith("NotImplementedError")
    assert not chunked_logprob._TRITON_AVAILABLE
    assert "warning: the gate kernel failed its check, so PyTorch's is used" in capsys.readouterr().err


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


@pytest.mark.parametrize(("torch_version", "options"), [("2.11.0+cu130", 1), ("2.13.0", 2)])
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
