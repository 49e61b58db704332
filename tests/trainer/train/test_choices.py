import json
from dataclasses import replace
from pathlib import Path

import pytest

from trainer.spec import Recipe
from trainer.train.choices import RunChoices

STORED = Path(__file__).parents[2] / "stored"
STATED = Recipe(model="m", data={"train": "rows.jsonl"})
CHOICES = RunChoices("a/1", STATED.with_train({"learning_rate": 0.5}), {"learning_rate": 0.5})


@pytest.mark.parametrize("file", sorted(STORED.rglob("run.json")), ids=lambda f: str(f.relative_to(STORED)))
def test_the_choices_of_an_earlier_release_survive_being_stored_again(file):
    described = json.loads(file.read_text())
    choices = RunChoices.from_json(described)
    assert (choices.steps, bool(choices.format_1)) == (described["steps"], described["format"] == 1)
    assert RunChoices.from_json(json.loads(json.dumps(choices.to_json()))).to_json() == choices.to_json()


def test_what_a_run_has_not_recorded_is_left_out_rather_than_null():
    assert not {"format_1", "rows_changed_after_step", "weights", "inputs"} & CHOICES.to_json().keys()
    assert replace(CHOICES, inputs={}).to_json()["inputs"] == {}


@pytest.mark.parametrize(
    ("train", "run", "same"),
    [
        ({}, None, True),
        ({"learning_rate": 0.5}, None, True),
        ({"seed": 7}, "a/2", False),
        ({"seed": 7}, "a/1", True),
    ],
)
def test_choices_belong_to_a_run_by_its_id_or_by_its_settings(train, run, same):
    assert CHOICES.are_of(STATED.with_train(train), run) == same
