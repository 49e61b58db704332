"""`tunestack run` of a student, which first runs its teacher, and the other commands on their results."""

import json

import pytest

from tests.fixtures.training import WORDS
from tests.fixtures.workspace import read_lines
from tunestack.local.paths import run_folder

pytestmark = pytest.mark.slow


def test_a_student_trains_on_its_teachers_answers_and_knows_which_held_out_rows_it_saw(workspace, teacher):
    things = [f"{WORDS[number % 12]} thing {number}" for number in range(30)]
    workspace.write("data/new.csv", "thing\n" + "".join(f"{thing}\n" for thing in things))
    workspace.write("data/gold.csv", "thing,gold\n" + "".join(f"{each},red\n" for each in [*things, "other"]))
    prompts = {"prompts": "data/new.csv", "prompt": "Describe {thing}.", "system": "Be brief."}
    workspace.experiment(
        "teacher", task="generate", model=str(teacher), data=prompts, generate={"max_new_tokens": 8}
    )
    data = {"train": "run://teacher", "eval": "data/gold.csv", "columns": {"completion": "gold"}}
    workspace.experiment(model=str(teacher), data=data | {"prompt": "{thing}?"}, train={"max_steps": 1})
    assert "First its parent, teacher/" in workspace.tunestack("run", "x").stderr
    answered, trained = (run_folder(workspace.load(name=name)) for name in ("teacher", "x"))
    kept = len(read_lines(answered / "dataset/rows.jsonl"))
    result = json.loads((trained / "result.json").read_text())
    assert result["rows"]["read"] - 31 == result["held_out"]["trained"] == kept > 0

    [status] = json.loads(workspace.tunestack("status", "teacher", "--json").stdout)
    assert (status["state"], status["step"], status["steps"], status["verdict"]) == ("finished", 30, 30, None)
    assert status["note"].startswith(f"answered 30, and kept {kept} for training; left out: ")
    workspace.tunestack("report", "teacher")
    assert status["note"] in (workspace.root / "report.html").read_text()
    assert "trained no model; its answers are in" in workspace.tunestack("merge", "teacher", code=2).stderr

    (answered / "dataset/rows.jsonl").write_text('{"thing": "a", "completion": "b"}\n')
    for arguments in ("teacher",), ("x", "--set", "train.seed=1"):
        assert (
            "rows.jsonl: has changed since the run saved it"
            in workspace.tunestack("run", *arguments, code=2).stderr
        )
