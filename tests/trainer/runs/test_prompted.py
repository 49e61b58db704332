"""What a result says of tuning against prompting."""

import pytest

from trainer.runs.prompted import PromptedResult


@pytest.mark.parametrize(
    ("total", "p_value", "score", "result", "finding"),
    [
        (8, 0.01, {}, {}, "tuning beat prompting"),
        (-8, 0.01, {}, {}, "prompting beat tuning"),
        (3, 0.25, {}, {}, "no clear difference"),
        (8, 0.01, {"short_of_room": 7}, {}, "tuning leads, but 7 prompted answers ran out of room"),
        (8, 0.01, {}, {"held_out": {"flattered": True}}, "tuning leads, but its figure is flattered"),
    ],
)
def test_tuning_wins_only_beyond_noise_and_on_fair_terms(total, p_value, score, result, finding):
    test = {"rows": 20, "better": 8, "worse": 0, "p_value": p_value, "total": total}
    scores = {"json": {"prompted": 0.5, "after": 0.75, "test": test, **score}}
    found = PromptedResult.of(result | {"prompted": {"shots": 2, "fewer_shots": 3, "scores": scores}})
    assert found.lines == [
        f"json: 0.5000 untrained with 2 shots, 0.7500 tuned; {finding} (p = {p_value:.3f})",
        "3 of the rows got fewer shots, as the model has no room for more",
    ]


@pytest.mark.parametrize("stated", [None, 3, {"scores": {"json": []}}, {"scores": {"json": {"after": "x"}}}])
def test_a_result_of_an_earlier_release_or_a_script_has_none(stated):
    assert PromptedResult.of({"prompted": stated}) is None
