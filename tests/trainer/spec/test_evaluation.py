"""The keys of the `eval` block that only measure."""

import pytest

from trainer.spec import Recipe

MEASURING = [{"shots": 4}, {"benchmarks": ["piqa", "./own"], "benchmark_rows": 9}]


def recipe(task="sft", **keys):
    rewards = ["rewards.py:right"] if task == "grpo" else []
    return Recipe(model="a/b", data={"train": "a", "eval": "b"}, task=task, rewards=rewards, eval=keys)


@pytest.mark.parametrize("keys", MEASURING)
@pytest.mark.parametrize("deciding", [{}, {"best": "loss"}, {"best": "json", "patience": 2}])
def test_they_do_not_change_a_runs_id(keys, deciding):
    measured = recipe(scores=["json"], **deciding, **keys)
    assert not list(measured.problems())
    assert measured.result_keys() == recipe(scores=["json"], **deciding).result_keys()


@pytest.mark.parametrize(
    ("task", "keys", "message"),
    [
        ("sft", {"shots": 2}, "eval.shots: has no effect without eval.scores"),
        ("reward", {"shots": 2}, "eval.shots: a reward model writes no answers"),
        ("grpo", {"shots": 2, "scores": ["json"]}, "eval.shots: task: grpo trains on no answers"),
        ("reward", {"benchmarks": ["piqa"]}, "eval.benchmarks: a reward model writes no text"),
        ("sft", {"benchmark_rows": 9}, "eval.benchmark_rows: has no effect without eval.benchmarks"),
    ],
)
def test_one_that_cannot_work_is_refused(task, keys, message):
    (problem,) = recipe(task, **keys).problems()
    assert str(problem).startswith(message)
