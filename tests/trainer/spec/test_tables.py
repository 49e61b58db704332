"""A new task is one file and one row, and the released names around the tables still work."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainer import variables
from trainer.sizing.device import Device

ROOT = Path(__file__).parents[3]
ROW = """TASKS = {
    "halved": TaskSpec("trainer.tasks.halved:Halved", "completion", (0.125, 0.25), trl_arguments={}),
"""
TASK = """
from trainer.tasks.sft import Sft


class Halved(Sft):
    def compute_loss(self, *arguments, **options):
        print("halved the loss")
        return super().compute_loss(*arguments, **options) / 2
"""


@pytest.mark.slow
def test_a_new_task_trains_with_one_file_and_one_row(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "trainer", tmp_path / "trainer")
    table = tmp_path / "trainer/spec/tasks.py"
    table.write_text(table.read_text().replace("TASKS = {\n", ROW))
    (tmp_path / "trainer/tasks/halved.py").write_text(TASK)
    recipe = {
        "task": "halved",
        "method": "full",
        "model": str(ROOT / "tests/stored/format-1/model"),
        "data": {"train": str(ROOT / "data/tickets.jsonl")},
        "train": {"max_steps": 1, "global_batch_size": 2, "max_length": 512, "precision": "fp32"},
    }
    monkeypatch.setenv(variables.RECIPE, json.dumps(recipe))
    monkeypatch.setenv(variables.OUTPUT, str(tmp_path / "run"))
    monkeypatch.setenv(variables.SCRATCH, str(tmp_path / "scratch"))
    run = subprocess.run([sys.executable, "-m", "trainer"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert "halved the loss" in run.stdout
    assert json.loads((tmp_path / "run/run.json").read_text())["recipe"]["train"]["learning_rate"] == 0.25


@pytest.mark.parametrize(
    ("is_gpu", "has_bf16", "asked", "chosen"),
    [
        (True, True, "auto", "bf16"),
        (True, False, "auto", "fp16"),
        (False, True, "auto", "bf16"),
        (False, False, "auto", "fp32"),
        (False, True, "fp16", "fp32"),
        (False, False, "bf16", "bf16"),
        (True, True, "fp32", "fp32"),
    ],
)
def test_the_precision_follows_the_device(is_gpu, has_bf16, asked, chosen):
    assert Device(is_gpu, has_bf16, memory=0).precision_for(asked) == chosen
