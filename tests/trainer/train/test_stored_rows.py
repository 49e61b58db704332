"""A run stores its rows and its choices, and reports figures from rows that it has had no other use for."""

import json
import os
import shutil
from statistics import fmean
from unittest.mock import Mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from tests.fixtures.training import WORDS, as_if_killed, assert_same_run, plain_loss, start, write_rows
from tests.fixtures.workspace import read_lines
from trainer import variables
from trainer.spec import Recipe
from trainer.tokenize import TokenizedDataset
from tunestack.cli import app

pytestmark = pytest.mark.slow


def rows(numbers):
    return [{"question": f"Describe thing {n}.", "answer": WORDS[n % 2]} for n in numbers]


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    return {
        "model": str(quick_model),
        "data": {
            "train": write_rows(folder / "a.jsonl", rows(range(4))),
            "eval": write_rows(folder / "b.jsonl", rows(range(3, 7))),
        },
        "train": {"precision": "fp32"},
        "eval": {"scores": ["rouge_l"], "max_new_tokens": 2, "every_steps": 10},
        "checkpoint": {"every_steps": 10},
    }


@pytest.fixture(scope="module")
def first(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("first") / "run", recipe).succeeded()


def test_a_few_rows_are_learnt_without_any_training_key(first):
    chosen, result = first.json("run.json")["chosen"], first.json("result.json")
    assert f"chosen for the data and the model: epochs {chosen['epochs']}, " in first.output
    assert min(first.column("learning_rate")) > 0 and result["eval_loss_after"] < result["eval_loss_before"]
    assert all(weight.any() for weight in first.weights.values())


def as_a_later_release():
    """It has other defaults, and can't read a row."""
    from trainer.spec import defaults
    from trainer.tokenize import encoding

    defaults.choose = encoding.Encoder.encode = None


def test_a_restart_needs_neither_the_data_nor_the_rules_that_chose_for_it(first, recipe, tmp_path):
    gone = {variables.PATHS: json.dumps(dict.fromkeys(recipe["data"].values(), str(tmp_path / "gone")))}
    folder = as_if_killed(first, tmp_path / "run", 10)
    again = start(
        folder, recipe, 2, gone, fault=as_a_later_release, eval={"scores": ["contains"]}
    ).succeeded()
    assert "resuming after step 10" in again.output and again.json("result.json")["scored_rows"] == 3
    assert_same_run(again, first)


def test_damaged_rows_are_made_again_but_only_from_the_same_data(first, recipe, tmp_path):
    folder = as_if_killed(first, tmp_path / "run", 10)
    (file := folder / "rows/tokens/train.arrow").write_bytes(file.read_bytes()[::-1])
    other = {
        variables.PATHS: json.dumps(
            {recipe["data"]["train"]: write_rows(tmp_path / "c.jsonl", rows(range(5)))}
        )
    }
    assert (
        "has changed since this run began, and its stored rows are lost"
        in start(folder, recipe, 1, other).refused()
    )
    assert_same_run(start(folder, recipe).succeeded(), first)


def run_out_of_memory():
    from trainer.train import run

    run.make_task = Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory"))


@pytest.mark.parametrize("cause", [{"lora": {"targets": ["absent"]}}, {"fault": run_out_of_memory}])
def test_a_run_that_is_refused_before_it_has_trained_keeps_no_rows(recipe, tmp_path, cause):
    start(tmp_path / "run", recipe, **cause).refused()
    assert not (tmp_path / "run/rows").exists()


def with_little_memory():
    from trainer.model import plan

    plan.device_memory = lambda: 2**30


def test_a_row_that_the_memory_is_sure_not_to_take_is_refused_before_the_weights_load(recipe, tmp_path):
    data = {"train": write_rows(tmp_path / "long.jsonl", [{"question": "Q?", "answer": "red " * 40_000}])}
    changes = {"train": {"max_length": 100_000}, "compute": {"attention": "eager"}}
    said = start(tmp_path / "run", recipe, fault=with_little_memory, data=data, **changes).refused()
    assert "train.max_length: the longest row has " in said


def test_rows_that_a_run_or_its_parent_trained_on_count_in_no_figure(first, recipe, tmp_path, monkeypatch):
    data = {"train": write_rows(tmp_path / "c.jsonl", rows([4]))}
    copied = shutil.copytree(first.folder / "model", tmp_path / "copied")
    child = start(tmp_path / "child", recipe, model=str(copied), data=data, train={"max_steps": 1})
    for run, marks in (first, [True, None, None, None]), (child.succeeded(), [True, True, None, None]):
        predictions, result = read_lines(run.folder / "predictions.jsonl"), run.json("result.json")
        assert [each.get("trained") for each in predictions] == marks and "after" in predictions[0]["rouge_l"]
        assert (result["scored_rows"], result["held_out"]["trained"]) == (
            marks.count(None),
            marks.count(True),
        )
        assert (
            f"{marks.count(True)} of 4 held-out rows were trained on"
            in (run.folder / "model/README.md").read_text()
        )

    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(child.folder / "rows/tokens")  # as `fetch` leaves it
    shown = CliRunner().invoke(app, ["score", str(child.folder), "--data", recipe["data"]["train"]]).stdout
    assert "no value before, no value after, on 0 rows\n4 of 4 held-out rows were trained on" in shown


def test_the_rows_that_choose_the_step_are_kept_from_the_figures(recipe, tmp_path):
    (tmp_path / "own.py").write_text("def number(n, **_): return n")
    held_out = write_rows(
        tmp_path / "many.jsonl", [row | {"n": n} for n, row in enumerate(rows(range(10, 74)))]
    )
    changes = {
        "method": "full",
        "data": {"eval": held_out},
        "train": {"max_steps": 4, "learning_rate": 3e-3},
        "eval": {"best": "loss", "every_steps": 2, "scores": [f"{tmp_path}/own.py:number"]},
        "checkpoint": {"every_steps": 2},
    }
    run = start(tmp_path / "run", recipe, 2, compute={"sharding": "zero3"}, **changes).succeeded()
    result, predictions = run.json("result.json"), read_lines(run.folder / "predictions.jsonl")
    reported = [n for n, each in enumerate(predictions) if not each.get("chooses")]
    assert 20 <= len(reported) == result["scored_rows"] == 64 - result["held_out"]["choosing"] <= 44
    assert result["scores"]["number"]["after"] == fmean(reported) and not result["held_out"]["flattered"]
    assert result["choosing"]["eval_loss_after"] == min(run.column("eval_loss"))

    tokenizer = AutoTokenizer.from_pretrained(recipe["model"])
    data = TokenizedDataset.open(run.folder / "rows", Recipe(**recipe), tokenizer, None)
    for when, folder in ("before", recipe["model"]), ("after", run.folder / "model"):
        loss = plain_loss(AutoModelForCausalLM.from_pretrained(folder), data.reporting[:])
        assert result[f"eval_loss_{when}"] == pytest.approx(loss, abs=1e-4)
    resumed = start(as_if_killed(run, tmp_path / "again", 2), recipe, **changes).succeeded()
    assert resumed.json("result.json")["eval_loss_before"] == result["eval_loss_before"]


def test_with_too_few_rows_to_spare_a_run_of_a_sweep_is_marked_as_flattered(first, recipe, tmp_path):
    run = start(tmp_path / "run", recipe, 1, {variables.SWEPT: "1"}, train={"max_steps": 1}).succeeded()
    assert "flattered: " in run.output and "**Flattered:**" in (run.folder / "model/README.md").read_text()
    assert "flattered" not in first.output + (first.folder / "model/README.md").read_text().lower()
