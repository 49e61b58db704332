"""`eval.shots` in real runs."""

import json
import os
import shutil
from statistics import fmean
from unittest import mock

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fixtures.training import WORDS, as_if_killed, start, write_rows
from trainer.chat.parser import Answer
from trainer.inference.scoring.scores import Comparison, ScoredAnswers, Scorer
from trainer.runs import schema
from trainer.tokenize.questions import Question
from trainer.tokenize.shots import ShotPrompt, ShotPrompts
from trainer.train.prompting import FewShotBaseline, PromptedAnswers

pytestmark = pytest.mark.slow

TRAINED = {"question": "Describe it.", "answer": WORDS[0]}
HELD_OUT = [{"question": f"Describe thing {'very ' * row}well.", "answer": WORDS[0]} for row in range(7)]
SUM_OF_CHARACTERS = """
def sum_of_characters(prompts, completions, **_):
    assert all(len(prompt) == 1 for prompt in prompts)
    return [sum(map(ord, each[0]["content"])) for each in completions]
"""


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "scores.py").write_text(SUM_OF_CHARACTERS)
    return {
        "model": str(quick_model),
        "method": "full",
        "data": {
            "train": write_rows(folder / "rows.jsonl", [TRAINED]),
            "eval": write_rows(folder / "held.jsonl", [TRAINED, *HELD_OUT]),  # of which the first can't count
        },
        "train": {"max_steps": 12, "global_batch_size": 2, "learning_rate": 2e-2, "precision": "fp32"},
        "eval": {
            "scores": ["exact_match", f"{folder}/scores.py:sum_of_characters"],
            "max_new_tokens": 8,
            "every_steps": 12,
            "shots": 1,
        },
        "checkpoint": {"every_steps": 11},
    }


@pytest.fixture(scope="module")
def prompted(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("prompted") / "run", recipe).succeeded()


def test_the_figure_is_that_of_a_plain_loop_on_the_starting_model(prompted, quick_model):
    model, tokenizer = (
        AutoModelForCausalLM.from_pretrained(quick_model),
        AutoTokenizer.from_pretrained(quick_model),
    )
    sums = []
    for row in HELD_OUT:
        texts = zip(("user", "assistant", "user"), [*TRAINED.values(), row["question"]], strict=True)
        turns = [{"role": role, "content": text} for role, text in texts]
        inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        tokens = model.generate(**inputs, max_new_tokens=8, do_sample=False)[
            0, inputs["input_ids"].shape[1] :
        ]
        sums.append(sum(map(ord, tokenizer.decode(tokens, skip_special_tokens=True).strip())))
    result = prompted.json("result.json")
    score, plain = (each["scores"]["sum_of_characters"] for each in (result["prompted"], result))
    assert score["prompted"] == pytest.approx(fmean(sums)) != plain["before"]
    assert score["after"] == pytest.approx(plain["after"]) and score["test"]["rows"] == 7
    assert not schema.misfit(result, schema.RESULT)


def test_the_summary_the_card_and_the_report_say_whether_tuning_won(prompted, tunestack, tmp_path):
    finding = "tuning beat prompting (p = 0.016)"
    assert f"exact_match: 0.0000 untrained with 1 shot, 1.0000 tuned; {finding}" in prompted.output
    assert (
        f"| `exact_match` | 0.0000 | 1.0000 | {finding} |"
        in (prompted.folder / "model/README.md").read_text()
    )
    tunestack("report", prompted.folder, "--output", tmp_path / "report.html")
    assert f"<td>0.0000</td><td>1.0000</td><td>7</td><td>{finding}" in (tmp_path / "report.html").read_text()


def test_a_resumed_run_keeps_the_answers(prompted, recipe, tmp_path):
    run = start(as_if_killed(prompted, tmp_path / "run", 11), recipe).succeeded()
    assert run.json("result.json")["prompted"] == prompted.json("result.json")["prompted"]
    assert "rows with 1 shot" in prompted.output and "rows with 1 shot" not in run.output


def test_a_run_that_began_without_shots_gets_the_same_figure_on_two_ranks(prompted, recipe, tmp_path):
    plain = start(tmp_path / "plain", recipe, eval={"shots": None}).succeeded()
    assert "prompted" not in plain.json("result.json")
    run = start(as_if_killed(plain, tmp_path / "run", 11), recipe, 2).succeeded()
    assert "resuming after step 11" in run.output
    assert run.json("result.json")["prompted"] == prompted.json("result.json")["prompted"]


def test_without_a_template_an_answer_ends_where_the_next_row_would_begin(quick_model):
    tokenizer = AutoTokenizer.from_pretrained(quick_model)
    scorer = Scorer(["exact_match"], [Question([1], "Colour? ", "red", 1, {})], tokenizer)
    baseline = FewShotBaseline(scorer, ShotPrompts(1, None, {"0": [ShotPrompt([1, 2], 1, "\n\n")]}))
    scored = baseline.score([tokenizer.encode("\n\nred\n\nSize? small", add_special_tokens=False)]).scored
    assert scored.values == {"exact_match": [1]} and not scored.answers[0].cut_off


def judged(*reasons):
    values = [None if reason is None else 1.0 for reason in reasons]
    return ScoredAnswers([Answer("red")] * len(reasons), 1, {"judge": values}, reasons=list(reasons))


def test_the_judges_reasons_stay_with_their_rows_when_others_are_left_out(quick_model):
    questions = [Question([1], "Colour? ", "red", 1, {}, row=row, trained=row == 0) for row in range(3)]
    scorer = Scorer(["judge"], questions, AutoTokenizer.from_pretrained(quick_model), mock.Mock())
    trained = Comparison(scorer, judged("a", "b", "c"), judged(None, "second", None))
    lines = PromptedAnswers(1, 0, [1, 2], judged("one", "two")).against(trained).predictions()
    assert [line["judge"] for line in lines] == [
        {"before": 1, "after": 1, "before_reason": "one", "after_reason": "second"},
        {"before": 1, "after": None, "before_reason": "two", "unreadable": True},
    ]


def test_score_adds_the_figure_to_a_finished_run(prompted, tunestack, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    folder, result = shutil.copytree(prompted.folder, tmp_path / "run"), prompted.json("result.json")
    (folder / "result.json").write_text(json.dumps({k: v for k, v in result.items() if k != "prompted"}))
    assert "tuning beat prompting" in tunestack("score", folder).out
    assert json.loads((folder / "result.json").read_text()) == result
