"""On a CUDA device, against the CPU's fp32 run. `make gpu-test` runs these."""

import shutil

import pytest
import torch

from tests.fixtures.families import family_tokenizer
from tests.fixtures.models import save_model
from tests.fixtures.training import assert_same_run, chats, start, write_rows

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
    "compute", [{}, {"sharding": "zero2"}, {"sharding": "zero3"}, {"offload": True}], ids=str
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
        {"train": {"precision": "fp16"}, "compute": {"sharding": "zero2"}},
    ],
    ids=str,
)
def test_sixteen_bits_train_and_resume(recipe, on_cpu, tmp_path, changes):
    whole = start(tmp_path / "whole", recipe, gpu=True, **changes).succeeded()
    assert whole.column("loss")[0] == pytest.approx(on_cpu.column("loss")[0], abs=0.2)
    assert whole.column("eval_loss")[-1] < whole.json("result.json")["eval_loss_before"] - 0.1
    ignore = shutil.ignore_patterns("model", "result.json", "step-12")
    folder = shutil.copytree(whole.folder, tmp_path / "run", ignore=ignore)
    run = start(folder, recipe, gpu=True, **changes).succeeded()
    assert run.column("loss") == pytest.approx(whole.column("loss"), abs=0.05)
