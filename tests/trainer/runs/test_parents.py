"""Which of its parent's runs a child starts from."""

import json

import pytest

from tests.fixtures.run_folders import save, scored_files
from trainer import variables
from trainer.errors import BadInput
from trainer.runs.folder import RunFolder, write_json
from trainer.runs.parents import ParentCandidates, require_no_worse


@pytest.fixture
def sweep(tmp_path):
    """Gives each of two runs a file, and returns them as ranked by `exact_match`."""

    def write(**files):
        for run, (name, content) in files.items():
            write_json(tmp_path / run / name, content)
        return ParentCandidates(
            "run://sft", {f"sft/{run}": str(tmp_path / run) for run in "ab"}, "exact_match"
        )

    return write


def scored(value, loss=1):
    return "result.json", {"eval_loss_after": loss, "scores": {"exact_match": {"after": value}}}


def test_a_child_takes_the_best_run_and_keeps_it_once_it_has_begun(sweep, tmp_path):
    child = RunFolder(tmp_path / "child")
    assert sweep(a=scored(0.2, loss=0.1), b=scored(0.6)).record(child) == "sft/b"
    rescored = sweep(a=scored(0.9))
    assert rescored.record(child) == "sft/b" and rescored.model(child.path) == tmp_path / "b/model"
    assert rescored.choose(tmp_path / "another") == "sft/a"


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (("result.json", {"eval_loss_after": 0.1}), "sft/b has no value for it: the run finished before"),
        (("ended.json", {"message": "no memory"}), r"sft/b ended without a result \(no memory\)"),
        (("run.json", {}), "sft/b hasn't finished"),
    ],
)
def test_no_run_is_chosen_unless_all_can_be_ranked(sweep, tmp_path, other, message):
    with pytest.raises(BadInput, match=message):
        sweep(a=scored(0.9), b=other).record(RunFolder(tmp_path / "child"))
    assert not (tmp_path / "child").exists()


@pytest.mark.parametrize(
    ("recipe", "key"),
    [
        ({"model": "run://sft"}, "model"),
        ({"model": "run://sft/b"}, "model"),
        ({"model": "org/model", "rewards": ["mine.py:length", "run://sft/b"]}, "rewards"),
    ],
)
def test_a_worse_result_is_refused_until_the_child_has_saved(tmp_path, monkeypatch, recipe, key):
    folders = {run: str(tmp_path / run) for run in ("sft/a", "sft/b")}
    save(tmp_path / "sft/a", scored_files("sft/a", [0] * 9))
    save(tmp_path / "sft/b", scored_files("sft/b", [1] + [0] * 8, before=[1] * 9))
    monkeypatch.setenv(variables.RECIPE, json.dumps(recipe))
    monkeypatch.setenv(variables.PATHS, json.dumps({"run://sft/b": str(tmp_path / "sft/b/model")}))
    if recipe["model"] == "run://sft":
        monkeypatch.setenv(variables.PARENT, ParentCandidates("run://sft", folders, "exact_match").encode())
    child = RunFolder(tmp_path / "child")
    with pytest.raises(BadInput, match=f"{key}: its parent sft/b is worse than its start: .*accept_worse"):
        require_no_worse(child)
    save(child.path, {"checkpoints/step-3/complete.json": "{}"})
    require_no_worse(child)
