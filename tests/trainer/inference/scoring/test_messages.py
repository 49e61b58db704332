"""A model that reasons, calls tools and answers in channels, as gpt-oss does, learns its rows by heart."""

import json
import os
import random
import shutil
from dataclasses import replace

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from tests.fixtures.models import save_model
from tests.fixtures.training import WORDS, start, write_rows
from tests.fixtures.trl_templates import trl_tokenizer
from tests.fixtures.workspace import read_lines
from trainer.chat.parser import ResponseParser
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.generation import generate_answers
from trainer.inference.scoring.scores import Comparison, Scorer
from trainer.runs.ranking import caveats
from trainer.spec import Recipe
from trainer.tokenize.questions import Question
from tunestack.cli import app

pytestmark = pytest.mark.slow

SYSTEM = "Route it."
CALL = {"type": "function", "function": {"name": "look_up", "arguments": {"order": 12}}}
STORY = " ".join(random.Random(0).sample([f"{word}{n}" for word in WORDS for n in (1, 2, 3)], 30)) + " finis"
OWN = """
def parts(completions, **_):
    turns = [turn for (turn,) in completions]
    assert all(turn["reasoning_content"] in turn["content"] for turn in turns)
    return [len(turn["reasoning_content"]) + len(turn["text"]) / 1000 for turn in turns]
"""


def row(question, *turns, **keys):
    return {"messages": [{"role": "user", "content": question}, *turns], **keys}


def said(content, **keys):
    return {"role": "assistant", "content": content, **keys}


ROWS = [
    row("refund", said("billing", thinking="Money.")),
    row(
        "parcel",
        said("", tool_calls=[CALL]),
        {"role": "tool", "name": "look_up", "content": "sent"},
        said("on its way"),
        tools=[{"name": "look_up", "description": "Finds.", "parameters": {"type": "object"}}],
    ),
    row("story", said(STORY)),
]
PREAMBLE = "{{- build_system_message() }}"  # which would take most of the time


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("channels"), trl_tokenizer("gptoss")
    tokenizer.eos_token = "<|return|>"
    assert PREAMBLE in tokenizer.chat_template
    tokenizer.chat_template = tokenizer.chat_template.replace(PREAMBLE, "")
    (folder / "own.py").write_text(OWN)
    rows = write_rows(folder / "rows.jsonl", ROWS)
    recipe = {
        "model": str(save_model(folder / "base", tokenizer, "llama", hidden_size=64)),
        "method": "full",
        "data": {"train": rows, "eval": rows, "system": SYSTEM},
        "train": {"max_steps": 100, "global_batch_size": 3, "learning_rate": 1e-2, "precision": "fp32"},
        "eval": {
            "scores": ["exact_match", f"{folder}/own.py:parts"],
            "every_steps": 100,
            "max_new_tokens": 240,
        },
    }
    return start(folder / "run", recipe).succeeded()


@pytest.fixture
def tunestack(run, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run.folder, tmp_path / "run")
    return lambda command, *rest: CliRunner().invoke(app, [command, "run", *rest], catch_exceptions=False)


def test_it_stops_only_where_its_turns_end(run):
    stops = run.json("model/generation_config.json")["eos_token_id"]
    assert trl_tokenizer("gptoss").convert_ids_to_tokens(stops) == ["<|return|>", "<|call|>"]


def test_its_text_and_each_call_are_scored_without_its_reasoning(run):
    rows = read_lines(run.folder / "predictions.jsonl")
    assert [(each["row"], each["after_message"]) for each in rows] == [
        (1, {"content": "billing", "reasoning_content": "Money."}),
        (2, {"content": "", "tool_calls": [CALL]}),
        (2, {"content": "on its way"}),
        (3, {"content": STORY}),
    ]
    assert [each["exact_match"] for each in rows] == [{"before": 0, "after": 1}] * 4
    assert [each["parts"]["after"] for each in rows] == [6.007, None, 0.01, len(STORY) / 1000]


def test_chat_keeps_its_reasoning_from_standard_output(tunestack):
    done = tunestack("chat", "--prompt", "refund")
    assert done.stdout == "billing\n" and done.stderr.endswith("Money.\n")


def test_an_answer_gets_room_to_finish_and_one_that_runs_out_is_counted(run):
    model = AutoModelForCausalLM.from_pretrained(run.folder / "model")
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    stored = (Question(**each) for each in run.json("rows/questions.json"))
    question = replace(next(q for q in stored if q.reference == STORY), reference="finis", answer_tokens=2)
    scorer = Scorer(["contains"], [replace(question, trained=False)], tokenizer)

    def scored(**keys):
        recipe = Recipe.model_validate(
            {"model": "m", "data": {"train": "t"}, "eval": {"scores": "contains"} | keys}
        )
        room = TokenBudget.of(recipe, scorer.questions)
        answerer = Answerer(model, tokenizer, AnsweringPlan.of_loaded(model, recipe))
        return scorer.score(generate_answers(answerer, scorer.parser, scorer.questions, room))

    result = Comparison(scorer, scored(max_new_tokens=64), scored()).result_keys()
    assert result["scores"] == {"contains": {"before": 0, "after": 1}}
    assert result["cut_off"] == {"before": 1, "after": 0}
    assert "1 ran out of room before training and 0 after" in caveats(result)[0]


def test_room_grows_for_reasoning_and_not_for_a_loop():
    tokenizer, room = trl_tokenizer("qwen3"), TokenBudget(64, grows=True)
    parser, draw = ResponseParser(tokenizer), random.Random(0)
    text = tokenizer.encode(" ".join(draw.choices(WORDS, k=4096)))
    thinking = [*tokenizer.encode("<think>"), *text]
    outputs = text[:64], text[:8] * 8, text[:1024], thinking[:1024], thinking[:4096]
    assert [room.more(parser, [], ids) for ids in outputs] == [64, 0, 0, 1024, 0]


def test_other_rows_are_read_for_what_they_are_and_the_output_says_what_applied(tunestack, tmp_path):
    described = json.loads((tmp_path / "run/run.json").read_text())
    described["recipe"]["data"] |= {"columns": {"prompt": "mail", "completion": "team"}, "encoding": "cp1252"}
    described["recipe"]["eval"] = {"scores": ["exact_match"], "max_new_tokens": 48}
    (tmp_path / "run/run.json").write_text(json.dumps(described))
    (tmp_path / "quiz.csv").write_text("question,answer\nCafé?,yes\n", encoding="utf-8")
    (tmp_path / "mails.csv").write_text("mail,team\nrefund,billing\nCafé?,none\n", encoding="cp1252")
    write_rows(tmp_path / "pairs.jsonl", [{"prompt": "Well?", "chosen": "yes", "rejected": "no"}])

    def headings(*arguments):
        return [
            line
            for line in tunestack("score", "--data", *arguments).stdout.splitlines()
            if ", read by" in line
        ]

    def asked(name):
        return [
            (each["prompt"], each["reference"])
            for each in read_lines(tmp_path / f"run/predictions-{name}.jsonl")
        ]

    assert headings("quiz.csv") == ["quiz.csv, read by its own columns, with no system prompt of the run's:"]
    assert asked("quiz") == [("Café?", "yes")]
    assert headings("pairs.jsonl", "--system")[0].endswith("with the run's system prompt, 'Route it.':")
    assert asked("pairs") == [("Well?", "yes")]
    with_it, without = headings("mails.csv")
    assert "the columns of the run, with the run's system" in with_it and without.endswith("without it:")
    assert asked("mails") == asked("mails-no-system") == [("refund", "billing"), ("Café?", "none")]
    first, second = (read_lines(tmp_path / f"run/predictions-mails{end}.jsonl") for end in ("", "-no-system"))
    assert first[0]["after"] == "billing" and first[0]["before"] != second[0]["before"]
