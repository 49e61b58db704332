import json

import pytest

from tests.fixtures.run_folders import run_files, save
from trainer.runs import integrity

pytestmark = pytest.mark.slow

MODEL = {"model/adapter_model.safetensors": "weights"}
CHECKPOINT = {"checkpoints/step-4/complete.json": "{}"}


def contents(folder):
    return {str(file.relative_to(folder)): file.read_text() for file in folder.rglob("*") if file.is_file()}


def test_a_second_fetch_brings_only_what_has_changed(gke, tmp_path):
    run = gke.experiment()
    gke.take_down()
    early = run_files(run, starts=[(60, 2)], ended={"attempt": 1})
    gke.upload(run, early | CHECKPOINT)
    shown = gke.tunestack("fetch", "x")
    assert shown.out == f"runs/{run}\n" and "isn't finished" in shown.err
    assert contents(tmp_path / "runs" / run) == early

    gke.bucket.blob(f"runs/{run}/ended.json").delete()
    late = run_files(run, done=100, starts=[(60, 2), (60, 0)], result={}) | MODEL
    gke.upload(run, late)
    assert "Fetching 5 of the 7 files" in gke.tunestack("fetch", run, "--checkpoints").err
    assert contents(tmp_path / "runs" / run) == late | CHECKPOINT
    assert "finished" in gke.command("status", "x").out


def test_damage_in_the_bucket_is_named_and_never_replaces_a_sound_copy(gke, tmp_path):
    run = gke.experiment()
    files = run_files(run, starts=[(60, 0)], result={}) | MODEL
    recorded = {"model_files": integrity.checksums(save(tmp_path / "saved", MODEL) / "model")}
    files["run.json"] = json.dumps(json.loads(files["run.json"]) | recorded)
    gke.upload(run, files)
    gke.tunestack("fetch", "x")
    gke.upload(run, dict.fromkeys(MODEL, "weigh\0\0"))
    assert (
        "adapter_model.safetensors: has changed" in gke.tunestack("fetch", "x", "--output", "b", code=2).err
    )
    gke.upload(run, {"result.json": '{"ste'})
    assert "result.json: is cut off" in gke.tunestack("fetch", "x", "--output", "c", code=2).err
    gke.tunestack("fetch", "x")
    assert contents(tmp_path / "runs" / run) == files


@pytest.mark.parametrize("own", [run_files("x/1", starts=[(5, None)]) | MODEL, {"notes.txt": "mine"}])
def test_a_local_run_or_another_folder_is_never_overwritten(gke, tmp_path, own):
    run = gke.experiment()
    gke.upload(run, run_files(run, result={}) | {"model/adapter_model.safetensors": "other"})
    folder = save(tmp_path / "runs" / run, own)
    assert "choose another --output" in gke.tunestack("fetch", "x", code=2).err
    assert contents(folder) == own
    assert gke.tunestack("fetch", "x", "--output", "copy").out == "copy\n"


def test_a_sweep_is_fetched_as_far_as_it_has_begun(gke, tmp_path):
    keys = {"environments": [gke.name], "compute": {"pool": "cpu"}}
    gke.workspace.experiment(sweep={"train.seed": [1, 2]}, **keys)
    assert "has written nothing yet" in gke.tunestack("fetch", "x", code=2).err
    begun = gke.workspace.load("sweep={}", "train.seed=2")
    gke.upload(begun.id, run_files(begun.id))
    assert gke.tunestack("fetch", "x", "--output", "all").out == f"all/{begun.hash}\n"


def test_a_report_reads_the_bucket_and_shows_the_cost(gke, tmp_path):
    run = gke.experiment()
    gke.upload(run, run_files(run, result={}))
    gke.tunestack("report", "x")
    price = gke.workspace.target(gke.name).environment.node("cpu").usd_per_hour
    assert f"<td>${price:.2f}</td>" in (tmp_path / "report.html").read_text()
