"""The forecast of `task: generate`, and of a student whose rows don't exist yet."""

import json

import pytest

from tests.fixtures.configs import LLAMA_8B, LLAMA_70B
from tunestack.plan.forecast import words
from tunestack.plan.forecast.diagnosis import refusals

pytestmark = pytest.mark.slow


@pytest.fixture
def generation(workspace, forecast):
    def of(config=LLAMA_8B, prompts=1500, header="id,question", **keys):
        workspace.write("data/new.csv", f"{header}\n" + "".join(f"{n},a b c\n" for n in range(prompts)))
        keys["data"] = {"prompts": "data/new.csv"} | keys.get("data", {})
        return forecast(config, defaults=True, task="generate", **keys)

    return of


def test_check_gives_the_rows_the_memory_the_time_and_the_ceiling(workspace, generation):
    generation(compute={"max_hours": 10})
    (run,) = json.loads(workspace.tunestack("check", "--json").stdout)["runs"]
    assert (run["fit"], run["rows"], list(run["hours_by_phase"])) == ("fits", 1500, ["starting", "answering"])
    parts = run["device_bytes_by_part"]
    assert parts["weights"] == pytest.approx(8.03e9 * 2, rel=0.01) and "optimizer" not in parts
    assert parts["cache"] > 4096 * 2 * 32 * 1024 * 2
    assert 0 < run["expected_usd"][0] < run["expected_usd"][1] < run["ceiling_usd"]


def test_the_time_follows_the_answers_and_the_ranks(generation):
    def hours(**keys):
        return generation(**{"prompts": 20_000} | keys).duration.phases["answering"][1]

    usual, several = hours(), {"generate": {"samples": 4, "score": "judge"}}
    judge = {"judge": {"url": "https://judge.example/v1", "model": "m", "rubric": "r"}}
    assert hours(compute={"nodes": 2}) == pytest.approx(usual / 2, rel=0.05)
    assert hours(**several, eval=judge) == pytest.approx(usual * 4, rel=0.05)
    assert hours(data={"max_rows": 2000}) == pytest.approx(usual / 10, rel=0.1)
    assert hours(generate={"max_new_tokens": 32}) < usual / 10
    assert words.amount(generation(**several, eval=judge)) == "1,500 rows, 4 answers each"


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"header": "id,mail"}, "data/new.csv"),
        ({"data": {"prompt": "{email}"}}, "has no 'email', which data.prompt names"),
        ({"generate": {"score": "exact_match"}}, "data/new.csv:2: has no answer for generate.score"),
        ({"config": LLAMA_70B}, "doesn't fit: with bf16, a copy of the model on each rank"),
        ({"prompts": 100_000, "compute": {"max_hours": 0.01}}, "lower generate.max_new_tokens"),
    ],
)
def test_what_cannot_be_answered_is_refused_before_it_is_paid_for(generation, keys, said):
    found = "\n".join(map(str, refusals([generation(**keys)])))
    assert said in found and "--" not in found


def test_check_reads_the_prompts_of_a_run_without_an_environment(workspace):
    workspace.write("data/new.csv", "id,mail\n1,a\n")
    workspace.experiment(
        task="generate", data={"prompts": "data/new.csv", "prompt": "{email}"}, environments=[]
    )
    assert (
        "has no 'email', which data.prompt names" in workspace.tunestack("check", "--offline", code=2).stderr
    )


def test_a_student_has_at_most_its_teachers_rows(workspace, generation, forecast):
    generation(prompts=700)
    (workspace.root / "experiments/x.yaml").rename(workspace.root / "experiments/teacher.yaml")
    student = forecast(data={"train": "run://teacher"})
    assert words.amount(student).startswith("at most 700 rows") and student.expected_usd
