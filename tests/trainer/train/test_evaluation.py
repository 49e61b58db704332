"""Scores, the best step and patience, in real runs."""

import json
import os
import shutil
from functools import partial
from statistics import fmean

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from tests.fixtures.faults import kill_once_saved
from tests.fixtures.scoring import no_room_to_gather, room_for_one_answer
from tests.fixtures.training import WORDS, reworded, start, write_rows
from tests.fixtures.workspace import read_lines
from trainer import variables
from tunestack.cli import app

pytestmark = pytest.mark.slow

SYSTEM = 'Say "{{ one }}" word.\n{% raw %} é \\'
OWN = """
def length(prompts, completions, completion_ids, kind, reference, **_):
    assert prompts[0][-1]["role"] == "user" and len(completion_ids) == len(reference)
    return [len(c[0]["content"]) if k else None for c, k in zip(completions, kind)]

def broken(completions, **_):
    return 1 / 0

CALLS = []
def later(completions, **_):
    CALLS.append(1)
    return [1 / (2 - len(CALLS))] * len(completions)

def shortest(completions, **_):
    return [-len(c[0]["content"]) for c in completions]
"""
ROWS = [
    {"question": f"Describe thing {'very ' * row}well.", "answer": WORDS[row % 2], "kind": row % 3}
    for row in range(7)
]


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    (file := tmp_path_factory.mktemp("own") / "scores.py").write_text(OWN)
    return file


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory, own):
    rows = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", ROWS)
    return {
        "model": str(quick_model),
        "data": {"train": reworded(rows), "eval": rows, "system": SYSTEM},
        "train": {"max_steps": 12, "global_batch_size": 7, "learning_rate": 2e-2, "precision": "fp32"},
        "eval": {
            "scores": ["exact_match", f"{own}:length"],
            "max_rows": 5,
            "max_new_tokens": 8,
            "every_steps": 12,
        },
    }


@pytest.fixture(scope="module")
def scored(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("scored") / "run", recipe).succeeded()


def plain_answers(folder, rows, system=()):
    """A loop over the folder, one row at a time, with nothing of ours."""
    loader = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    model, tokenizer = loader.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    answers = []
    for row in rows:
        turns = [*system, {"role": "user", "content": row["question"]}]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)
        answers.append(
            tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True).strip()
        )
    return answers


def assert_scored_like_a_plain_loop(run, base):
    predictions = read_lines(run.folder / "predictions.jsonl")
    rows = [row for row in ROWS if row["question"] in [each["prompt"] for each in predictions]]
    expected = {
        "before": plain_answers(base, rows, [{"role": "system", "content": SYSTEM}]),
        "after": plain_answers(
            run.folder / "model", rows
        ),  # whose template has the system prompt as its default
    }
    assert expected["before"] != expected["after"]
    assert [(p["prompt"], p["reference"]) for p in predictions] == [
        (r["question"], r["answer"]) for r in rows
    ]
    for when, answers in expected.items():
        assert [each[when] for each in predictions] == answers
        right = [answer == row["answer"] for answer, row in zip(answers, rows, strict=True)]
        lengths = [len(answer) for answer, row in zip(answers, rows, strict=True) if row["kind"]]
        assert [each["exact_match"][when] for each in predictions] == right
        scores = {name: values[when] for name, values in run.json("result.json")["scores"].items()}
        assert scores == pytest.approx({"exact_match": sum(right) / 5, "length": fmean(lengths)})


def test_scores_are_those_of_a_plain_loop(scored, quick_model):
    assert_scored_like_a_plain_loop(scored, quick_model)
    assert "answering 5 of 7 held-out rows" in scored.output
    assert "| `exact_match` | 0.0000 |" in (scored.folder / "model/README.md").read_text()


def test_so_they_are_on_two_ranks_under_zero3_of_which_one_runs_out_of_memory(recipe, quick_model, tmp_path):
    changes = {"method": "full", "compute": {"sharding": "zero3"}}
    run = start(tmp_path / "run", recipe, 2, fault=room_for_one_answer, **changes).succeeded()
    assert "rank 1 ran out of memory answering 2 prompts" in run.output
    assert_scored_like_a_plain_loop(run, quick_model)
    assert run.json("result.json")["scores"]["exact_match"]["after"] > 0


def test_on_weights_that_stay_sharded_only_the_answers_batch_is_halved(recipe, quick_model, tmp_path):
    changes = {"method": "full", "compute": {"sharding": "zero3"}, "fault": no_room_to_gather}
    run = start(tmp_path / "run", recipe, 2, **changes).wait()
    assert run.codes == [78, 78], run.output  # on which the launcher does what follows
    run = start(run.folder, recipe, 2, {variables.ANSWER_HALVINGS: "1"}, **changes).succeeded()
    assert_scored_like_a_plain_loop(run, quick_model)


def test_score_gives_a_finished_run_the_same_and_leaves_its_result_alone_for_other_rows(
    scored, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)
    folder = shutil.copytree(scored.folder, tmp_path / "run", ignore=shutil.ignore_patterns("predictions*"))
    result = scored.json("result.json")
    (folder / "result.json").write_text(
        json.dumps({k: v for k, v in result.items() if "score" not in k and k != "verdict"})
    )
    write_rows(tmp_path / "more.jsonl", ROWS[5:])
    for arguments in [], ["--data", "more.jsonl", "--score", "contains"]:
        done = CliRunner().invoke(app, ["score", str(folder), *arguments], catch_exceptions=False)
        assert json.loads((folder / "result.json").read_text()) == result
    assert "\ncontains: " in done.stdout and "on 2 rows" in done.stdout
    assert "verdict: no clear change, so no better than its start: contains " in done.stdout
    assert [each["prompt"] for each in read_lines(folder / "predictions-more.jsonl")] == [
        r["question"] for r in ROWS[5:]
    ]
    for name in "predictions.jsonl", "model/README.md":
        assert (folder / name).read_text() == (scored.folder / name).read_text()


@pytest.mark.parametrize(
    ("score", "message"),
    [
        ("OWN:broken", "broken raised ZeroDivisionError"),
        ("OWN:absent", "has no function absent"),
        ("number", "holds no number; correct the row"),
    ],
)
def test_a_score_that_cannot_work_is_named_before_the_first_step(recipe, own, tmp_path, score, message):
    said = start(tmp_path / "run", recipe, eval={"scores": [score.replace("OWN", str(own))]}).refused()
    assert message in said and "step 1/" not in said


def test_a_score_that_fails_after_training_loses_nothing(recipe, own, tmp_path):
    changes = {"eval": {"scores": [f"{own}:later", "contains"]}, "train": {"max_steps": 1}}
    run = start(tmp_path / "run", recipe, **changes).succeeded()
    result = run.json("result.json")
    assert (
        result["scores"]["later"] == {"before": 1, "after": None}
        and result["scores"]["contains"]["after"] is not None
    )
    assert "ZeroDivisionError" in result["score_errors"]["later"] and run.weights


@pytest.fixture(scope="module")
def overfitting(recipe, tmp_path_factory):
    """Its held-out answers are other words, so their loss falls while the form is learnt, and then rises."""
    held_out = [row | {"answer": WORDS[5]} for row in ROWS]
    return recipe | {
        "method": "full",
        "data": recipe["data"] | {"eval": write_rows(tmp_path_factory.mktemp("other") / "r.jsonl", held_out)},
        "train": recipe["train"]
        | {"max_steps": 40, "learning_rate": 1e-2, "schedule": "constant", "warmup_ratio": 0},
        "eval": {"best": "loss", "patience": 3, "every_steps": 2},
        "checkpoint": {"every_steps": 1, "keep": 2},
    }


def test_the_best_step_and_the_early_stop_survive_a_kill_and_other_hardware(overfitting, tmp_path):
    whole = start(tmp_path / "whole", overfitting).succeeded()
    result, losses = whole.json("result.json"), whole.column("eval_loss")
    best = 2 * (1 + losses.index(min(losses)))
    assert (result["best"], result["stopped_early"]) == ({"by": "loss", "step": best}, True)
    assert (result["steps"], result["eval_loss_after"]) == (best + 6, min(losses))
    until_best = {"train": {"max_steps": best}, "eval": {"best": None, "patience": None}}
    plain = start(tmp_path / "plain", overfitting, **until_best).succeeded()
    torch.testing.assert_close(whole.weights, plain.weights, atol=0, rtol=0)

    assert start(tmp_path / "run", overfitting, fault=partial(kill_once_saved, best + 4)).wait().codes == [-9]
    kept = {int(path.name.removeprefix("step-")) for path in (tmp_path / "run/checkpoints").iterdir()}
    assert kept == {best, best + 3, best + 4}
    resumed = start(tmp_path / "run", overfitting, 2, compute={"sharding": "zero3"}).succeeded()
    again = shutil.copytree(resumed.folder, tmp_path / "again")
    (again / "result.json").unlink()  # as if it were killed once more, after its last step
    for run in resumed, start(again, overfitting).succeeded():
        torch.testing.assert_close(run.weights, whole.weights, atol=0, rtol=0)
        keys = "best", "steps", "stopped_early", "samples", "verdict"
        assert [run.json("result.json")[key] for key in keys] == [result[key] for key in keys]


def test_a_score_can_decide_the_best_step(recipe, own, tmp_path):
    settings = {"scores": [], "best": f"{own}:shortest", "every_steps": 3}
    run = start(tmp_path / "run", recipe, 2, eval=settings, compute={"sharding": "zero2"}).succeeded()
    values, result = run.column("eval_scores/shortest"), run.json("result.json")
    assert len(values) == 4 and len(set(values)) > 1
    assert result["best"] == {"by": "shortest", "step": 3 * (1 + values.index(max(values)))}
    assert result["scores"]["shortest"]["after"] == max(values)
