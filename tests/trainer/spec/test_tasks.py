"""A new task with a new kind of row is two files and one row."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from trainer import variables

ROOT = Path(__file__).parents[3]
ROW = """TASKS = {
    "halved": TaskSpec(
        "trainer.tasks.halved:Halved", "trainer.datasets.kinds.spelt:SpeltRows", (0.125, 0.25), {}
    ),
"""
KIND = """
from trainer.datasets.kinds import RowKind


class SpeltRows(RowKind):
    needs, columns = "a prompt and its answer", ("asked", "spelt")

    def encode(self, encoder, example, record):
        spelt = [turn | {"content": "-".join(turn["content"][:9])} for turn in example.answer]
        row, cut = encoder.whole_answers(example, spelt=spelt)
        return {"asked": row["prompt_ids"], "spelt": row["spelt"]}, cut

    def sequences(self, row, tokenizer=None, options=None):
        return {"spelt": [(row["asked"], False), (row["spelt"], True)]}
"""
TASK = """
from trainer.tasks.sft import Sft


def labelled(row):
    return {"input_ids": row["asked"] + row["spelt"], "labels": [-100] * len(row["asked"]) + row["spelt"]}


class Halved(Sft):
    def __init__(self, *arguments, train_dataset, **options):
        rows = train_dataset.map(labelled, remove_columns=["asked", "spelt"], keep_in_memory=True)
        super().__init__(*arguments, train_dataset=rows, **options)

    def compute_loss(self, *arguments, **options):
        print("halved the loss")
        return super().compute_loss(*arguments, **options) / 2
"""


@pytest.mark.slow
def test_a_new_task_with_a_new_kind_of_row_trains_with_two_files_and_one_row(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "trainer", tmp_path / "trainer")
    table = tmp_path / "trainer/spec/tasks.py"
    table.write_text(table.read_text().replace("TASKS = {\n", ROW))
    (tmp_path / "trainer/tasks/halved.py").write_text(TASK)
    (tmp_path / "trainer/datasets/kinds/spelt.py").write_text(KIND)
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
    assert json.loads((tmp_path / "run/result.json").read_text())["steps"] == 1
