"""Real ranks that are stopped, that hang, and whose storage or memory gives out."""

import json
import os
import re
import signal
from functools import partial

import pytest

from tests.fixtures import faults, training
from tests.fixtures.flaky_bucket import flaky_bucket
from tests.fixtures.training import assert_same_run, chats, write_rows
from trainer import variables
from trainer.runs.folder import write_json

pytestmark = pytest.mark.slow
start = partial(training.start, short_samples=True)

ENDLESS = {"train": {"max_steps": 10**6}, "checkpoint": {"every_steps": None}}


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chats(14))
    return {
        "model": str(quick_model),
        "method": "full",
        "data": {"train": data, "eval_fraction": 0.1},
        "train": {"max_steps": 6, "global_batch_size": 6, "learning_rate": 3e-3, "precision": "fp32"},
        "checkpoint": {"every_steps": 2},
    }


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("whole") / "run", recipe).succeeded()


@pytest.fixture
def cloud():
    with flaky_bucket() as front:
        yield front


def complete(run):
    return sorted(int(path.parent.name[5:]) for path in run.folder.glob("checkpoints/*/complete.json"))


def test_a_signal_in_the_middle_of_a_step_gives_the_step_up_and_saves_the_one_before(recipe, whole, tmp_path):
    fault = partial(
        faults.several, faults.small_files, partial(faults.in_step, 4, faults.signal_self, rank=1)
    )
    compute = {"micro_batch_size": 1, "sharding": "zero3"}
    run = start(tmp_path / "run", recipe, 2, fault=fault, compute=compute).wait()
    assert run.codes == [75, 75], run.output
    assert (complete(run), run.column("step")) == ([2, 3], [1, 2, 3])
    assert (run.folder / "checkpoints/step-3/weights-1.1.safetensors").exists()
    interrupted = run.json("logs/phases-00000.json")
    assert_same_run(start(run.folder, recipe).succeeded(), whole, 1e-4)
    billed = run.json("run.json")["billed_seconds"]
    assert all(billed[phase] > seconds > 0 for phase, seconds in interrupted.items())
    assert billed["training"] >= run.json("result.json")["seconds"] - 0.02


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (partial(faults.while_loading, faults.stuck_in_a_library), "stopped before training began"),
        (partial(faults.in_step, 2, faults.stuck_in_a_library, rank=1), "no time is left"),
    ],
    ids=["loading", "a long step"],
)
def test_all_ranks_stop_within_the_notice_whatever_they_are_doing(recipe, tmp_path, fault, said):
    run = start(tmp_path / "run", recipe, 2, {variables.NOTICE: "1"}, fault=fault).wait()
    assert run.codes == [75, 75], run.output
    assert all(said in log.read_text() for log in run.logs)


@pytest.mark.parametrize(("ended", "saved"), [(False, [2]), (True, [2, 3])], ids=["preempted", "stopped"])
def test_a_save_is_begun_only_if_the_time_left_allows_it(recipe, tmp_path, ended, saved):
    """The last save took all of the notice. A run that is stopped on purpose keeps its node for longer."""
    if ended:
        write_json(tmp_path / "run/ended.json", {})
    stop = partial(faults.in_step, 4, partial(faults.several, faults.wait_for_upload, faults.signal_self))
    fault = partial(faults.several, partial(faults.slow_disk, 2), stop)
    run = start(
        tmp_path / "run", recipe, 1, {variables.NOTICE: "2.5"}, fault=fault, compute={"micro_batch_size": 3}
    )
    assert run.wait().codes == [75], run.output
    assert complete(run) == saved
    assert ("not saving again" in run.output) != ended


def test_training_goes_on_during_an_upload_and_saves_do_not_pile_up(recipe, tmp_path):
    fault = partial(faults.while_writing, "weights-0*", partial(faults.wait_for, tmp_path / "go"))
    changes = ENDLESS | {"checkpoint": {"every_steps": None, "every_minutes": 1e-6}}
    run = start(tmp_path / "run", recipe, 2, fault=fault, **changes)
    run.wait_until(lambda: len(re.findall("eval loss", run.output)) > 4)
    assert [path.name for path in run.folder.glob("checkpoints/*")] == ["step-1"]
    assert complete(run) == []
    os.kill(run.processes[0].pid, signal.SIGTERM)
    (tmp_path / "go").touch()
    assert run.wait().codes == [75, 75], run.output
    assert complete(run)[-1] == len(run.metrics) > 8


def test_a_rank_that_falls_silent_ends_the_others(recipe, tmp_path):
    freeze = partial(faults.in_step, 3, partial(faults.signal_self, signal.SIGSTOP), rank=0)
    fault = partial(
        faults.several, partial(faults.impatient, SILENCE_SECONDS=2, FAREWELL_SECONDS=0.5), freeze
    )
    run = start(tmp_path / "run", recipe, 2, fault=fault)
    run.processes[1].join(600)
    run.processes[0].kill()
    assert run.codes[1] == 75, run.output
    assert "nothing was heard of rank 0" in run.output


def test_a_rank_that_hangs_ends_all_and_shows_where(recipe, tmp_path):
    impatient = partial(faults.impatient, STALL_SECONDS=2, STALL_FACTOR=0)
    fault = partial(faults.several, impatient, partial(faults.in_step, 2, faults.hang, rank=1))
    run = start(tmp_path / "run", recipe, 2, fault=fault).wait()
    assert run.codes == [75, 75], run.output
    assert "no rank did any work" in run.output and "in hang" in run.output


@pytest.mark.parametrize(("code", "file"), [("ENOTCONN", "exp_avg-1*"), ("ENOSPC", "complete.json")])
def test_storage_that_fails_during_a_save_leaves_the_checkpoint_before(recipe, whole, tmp_path, code, file):
    fault = partial(faults.while_writing, f"step-4/{file}", partial(faults.fail, code))
    changes = {"compute": {"sharding": "zero2"}, "checkpoint": {"keep": 1}}
    run = start(tmp_path / "run", recipe, 2, fault=fault, **changes).wait()
    assert run.codes == [75, 75], run.output
    assert "the storage failed" in run.output
    run = start(run.folder, recipe).succeeded()
    assert "resuming after step 2" in run.output
    assert_same_run(run, whole, 1e-4)


def test_ranks_that_wake_up_after_a_later_start_write_nothing(recipe, tmp_path):
    write_json(tmp_path / "run/logs/start-00001.json", {})
    overtake = partial(write_json, tmp_path / "run/logs/start-00002.json", {})
    fault = partial(faults.in_step, 2, overtake)
    run = start(tmp_path / "run", recipe, 1, {variables.START: "1"}, fault=fault).wait()
    assert run.codes == [75], run.output
    assert "a later start has taken over" in run.output
    assert {path.name for path in run.folder.iterdir()} == {"logs", "metrics.jsonl", "rows", "run.json"}
    assert len(run.metrics) < 2


def test_a_torn_result_is_written_again(recipe, whole, tmp_path):
    os.rename(whole.folder / "result.json", tmp_path / "result.json")  # noqa: PTH104
    (whole.folder / "result.json").write_text('{"steps": 6, "to')
    run = start(whole.folder, recipe).succeeded()
    assert run.json("result.json") == json.loads((tmp_path / "result.json").read_text())


def test_running_out_of_memory_halves_the_micro_batch_and_changes_no_loss(recipe, whole, tmp_path):
    fault = partial(faults.small_gpu, 1, rank=1, from_step=4)
    run = start(tmp_path / "run", recipe, 2, fault=fault).wait()
    assert run.codes == [76, 76], run.output  # on which the launcher does what follows
    run = start(run.folder, recipe, 2, {variables.HALVINGS: "1"}, fault=fault).succeeded()
    assert_same_run(run, whole, 1e-4)


def test_cublas_running_out_with_one_row_turns_checkpointing_on(recipe, whole, tmp_path):
    words = "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"
    fault = partial(
        faults.small_gpu, 0, from_step=4, unless_recomputing=True, error=RuntimeError, words=words
    )
    changes = {"fault": fault, "compute": {"micro_batch_size": 1}}
    assert start(tmp_path / "run", recipe, **changes).wait().codes == [77]
    run = start(tmp_path / "run", recipe, 1, {variables.RECOMPUTE: "1"}, **changes).succeeded()
    assert_same_run(run, whole, 1e-4)


def test_running_out_of_memory_with_one_checkpointed_row_is_refused_on_all_ranks(recipe, tmp_path):
    run = start(
        tmp_path / "run",
        recipe,
        2,
        fault=partial(faults.small_gpu, 0, rank=1),
        compute={"micro_batch_size": 1, "gradient_checkpointing": True},
    )
    assert "no smaller micro-batch would help; lower train.max_length" in run.refused()


def test_a_run_in_the_bucket_resumes_from_there(recipe, whole, cloud, tmp_path):
    environment = {"STORAGE_EMULATOR_HOST": cloud.url, variables.OUTPUT_URL: "gs://b/runs/x/1"}
    cloud.meddle = lambda method, path, body: 503 if b"step-4/" in body else None
    fault = partial(faults.impatient, bucket_seconds=1)
    run = start(tmp_path / "run", recipe, 2, environment, fault=fault, compute={"sharding": "zero3"}).wait()
    assert run.codes == [75, 75], run.output
    cloud.mend()
    run = start(run.folder, recipe, 2, environment).succeeded()
    assert "resuming after step 2" in run.output
    assert {name.partition("/")[0] for name in cloud.names("runs/x/1/checkpoints/")} == {"step-4", "step-6"}
    (run.folder / "model").mkdir()  # as the mount would show it
    (run.folder / "model/model.safetensors").write_bytes(cloud.read("runs/x/1/model/model.safetensors"))
    assert_same_run(run, whole, 1e-4)


def test_a_run_on_nfs_is_finished_only_once_its_result_is_in_the_bucket(recipe, cloud, tmp_path):
    environment = {"STORAGE_EMULATOR_HOST": cloud.url, variables.COPY_URL: "gs://b/runs/x/1"}
    write_json(tmp_path / "run/logs/start-00001.json", {})
    cloud.meddle = lambda method, path, body: 429 if b"metrics.jsonl" in body else None
    run = start(
        tmp_path / "run", recipe, 1, environment, fault=partial(faults.impatient, bucket_seconds=1)
    ).wait()
    assert run.codes == [75], run.output
    assert "result.json" not in [*cloud.names("runs/x/1/"), *os.listdir(run.folder)]  # noqa: PTH208
    cloud.mend()
    start(run.folder, recipe, 1, environment).succeeded()
    files = (
        path
        for path in run.folder.rglob("*")
        if path.is_file() and not {"checkpoints", "tokens"} & {*path.parts}
    )
    expected = {path.relative_to(run.folder).as_posix(): path.read_bytes() for path in files}
    assert {name: cloud.read(f"runs/x/1/{name}") for name in cloud.names("runs/x/1/")} == expected
