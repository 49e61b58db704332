"""`json_fields`: the share of an answer's fields that are right, and a figure for each."""

import json

import pytest

from trainer.chat.parser import Answer
from trainer.inference.scoring.built_in import SCORES, ScoreError
from trainer.inference.scoring.scores import _by_field

REFERENCE = '{"a": 1, "b": {"c": "x", "d": [1, 2]}, "e": null}'


@pytest.mark.parametrize(
    ("answer", "share"),
    [
        ('```json\n{"e": null, "b": {"d": [1, 2], "c": "x"}, "a": 1.0}\n```', 1),
        ('{"a": true, "b": {"c": "x", "d": [1, 2]}, "e": null}', 3 / 4),
        ('{"a": "1", "b": {"c": "x", "d": [2, 1]}, "e": null}', 2 / 4),
        ('{"a": 1, "b": {"c": "x", "d": [1, 2]}}', 3 / 4),
        ('{"a": 1, "b": {"c": "x", "d": [1, 2]}, "e": null, "f": 0}', 4 / 5),
        ('{"a": 1, "b.c": "x", "b.d": [1, 2], "e": null}', 2 / 6),
        ('{"a": 1, "b": {"c": "x"', 0),
        ("[1]", 0),
    ],
)
def test_the_share_of_right_fields(answer, share):
    assert SCORES["json_fields"](answer, REFERENCE) == share


def test_a_reference_must_be_an_object():
    with pytest.raises(ScoreError, match="isn't a JSON object"):
        SCORES["json_fields"]("[1]", "[1]")


def answers(*values):
    return [Answer(content=json.dumps(value)) for value in values]


def test_a_fields_figure_counts_the_rows_whose_reference_has_it():
    given = answers({"a": 1, "größe `x`": 2}, {"a": 2, "z": 1}, "no object")
    references = answers({"a": 1, "größe `x`": 3}, {"a": 2}, {"a": 3})
    assert _by_field(given, references) == {
        "json_fields.a": [1, 1, 0],
        "json_fields.größe %60x%60": [0, None, None],
    }


def test_keys_that_are_data_are_refused():
    references = answers(*({f"person {n}": 1} for n in range(51)))
    with pytest.raises(ScoreError, match="up to 50 fields"):
        _by_field(references, references)
