"""`tunestack compare`, on two real runs that have each learned one JSON answer."""

# ruff: noqa: F811

import json
import shutil

import pytest
from typer.testing import CliRunner

from tests.fixtures.judge import completion, judge, verdict  # noqa: F401
from tests.fixtures.training import start
from tests.fixtures.workspace import read_lines
from trainer import variables
from trainer.errors import BadInput
from tunestack.cli import app

pytestmark = pytest.mark.slow
TEAM = "Team|@x"  # a name that would break a Markdown table
FIGURE = "json_fields.Team%7C%40x"


def write_table(path, numbers, team):
    path.write_text(f"Text,{TEAM},Urgent\n" + "".join(f"secret thing {n},{team},no\n" for n in numbers))
    return str(path)


@pytest.fixture(scope="module")
def runs(quick_model, tmp_path_factory):
    """The first says red, and the second, which has a system prompt and other words around the text, blue."""
    folder = tmp_path_factory.mktemp("runs")

    def started(team, numbers, **data):
        data |= {"train": write_table(folder / f"{team}.csv", numbers, team), "eval_fraction": 0.4}
        recipe = {
            "model": str(quick_model),
            "method": "full",
            "data": data | {"columns": {"completion": [TEAM, "Urgent"]}},
            "train": {"max_steps": 70, "global_batch_size": 2, "learning_rate": 1e-2, "precision": "fp32"},
            "eval": {"scores": ["json_fields"], "max_new_tokens": 48, "every_steps": 70},
        }
        return start(folder / team, recipe)

    red = started("red", range(30), prompt="{Text}")
    blue = started("blue", range(20, 100), prompt="Sort: {Text}", system="Be brief.")
    return red.succeeded(), blue.succeeded()


@pytest.fixture
def compare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variables.PATHS, "{}")

    def run(old, new, *options):
        folders = (str(getattr(each, "folder", each)) for each in (old, new))
        return CliRunner().invoke(app, ["compare", *folders, *options], catch_exceptions=False)

    return run


def held_out(run):
    return {int(line["prompt"].split()[-1]) for line in read_lines(run.folder / "predictions.jsonl")}


def test_a_run_reports_each_field(runs):
    red, _ = runs
    learnt = {"before": 0, "after": 1}
    assert red.json("result.json")["scores"] == dict.fromkeys(
        ["json_fields", FIGURE, "json_fields.Urgent"], learnt
    )
    assert read_lines(red.folder / "predictions.jsonl")[0][FIGURE] == learnt
    assert f"| `{FIGURE}` | 0.0000 | 1.0000 |" in (red.folder / "model/README.md").read_text()


def test_the_new_runs_held_out_rows_show_it_to_be_better(runs, compare):
    red, blue = runs
    done = compare(red, blue, "--json", "--gate")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["verdict"], found["worse_rows"]) == (0, "better", [])
    assert (found["rows"], found["seen_rows"]) == (len(held_out(blue)), 80 - len(held_out(blue)))
    means = {name: (each["old"]["mean"], each["new"]["mean"]) for name, each in found["scores"].items()}
    assert means == {"json_fields": (0.5, 1), FIGURE: (0, 1), "json_fields.Urgent": (1, 1)}


def test_a_worse_run_fails_the_gate_on_the_rows_that_neither_was_trained_on(runs, compare, tmp_path):
    red, blue = runs
    write_table(tmp_path / "rows.csv", range(10, 110), "red")
    unseen = sorted({*held_out(red), *held_out(blue), *range(100, 110)} - set(range(10)))
    done = compare(red, blue, "--data", "rows.csv", "--json", "--gate")
    found = json.loads(done.stdout)
    assert (done.exit_code, found["verdict"]) == (1, "worse")
    assert [row["place"] for row in found["worse_rows"]] == [f"rows.csv:{n - 8}" for n in unseen]
    assert found["worse_rows"][0] == {
        "place": f"rows.csv:{unseen[0] - 8}",
        "prompt": f"Sort: secret thing {unseen[0]}",
        **dict.fromkeys(["reference", "old"], json.dumps({TEAM: "red", "Urgent": "no"})),
        "new": json.dumps({TEAM: "blue", "Urgent": "no"}),
        "fallen": ["json_fields", FIGURE],
    }


def test_only_the_terminal_gets_the_rows_text(runs, compare, tmp_path):
    write_table(tmp_path / "rows.csv", range(200, 240), "red")
    text, markdown = (
        compare(*runs, "--data", "rows.csv", "--max-rows", "12", *more) for more in ([], ["--markdown"])
    )
    assert text.exit_code == markdown.exit_code == 0
    assert text.stdout.count("Sort: secret thing") == 10 and "--json lists the other 2." in text.stdout
    assert (
        f"| `{FIGURE}` | 1.000 (0.758 to 1.000) | 0.000 (0.000 to 0.242) | 0 | 12 | worse, "
        in markdown.stdout
    )
    assert (
        "12 got worse" in markdown.stdout and "secret" not in markdown.stdout and "@" not in markdown.stdout
    )


@pytest.mark.parametrize("numbers", [range(200, 205), []], ids=["five rows", "only trained ones"])
def test_too_few_rows_fail_the_gate_with_2(runs, compare, tmp_path, numbers):
    red, blue = runs
    write_table(tmp_path / "rows.csv", [*numbers, *set(range(20)) - held_out(red)], "red")
    done = compare(red, blue, "--data", "rows.csv", "--gate")
    assert done.exit_code == 2 and "too few" in done.stdout and "Name at least 20 rows" in done.stdout


def test_a_file_that_lacks_a_column_is_refused_before_any_answer(runs, compare, tmp_path):
    (tmp_path / "rows.csv").write_text("Text,Urgent\nthing,no\n")
    with pytest.raises(BadInput, match=r"rows.csv.*Team"):
        compare(*runs, "--data", "rows.csv")


def test_a_damaged_model_is_refused(runs, compare, tmp_path):
    copy = shutil.copytree(runs[0].folder, tmp_path / "copy")
    (copy / "model/model.safetensors").write_bytes(b"")
    with pytest.raises(BadInput, match=r"model.safetensors"):
        compare(copy, runs[1])


def test_a_judge_is_asked_about_each_pair_twice_and_its_reasons_stay_out_of_markdown(
    runs, compare, judge, tmp_path
):
    def prefers_red(material):
        if "thing 200" in str(material["prompt"]):
            return completion("Both are fine.")
        return verdict("Red suits a secret.", winner="first" if "red" in material["first"] else "second")

    judge.script = prefers_red
    write_table(tmp_path / "rows.csv", range(200, 208), "red")
    new, options = (
        shutil.copytree(runs[1].folder, tmp_path / "new"),
        ("--data", "rows.csv", "--score", "judge"),
    )
    with pytest.raises(BadInput, match=r"eval.judge: is required"):
        compare(runs[0], new, *options)
    described = runs[1].json("run.json")
    described["recipe"]["eval"]["judge"] = judge.block
    (new / "run.json").write_text(json.dumps(described))

    done = compare(runs[0], new, *options, "--markdown", "--gate")
    assert "up to 8 pairs of answers, with their rows, go to the judge, wise-1 at 127.0.0.1" in done.stderr
    assert (done.exit_code, len(judge.asked)) == (1, 16) and "secret" not in done.stdout
    assert "| `judge` | 1.000 (0.646 to 1.000) | 0.000 (0.000 to 0.354) | 0 | 7 | worse" in done.stdout
    assert "verdict on 1 of 8 pairs can't be read" in done.stdout
    assert compare(runs[0], new, *options).stdout.count("Red suits a secret.") == 7 and len(judge.asked) == 18
