"""Verdicts of a judge that can't be read never make a run look better."""

import pytest

from trainer.runs.verdict import with_verdict

UP, DOWN, SAME = (0.2, 0.8), (0.8, 0.2), (0.5, 0.5)


def lines(*pairs, unreadable=True):
    return [
        {
            "judge": {"before": before, "after": after}
            | ({"unreadable": True} if unreadable and None in (before, after) else {}),
            "json": {"before": 0, "after": 1},
        }
        for before, after in pairs
    ]


@pytest.mark.parametrize(
    ("rows", "scores", "outcome"),
    [
        (lines(*[UP] * 20, (0.2, None)), ["judge"], "better"),
        (lines(*[UP] * 8, *[(0.9, None)] * 8), ["judge"], "not measured"),
        (lines(*[UP] * 8, *[(None, 0.1)] * 8), ["judge"], "not measured"),
        (lines(*[UP] * 8, *[(0.9, None)] * 8, unreadable=False), ["judge"], "better"),  # a function so named
        (lines(*[SAME] * 20, (0.9, None)), ["judge"], "no clear change"),
        (lines(*[SAME] * 20, *[(0.9, None)] * 8), ["json", "judge"], "not measured"),
        (lines(*[DOWN] * 8, *[(0.9, None)] * 8), ["judge"], "worse"),
    ],
)
def test_a_verdict_stands_only_if_no_unreadable_one_could_have_made_it_worse(rows, scores, outcome):
    verdict = with_verdict({"steps": 1, "scores": dict.fromkeys(scores)}, rows)["verdict"]
    assert verdict["outcome"] == outcome
    assert ("verdicts unreadable" in verdict["evidence"]) == ("unreadable" in rows[-1]["judge"])


@pytest.mark.parametrize(
    ("share", "weight", "outcome"), [(0.1, 1, "better"), (0.4, 1, "not measured"), (0.1, 4, "not measured")]
)
def test_a_rewards_gain_must_exceed_what_its_unreadable_verdicts_could_account_for(share, weight, outcome):
    test = {"by": "reward", "rows": 50, "better": 40, "worse": 10, "p_value": 0.001, "total": 15}
    result = {"eval_reward_before": 0.4, "eval_reward_after": 0.7, "held_out_test": test}
    result |= {"eval_unreadable_rewards_after": share, "judge_weight": weight}
    assert with_verdict(result, [])["verdict"]["outcome"] == outcome
