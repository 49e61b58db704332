import json

import pytest
from typer.testing import CliRunner

from tests.fixtures.rows import Bench
from trainer.errors import BadInput
from tunestack.cli import app

ROWS = [
    {"question": "[bold]France?\x1b[2J", "answer": "Paris", "chosen": "Paris", "rejected": "Rome"},
    {"question": "Italy?", "answer": "Rome " * 99, "chosen": "Rome", "rejected": "Paris"},
    {"question": "x" * 99, "answer": "y", "chosen": "y", "rejected": "z"},
]


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNESTACK_PATHS", "{}")  # so that what the command sets is undone
    monkeypatch.setenv("TUNESTACK_SCRATCH", str(tmp_path / "scratch"))
    bench = Bench(tmp_path)
    bench.model("phi")
    bench.file("rows.jsonl", ROWS)
    bench.file("rewards.py", "def correct(): ...")
    bench.file("experiments/a.yaml", "model: phi\ndata: {train: rows.jsonl}\ntrain: {max_length: 50}")
    return bench


def data(*arguments):
    return CliRunner().invoke(app, ["data", "a", *arguments], catch_exceptions=False)


def test_json_is_the_rows_that_the_trainer_gets(bench):
    result = data("--json", "--set", "train.max_length=40")
    expected = bench.prepare(train="rows.jsonl", family="phi", max_length=40).prepared.train
    assert [json.loads(line) for line in result.stdout.splitlines()] == list(expected)
    assert "1 of 3 rows dropped" in result.stderr


def test_it_shows_what_is_trained_the_lengths_and_what_was_lost(bench):
    lines = data().stdout.splitlines()
    assert lines[1:5] == ["<|user|>", "[bold]France?\\x1b[2J<|end|>", "<|assistant|>", "⟦Paris<|end|>⟧"]
    bars = [line.split() for line in lines if "█" in line]
    assert [bar[-1] for bar in bars] == ["1", "1"] and bars[-1][2] == "50"
    assert "data.train: 1 of 3 rows cut to train.max_length" in lines
    assert (
        "data.train: 1 of 3 rows dropped for a prompt that fills train.max_length (first: rows.jsonl:3)"
        in lines
    )


def test_it_shows_the_rows_of_the_other_tasks(bench):
    pairs = data("--set", "task=dpo", "--rows", "1").stdout
    assert "Row 1, rejected" in pairs and "⟦Rome<|end|>" in pairs and "Row 2" not in pairs
    prompts = data("--set", "task=grpo", "--set", "rewards=rewards.py:correct").stdout
    assert "Italy?<|end|>\n<|assistant|>\n" in prompts and "⟦" not in prompts


def test_a_broken_row_is_named_by_its_place_in_the_workspace(bench):
    bench.file("rows.jsonl", [*ROWS, {"q": 1}])
    with pytest.raises(BadInput, match=r"error: rows.jsonl:4: "):
        data()
