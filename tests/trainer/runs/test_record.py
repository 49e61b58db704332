"""`status` and `report` of a run folder whose files don't hold what the trainer writes."""

import json

import pytest

from tests.fixtures.run_folders import save, scored_files

SCORED = '{"prompt": "p", "before": "", "after": "", "exact_match": {"after": "1"}}'
CASES = [
    ("result.json", {"best": 3}, ": best is 3, and should be an object"),
    ("result.json", {"scores": {"json": {"after": "high"}}}, ": scores.json.after is"),
    (
        "result.json",
        {"held_out": {"choosing": []}},
        ": held_out.choosing is []",
    ),
    (
        "result.json",
        {"verdict": {"outcome": "fine", "evidence": ""}},
        ": verdict.outcome is",
    ),
    ("result.json", '{"steps": 4', ": is cut off"),
    ("result.json", "", ": is cut off"),
    ("run.json", {"recipe": {"train": {"seed": []}}}, ": recipe.train.seed has the wrong type"),
    ("run.json", {"steps": "many"}, ": steps is"),
    ("run.json", "[]", ": is cut off"),
    ("run.json", "", ": is cut off"),
    ("run.json", {"format": 99}, "b was written by a newer tunestack"),
    ("metrics.jsonl", '{"step": 1}\n{"step": 2, "loss": "low"}\n', ":2: loss is"),
    ("metrics.jsonl", '\0\0\n{"step": 2}\n', ":1: is cut off"),
    ("predictions.jsonl", SCORED, ":1: exact_match.after is"),
    ("predictions.jsonl", '{"prompt": "cu', ":1: is cut off"),
]


def damaged(name, change, **described):
    files = scored_files("x/b", [1] * 8)
    files["run.json"] = json.dumps(json.loads(files["run.json"]) | described)
    return files | {name: change if isinstance(change, str) else json.dumps(json.loads(files[name]) | change)}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "change", "message"), CASES)
def test_the_file_is_named_and_the_other_runs_are_shown(tunestack, tmp_path, name, change, message):
    save(tmp_path / "a", scored_files("x/a", [1] * 8))
    save(tmp_path / "b", damaged(name, change))
    message = f"error: b/{name}{message}" if message[0] == ":" else message
    shown = tunestack("status", "a", "b", "--json", code=2)
    assert [now["state"] for now in json.loads(shown.out)] == ["finished", "damaged"]
    assert message in shown.err and message in tunestack("report", "b", "a", code=2).err
    assert "better than its start" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_script_may_write_what_it_likes(tunestack, tmp_path):
    for name, change, _ in CASES:
        if name != "run.json":
            save(tmp_path / "b", damaged(name, change, script="mine.py"))
            assert "damaged" not in tunestack("status", "b").out
            tunestack("report", "b")


def test_a_file_that_cannot_be_opened_is_named(tunestack, tmp_path):
    save(tmp_path / "a", scored_files("x/a", [1]))
    (tmp_path / "a/metrics.jsonl").unlink()
    (tmp_path / "a/metrics.jsonl").mkdir()
    assert "a/metrics.jsonl: can't be used (Is a directory)" in tunestack("status", "a", code=2).err


def test_a_line_that_is_still_being_written_is_no_damage(tunestack, tmp_path):
    files = scored_files("x/a", [1], steps=2000)
    del files["result.json"]
    save(tmp_path / "a", files | {"metrics.jsonl": files["metrics.jsonl"] + '{"step": 20'})
    assert json.loads(tunestack("status", "a", "--json").out)[0]["step"] == 2000
