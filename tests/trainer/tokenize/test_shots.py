"""The training rows that `eval.shots` puts into the held-out prompts."""

import re

import pytest

from tests.fixtures.training import write_rows
from trainer.chat.tokenizer import load_tokenizer
from trainer.errors import BadInput
from trainer.sizing.lengths import UNLIMITED
from trainer.sources.locations import ModelSource
from trainer.spec import Recipe
from trainer.tokenize import TokenizedDataset, prepare
from trainer.tokenize.rules import RowRules

pytestmark = pytest.mark.slow

ROWS = [{"prompt": f"Q{row}?", "completion": f"A{row}."} for row in range(30)]
HELD_OUT = [{"prompt": "Mine?", "completion": "Yes."}]


@pytest.fixture
def prepared(quick_model, tmp_path):
    def make(rows=ROWS, held_out=HELD_OUT, shots=3, data=(), positions=UNLIMITED, **keys):
        split = (
            {"eval": write_rows(tmp_path / "held.jsonl", held_out)} if held_out else {"eval_fraction": 0.5}
        )
        recipe = Recipe(
            model="any",
            data={"train": write_rows(tmp_path / "rows.jsonl", rows), **split, **dict(data)},
            eval={"scores": "contains", "shots": shots, "max_new_tokens": 4},
            **keys,
        )
        make.recipe, make.tokenizer = recipe, load_tokenizer(recipe, ModelSource(str(quick_model)))
        make.data = prepare(recipe, make.tokenizer, tmp_path / "cache", rules=RowRules(recipe, positions))
        make.prompts = make.data.shot_prompts.of(make.data.questions)
        return [make.tokenizer.decode(each.ids) for each in make.prompts]

    return make


def shown(text):
    return [int(row) for row in re.findall(r"Q(\d+)\?", text)]


def turn(role, content):
    return {"role": role, "content": content}


def test_shots_are_the_same_training_rows_for_every_question_in_any_order_of_the_file(prepared):
    texts = prepared(held_out=None, data={"system": "Be brief."})
    held_out = [shown(question.prompt_text)[0] for question in prepared.data.questions]
    shots = shown(texts[0])[:-1]
    assert len(set(shots)) == 3 and len(held_out) > 5 and not set(shots) & set(held_out)
    earlier = [each for n in shots for each in (turn("user", f"Q{n}?"), turn("assistant", f"A{n}."))]
    for text, row in zip(texts, held_out, strict=True):
        turns = [turn("system", "Be brief."), *earlier, turn("user", f"Q{row}?")]
        assert text == prepared.tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, tokenize=False
        )
    again = prepared(ROWS[::-1] * 2, None, data={"system": "Be brief."}, train={"seed": 5})
    assert set(again) == set(texts)


def test_a_conversation_keeps_its_system_turn_and_a_shot_its_own_instruction(prepared):
    def chat(system, *texts):
        turns = [turn(("user", "assistant")[n % 2], text) for n, text in enumerate(texts)]
        return {"messages": [turn("system", system), *turns]}

    (text,) = prepared([chat("Count.", "1?", "2.", "3?", "4.")], [chat("Spell.", "a?", "b.", "c?", "d.")], 1)
    turns = chat("Spell.", "Count.\n\n1?", "2.", "3?", "4.", "a?", "b.", "c?")["messages"]
    assert text == prepared.tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_only_good_answers_are_shown(prepared, task):
    def pairs(rows):
        return [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "Bad."} for row in rows]

    (text,) = prepared(pairs(ROWS), pairs(HELD_OUT), task=task)
    assert len(re.findall(r"A\d+\.", text)) == 3 and "Bad" not in text


def test_without_a_template_shots_are_joined_by_blank_lines_that_no_answer_holds(prepared):
    (text,) = prepared([{"prompt": "Q: ", "completion": "a\n\nb"}], shots=1, data={"chat_template": "none"})
    assert text.endswith("Q: a\n\nb\n\n\nMine?") and prepared.prompts[0].stop == "\n\n\n"


def test_a_prompt_without_room_loses_whole_shots(prepared):
    held_out = [*HELD_OUT, {"prompt": "Mine, too?", "completion": "Yes."}]
    whole, _ = prepared(held_out=held_out)
    positions = len(prepared.prompts[0].ids) + 4
    short, long = prepared(held_out=held_out, positions=positions)
    assert (short, shown(long)) == (whole, shown(whole)[:2]) and "Mine, too?" in long
    assert [each.shots for each in prepared.prompts] == [3, 2]
    with pytest.raises(BadInput, match=r"eval\.shots.* have room for 2 shots and an answer; lower it"):
        prepared(held_out=held_out, positions=positions - 1)


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {}}}]}
WITH_TOOL = {"messages": [turn("user", "Go."), CALL], "tools": [{"name": "f", "parameters": {}}]}
LONG = {"prompt": "Q?", "completion": "long " * 200}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"rows": ROWS[:2] * 5}, "needs 3 different prompts.* finds 2 training rows; lower it"),
        ({"rows": [*ROWS[:2], LONG], "train": {"max_length": 100}}, "finds 2 training rows"),
        ({"rows": [{"text": f"Text {n}."} for n in range(5)]}, "finds 0 training rows; remove it"),
        ({"held_out": [{"text": "Some plain text."}]}, "some held-out rows are plain text"),
        ({"rows": [WITH_TOOL], "shots": 1}, "tools that a held-out row doesn't offer"),
    ],
)
def test_rows_that_cannot_take_shots_are_refused(prepared, keys, message):
    with pytest.raises(BadInput, match=rf"eval\.shots.*{message}"):
        prepared(**keys)


@pytest.mark.parametrize(
    ("changes", "lacks"),
    [({}, False), ({"shots": None}, False), ({"shots": 2}, True), ({"max_new_tokens": 9}, True)],
)
def test_stored_rows_serve_only_the_shots_that_they_were_made_for(prepared, changes, lacks):
    prepared()
    recipe = prepared.recipe.model_copy(update={"eval": prepared.recipe.eval.model_copy(update=changes)})
    opened = TokenizedDataset.open(prepared.data.folder, recipe, prepared.tokenizer, lambda: None)
    assert (opened.lacks_questions, bool(opened.shot_prompts)) == (lacks, not changes)


def test_each_turn_that_is_asked_of_a_row_gets_the_shots_and_no_call_of_theirs_is_asked(prepared):
    def using_the_tool(question):
        turns = [turn("user", question), CALL, turn("tool", "7"), turn("assistant", "Seven.")]
        return WITH_TOOL | {"messages": turns}

    call, answer = prepared([using_the_tool("Q1?")], [using_the_tool("Q2?")], 1)
    assert shown(call) == shown(answer) == [1, 2] and answer.startswith(call)
    assert call.count("Seven.") == answer.count("Seven.") == 1
