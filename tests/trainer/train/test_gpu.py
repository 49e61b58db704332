"""On a CUDA device, against the CPU's fp32 run. `make gpu-test` runs these."""

import shutil
import sys
import warnings

import pytest
import torch
from transformers import Gemma2Config, GptOssConfig, LlamaConfig

from tests.fixtures.families import family_tokenizer
from tests.fixtures.models import save_model
from tests.fixtures.training import assert_same_run, chats, preferences, start, write_rows
from trainer.fast.check import KernelCheck, LayerSizes
from trainer.model.kernels import FUSED
from trainer.model.plan import has_fast_bf16

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """Nothing in it is downloaded."""
    model = save_model(tmp_path_factory.mktemp("model"), family_tokenizer("qwen"), "llama", hidden_size=64)
    return {
        "model": str(model),
        "method": "full",
        "data": {
            "train": write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chats(14)),
            "eval_fraction": 0.2,
        },
        "train": {"max_steps": 12, "global_batch_size": 5, "learning_rate": 3e-3, "precision": "fp32"},
        "checkpoint": {"every_steps": 6},
    }


@pytest.fixture(scope="module")
def on_cpu(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("cpu") / "run", recipe).succeeded()


@pytest.mark.parametrize(
    "compute",
    [
        {},
        {"sharding": "zero2"},
        {"sharding": "zero3"},
        {"offload": True},
        {"sharding": "fsdp"},
        {"sharding": "fsdp", "offload": True},
    ],
    ids=str,
)
def test_fp32_gives_the_cpus_run_and_resumes_from_its_checkpoint(recipe, on_cpu, tmp_path, compute):
    ignore = shutil.ignore_patterns("model", "result.json", "step-12")
    folder = shutil.copytree(on_cpu.folder, tmp_path / "run", ignore=ignore)
    run = start(folder, recipe, min(2, torch.cuda.device_count()), gpu=True, compute=compute).succeeded()
    assert run.json("run.json")["device"] == "cuda"
    assert_same_run(run, on_cpu)


@pytest.mark.parametrize(
    "changes",
    [
        {"method": "lora", "train": {"precision": "auto"}},
        {"method": "qlora", "train": {"precision": "auto"}},
        {
            "train": {"precision": "bf16", "optimizer": "adamw-8bit"},
            "compute": {"attention": "flash", "sharding": "zero3"},
        },
        {"train": {"precision": "fp16"}},
        {"train": {"precision": "fp16"}, "compute": {"sharding": "fsdp"}},
        pytest.param(
            {"method": "qlora", "train": {"precision": "auto"}, "compute": {"sharding": "fsdp"}},
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="its FSDP can't shard integers"),
        ),
        {"train": {"precision": "fp16"}, "compute": {"sharding": "zero2"}},
    ],
    ids=str,
)
def test_sixteen_bits_train_and_resume(recipe, on_cpu, tmp_path, changes):
    whole = start(tmp_path / "whole", recipe, gpu=True, **changes).succeeded()
    described = whole.json("run.json")
    assert described["kernels_replaced"] == {} and {"flash", "norm", "gate", "rotation"} < {
        *described["kernels"]
    }
    assert whole.column("loss")[0] == pytest.approx(on_cpu.column("loss")[0], abs=0.2)
    assert whole.column("eval_loss")[-1] < whole.json("result.json")["eval_loss_before"] - 0.1
    ignore = shutil.ignore_patterns("model", "result.json", "step-12")
    folder = shutil.copytree(whole.folder, tmp_path / "run", ignore=ignore)
    run = start(folder, recipe, gpu=True, **changes).succeeded()
    assert run.column("loss") == pytest.approx(whole.column("loss"), abs=0.05)


def count_waits():
    """Has torch warn whenever the host waits for the GPU, from the first step on."""
    from trainer.train.progress import ProgressLogger

    def begin_step(progress, own=ProgressLogger.begin_step):
        own(progress)
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        print("a step begins", file=sys.stderr, flush=True)

    ProgressLogger.begin_step = begin_step


@pytest.mark.parametrize("method", ["lora", "qlora", "full"])
def test_a_step_of_several_micro_batches_waits_only_for_its_loss_and_gradient_norm(recipe, tmp_path, method):
    changes = {"train": {"precision": "auto"}, "compute": {"micro_batch_size": 2}, "method": method}
    run = start(tmp_path / "run", recipe, gpu=True, fault=count_waits, **changes).succeeded()
    second = run.output.split("a step begins")[2]
    assert second.count("synchronizing CUDA operation") == 2, second


def test_dpo_gives_the_cpus_run(recipe, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", preferences(14))
    changes = {"task": "dpo", "method": "lora", "data": {"train": rows}}
    runs = [start(tmp_path / str(gpu), recipe, gpu=gpu, **changes) for gpu in (True, False)]
    assert_same_run(*(run.succeeded() for run in runs))
    assert "head" in runs[0].json("run.json")["kernels"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_every_kernel_passes_its_check_at_a_real_models_widths(dtype):
    """Gemma's have what Llama's lack: a window, GELU, a cap, and heads of 256. gpt-oss has sinks."""
    if dtype == torch.bfloat16 and not has_fast_bf16():
        pytest.skip("needs bf16")
    attentions = ["efficient", "sdpa", *["flash"] * (has_fast_bf16() and dtype != torch.float32)]
    for config in LlamaConfig(vocab_size=128256, num_key_value_heads=8), Gemma2Config(), GptOssConfig():
        check = KernelCheck(LayerSizes.of(config), dtype, torch.device("cuda"))
        faults = {kernel: check.fault_of(kernel) for kernel in (*attentions, *FUSED, "lora", "head")}
        assert faults == dict.fromkeys(faults)
