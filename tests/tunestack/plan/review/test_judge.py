"""What the review says of the rows that go to a judge."""

import pytest

from stacks.workloads.workload import Workload
from trainer.spec import Settings
from tunestack.plan.forecast.run import Forecast
from tunestack.plan.forecast.work import TrainingWork
from tunestack.plan.review.judge import judged_rows, sends
from tunestack.plan.review.markdown import Review
from tunestack.terraform import Plan, ResourceChange

JUDGE = {"url": "https://judge.example:8443/v1", "model": "wise", "rubric": "Kind.", "secret": "HF_TOKEN"}
WORK = TrainingWork(1000, 30, 3000, None, None, held_out=50, steps_per_epoch=10)
GRPO = {"task": "grpo", "rewards": ["judge"], "trl": {"num_generations": 4}}


@pytest.mark.parametrize(
    ("keys", "evaluation", "work", "rows"),
    [
        ({}, {"scores": ["judge"]}, WORK, 2 * 50),
        ({}, {"scores": ["judge"], "max_rows": 20}, WORK, 2 * 20),
        ({}, {"scores": ["judge"]}, None, 2 * 200),
        ({}, {"best": "judge", "every_steps": 5}, WORK, 7 * 50),
        ({}, {"best": "judge"}, None, None),
        ({}, {"scores": ["judge"], "shots": 4}, WORK, 3 * 50),
        ({}, {"scores": ["judge"], "shots": 4}, None, 3 * 200),
        ({}, {"best": "judge", "every_steps": 5, "shots": 4}, WORK, 8 * 50),
        (GRPO, {}, WORK, 4 * (3000 + 4 * 50)),
        (GRPO, {"scores": ["judge"]}, WORK, 4 * (3000 + 4 * 50) + 2 * 50),
        (GRPO, {}, None, None),
        ({"task": "generate", "generate": {"score": "judge", "samples": 3}}, {}, WORK, 3 * 1000),
    ],
)
def test_each_answer_that_is_judged_counts(keys, evaluation, work, rows):
    assert judged_rows(Settings(**keys, eval=evaluation | {"judge": JUDGE}), work) == rows


def test_the_review_names_the_host_the_secret_and_the_number(workspace, tmp_path):
    data = {"train": "data/rows.jsonl", "eval": "data/rows.jsonl"}
    workspace.experiment(data=data, eval={"scores": ["judge"], "judge": JUDGE}, compute={"pool": "l4"})
    run, target = workspace.load(env="dev"), workspace.target()
    added = {"triggers_replace": {"run": run.id, "release": "x"}}
    plan = Plan(
        tmp_path, [ResourceChange("terraform_data.settings_x", "terraform_data", "create", {}, added)]
    )
    review = Review(target, {"workloads": plan}, {}, {run.id: Forecast(Workload(target, run), work=WORK)})
    section = review.markdown().partition("### Sent to a judge")[2].partition("###")[0]
    assert f"`{run.id}` sends about 100 rows to `judge.example:8443` with the secret `HF_TOKEN`" in section
    assert sends(run.experiment.eval.judge, None) == "sends an unknown number of rows to `judge.example:8443`"
