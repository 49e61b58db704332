"""Run folders that released commits wrote open and resume. The files in stored/ are never made again."""

import json
import shutil

import pytest
import yaml

from tests.fixtures.training import start
from tests.fixtures.workspace import ROOT, Folder, read_lines

STORED = ROOT / "tests/stored/format-1"
RELEASES = "84e6d50", "9696ac1"

pytestmark = pytest.mark.slow


@pytest.fixture
def workspace(tmp_path):
    return Folder(shutil.copytree(STORED, tmp_path / "workspace"))


def resume(workspace, experiment, folder):
    recipe = yaml.safe_load((workspace.root / f"experiments/{experiment}.yaml").read_text())
    paths = {name: str(workspace.root / name) for name in ("model", recipe["data"]["train"])}
    return start(
        workspace.root / folder, recipe, environment={"TUNESTACK_PATHS": json.dumps(paths)}
    ).succeeded()


def test_the_command_resumes_a_run_under_its_id(workspace):
    done = workspace.tunestack("run", "stored", "--output", "interrupted")
    assert "resuming after step 3" in done.stderr
    losses = [line["loss"] for line in read_lines(workspace.root / "interrupted/metrics.jsonl")]
    assert losses == pytest.approx(json.loads((workspace.root / "uninterrupted.json").read_text()), abs=1e-3)


@pytest.mark.parametrize("release", RELEASES)
def test_a_run_keeps_its_split_its_length_and_its_schedule(workspace, release):
    run = resume(workspace, "counting", f"{release}/interrupted")
    expected = read_lines(STORED / release / "finished/metrics.jsonl")
    assert "resuming after step 2" in run.output and "no longer compare" not in run.output
    for column in "tokens", "learning_rate", "loss", "eval_loss":
        assert run.column(column) == pytest.approx(
            [line[column] for line in expected if column in line], rel=1e-5
        )
    assert (run.json("run.json")["format"], run.json("run.json")["recipe"]["train"]["max_length"]) == (
        2,
        1024,
    )

    for name in "model", "checkpoints/step-4":  # It is cut off again, and its data is gone by then.
        shutil.rmtree(run.folder / name)
    (run.folder / "result.json").unlink()
    (workspace.root / "counting.jsonl").unlink()
    again = resume(workspace, "counting", f"{release}/interrupted")
    assert again.column("loss") == pytest.approx([line["loss"] for line in expected], rel=1e-5)


def test_a_run_whose_rows_are_read_differently_goes_on_and_says_so(workspace):
    before = read_lines(STORED / "84e6d50/masked/metrics.jsonl")
    run = resume(workspace, "masked", "84e6d50/masked")
    assert run.column("step") == [1, 2, 3] and run.column("loss")[:2] == [line["loss"] for line in before]
    assert run.column("earlier_eval_loss") == [line["eval_loss"] for line in before]
    assert "eval_loss_before" not in run.json("result.json")
    for text in run.output, (run.folder / "model/README.md").read_text():
        assert "rows differ since step 2, so its held-out figures no longer compare" in text


def test_finished_runs_open_and_know_what_they_were_trained_on(workspace):
    folders = [f"{release}/finished" for release in RELEASES]
    for folder, shown in zip(
        folders, json.loads(workspace.tunestack("status", *folders, "--json").stdout), strict=True
    ):
        result = json.loads((STORED / folder / "result.json").read_text())
        assert (shown["state"], shown["held_out"]["loss"]["after"]) == ("finished", result["eval_loss_after"])
    done = workspace.tunestack("score", folders[1], "--data", "counting.jsonl", "--max-rows", "4")
    assert "60 of 80 held-out rows were trained on" in done.stdout
