"""`tunestack run` of an experiment whose model is `run://NAME`."""

from dataclasses import replace

import pytest

from tests.fixtures.run_folders import save, scored_files
from trainer.runs.folder import write_json
from tunestack.local.paths import local_paths, run_folder

pytestmark = pytest.mark.slow

STAGE = """
import os, pathlib, sys
model = pathlib.Path(os.environ["TUNESTACK_OUTPUT"], "model")
model.mkdir()
earlier = os.environ.get("TUNESTACK_MODEL")
(model / "stages").write_text((pathlib.Path(earlier, "stages").read_text() if earlier else "") + sys.argv[1])
"""


def stage(workspace, name, **keys):
    workspace.write("stage.py", STAGE)
    keys = {"script": "stage.py", "args": [name], "compute": {"runtime": "jax"}} | keys  # starts at once
    workspace.write(f"experiments/{name}.yaml", keys)


def test_a_chain_runs_from_its_first_unfinished_parent_and_stops_at_a_failure(workspace):
    stage(workspace, "a")
    workspace.write("fails.py", "raise SystemExit(2)")
    stage(workspace, "b", model="run://a", script="fails.py")
    stage(workspace, "c", model="run://b")
    assert "didn't finish, so nothing starts from it" in workspace.tunestack("run", "c", code=2).stderr
    stage(workspace, "b", model="run://a")
    done, folder = workspace.tunestack("run", "c"), run_folder(workspace.load(name="c"))
    assert done.stdout == f"{folder}\n" and "First its parent, a/" not in done.stderr
    assert (folder / "model/stages").read_text() == "abc"


def test_a_child_refuses_a_parent_whose_model_or_data_has_changed(workspace):
    workspace.write("nfs/rows.txt", "one")
    stage(workspace, "a", data={"train": "nfs://rows.txt"})
    stage(workspace, "b", model="run://a")
    workspace.tunestack("run", "a")
    (run_folder(workspace.load(name="a")) / "model/stages").write_text("z")
    assert "model/stages: has changed" in workspace.tunestack("run", "b", code=2).stderr
    workspace.write("nfs/rows.txt", "two")
    assert "'nfs://rows.txt' has changed since a/" in workspace.tunestack("run", "b", code=2).stderr


def test_a_child_takes_a_worse_result_only_when_told_to(workspace):
    workspace.experiment("sft")
    stage(workspace, "b", model="run://sft")
    child = workspace.load(name="b")
    (parent,) = child.parent.runs
    save(run_folder(parent), scored_files(parent.id, [0] * 8, before=[1] * 8) | {"model/stages": "a"})
    refused = workspace.tunestack("run", "b", code=2).stderr
    assert f"{parent.id} is worse than its start: exact_match fell from 1.0000 to 0.0000" in refused
    workspace.tunestack("run", "b", "--set", "accept_worse=true")
    assert (run_folder(child) / "model/stages").read_text() == "ab"


def test_every_rank_starts_from_the_best_run_of_a_sweep_once_all_can_be_ranked(workspace):
    data = {"train": "data/rows.jsonl", "eval_fraction": 0.5}
    workspace.experiment("sft", data=data, eval={"scores": ["json"]}, sweep={"train.seed": [1, 2]})
    # In one write, since mpirun joins the ranks' output as it comes.
    source = "import os; os.write(1, b'from %b\\n' % os.environb[b'TUNESTACK_MODEL'])"
    workspace.script(source, model="run://sft", compute={"kind": "mpijob", "nodes": 2})
    child = workspace.load()
    worse, best = map(run_folder, child.parent.runs)
    for folder in worse, best:
        (folder / "model").mkdir(parents=True)
    write_json(worse / "result.json", {"scores": {"json": {"after": 0.1}}})
    write_json(best / "result.json", {"eval_loss_after": 1})
    assert "finished before that score was added" in workspace.tunestack("run", "x", code=2).stderr

    write_json(best / "result.json", {"scores": {"json": {"after": 0.5}}})
    done = workspace.tunestack("run", "x")
    assert (done.stdout + done.stderr).count(f"from {best}/model") == 2
    write_json(worse / "result.json", {"scores": {"json": {"after": 0.9}}})
    assert local_paths(child)["run://sft"] == str(best / "model")
    assert local_paths(replace(child, parent=None), run_folder(child)) == local_paths(child)
