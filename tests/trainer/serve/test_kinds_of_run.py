"""Runs on other rows than chats: the CPU's engine answers them as they were scored, or they are refused."""

from copy import deepcopy

import pytest

from tests.fixtures.engines import packaged, served
from tests.fixtures.images import picture_rows, save_seeing
from tests.fixtures.models import save_model
from tests.fixtures.training import chats, start, write_rows
from tests.fixtures.trl_templates import FOLDER
from trainer import variables
from trainer.errors import BadInput
from trainer.serve import check

pytestmark = pytest.mark.models

TOOL = {"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}
CALL = {
    "role": "assistant",
    "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}],
}
CALLS = [
    {"messages": [each["messages"][1], CALL], "tools": [{"type": "function", "function": TOOL}]}
    for each in chats(22)[10:]
]


def trained(folder, model, rows, data=None, **changes):
    recipe = {
        "model": str(model),
        "data": {
            "train": write_rows(folder / "a.jsonl", rows[:8]),
            "eval": write_rows(folder / "b.jsonl", rows[8:]),
        }
        | (data or {}),
        "train": {"max_steps": 2, "global_batch_size": 2, "precision": "fp32"},
        "eval": {"scores": ["exact_match"], "max_new_tokens": 64},
    }
    return start(folder / "run", recipe, environment={variables.RUN: "x/1"}, **changes).succeeded()


def assert_served_as_scored(run, folder, capsys):
    with served(run.folder, folder) as (model, port):
        assert check.main(folder / "model", "router", port) == 0
    assert f"{model.checked_answers} of {model.checked_answers} answers begin" in capsys.readouterr().err
    return model


def test_a_model_without_a_template_and_without_scores_completes_text(quick_model, tmp_path, capsys):
    rows = [{"prompt": f"Describe thing {number}:", "completion": " red"} for number in range(12)]
    run = trained(
        tmp_path, quick_model, rows, {"chat_template": "none"}, eval={"scores": [], "max_new_tokens": None}
    )
    assert not assert_served_as_scored(run, tmp_path, capsys).is_chat


def trained_to_see(folder, tokenizer, family):
    rows = [row | {"question": f"Describe thing {n}."} for n, row in enumerate(picture_rows(folder, 13))]
    return trained(folder, save_seeing(folder / "base", tokenizer, family), rows)


@pytest.mark.parametrize("family", ["qwen3_5", "gemma4", "mistral3"])
def test_a_model_that_the_engine_could_not_load_is_refused(small_tokenizer, tmp_path, family):
    with pytest.raises(BadInput, match="its processor needs torchvision"):
        packaged(trained_to_see(tmp_path, small_tokenizer, family).folder, tmp_path / "model")


def test_a_model_that_sees_gets_its_images(small_tokenizer, tmp_path, capsys):
    run = trained_to_see(tmp_path, small_tokenizer, "gemma3")
    assert_served_as_scored(run, tmp_path, capsys)
    assert "data:image/png;base64,iVBOR" in (tmp_path / "model/check.json").read_text()


def test_tool_calls_come_back_as_calls(small_tokenizer, tmp_path, capsys):
    tokenizer = deepcopy(small_tokenizer)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>", '{"name": "look", "arguments": {}}'])  # soon learnt
    model = save_model(tmp_path / "base", tokenizer, "qwen2", hidden_size=64)
    data = {"chat_template": str(FOLDER / "qwen2_5.jinja")}
    run = trained(tmp_path, model, CALLS, data, method="full", train={"max_steps": 80, "learning_rate": 5e-3})
    assert run.json("result.json")["scores"]["exact_match"]["after"] == 1
    with served(run.folder, tmp_path) as (_, port):
        assert check.main(tmp_path / "model", "router", port) == 0
        [asked, *_] = check.ReplicaCheck.read(tmp_path / "model/check.json").answers
        assert check.EngineClient("router", port).answer(asked)["tool_calls"] == CALL["tool_calls"]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({}, "its chat template takes none"),
        ({"chat_template": str(FOLDER / "qwen2_5.jinja")}, "has no parser"),
    ],
)
def test_a_model_whose_calls_would_stay_text_is_refused(quick_model, tmp_path, data, cause):
    with pytest.raises(BadInput, match=cause):
        packaged(trained(tmp_path, quick_model, CALLS, data).folder, tmp_path / "model")
