"""A run that is stopped and started again, on whatever hardware, ends like one that never stopped."""

import os
import signal
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from tests.fixtures.training import as_if_killed, assert_same_run, chats, preferences, start, write_rows
from trainer.checkpoints.staging import StagingFolder
from trainer.checkpoints.store import SavedCheckpoint
from trainer.tasks.state import History
from trainer.train.resume import ResumePoint, TrainedState

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    data = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chats(14))
    return {
        "model": str(quick_model),
        "method": "full",
        "data": {"train": data, "eval_fraction": 0.2},
        "train": {"max_steps": 8, "global_batch_size": 5, "learning_rate": 3e-3, "precision": "fp32"},
        "checkpoint": {"every_steps": 2, "keep": 3},
    }


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("whole") / "run", recipe).succeeded()


def checkpoints(run):
    return sorted(path.name for path in (run.folder / "checkpoints").iterdir())


def test_only_the_newest_checkpoints_are_kept(whole):
    assert checkpoints(whole) == ["step-4", "step-6", "step-8"]


def test_a_run_moves_from_one_sharding_and_number_of_ranks_to_another(recipe, whole, tmp_path):
    run = whole
    for step, ranks, sharding in (4, 3, "zero3"), (5, 2, "zero2"), (6, 2, "zero3"), (7, 2, "ddp"):
        folder = as_if_killed(run, tmp_path / f"from-{step}", step)
        changes = {"compute": {"sharding": sharding}, "checkpoint": {"every_steps": 1, "keep": 4}}
        run = start(folder, recipe, ranks, **changes).succeeded()
        assert f"resuming after step {step}" in run.output
        assert_same_run(run, whole, 1e-4)
        assert run.json("result.json")["samples"] == whole.json("result.json")["samples"]


def test_damaged_checkpoints_are_passed_over(recipe, whole, tmp_path):
    folder = as_if_killed(whole, tmp_path / "run", 8)
    (folder / "checkpoints/step-8/complete.json").unlink()
    (folder / "run.json").write_text('{"format": 1, "ru')
    weights = folder / "checkpoints/step-6/weights-0.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"junk")
    run = start(folder, recipe).succeeded()
    assert "step-6: weights-0.safetensors is missing or damaged" in run.output
    assert "resuming after step 4" in run.output
    assert_same_run(run, whole, 1e-6)


def test_a_full_disk_leaves_the_run_resumable(recipe, whole, tmp_path):
    folder = as_if_killed(whole, tmp_path / "run", 4)
    (folder / "metrics.jsonl").unlink()
    (folder / "metrics.jsonl").symlink_to("/dev/full")
    run = start(folder, recipe, 2).wait()
    assert run.codes == [75, 75], run.output
    (folder / "metrics.jsonl").unlink()
    assert "resuming after step 4" in start(folder, recipe).succeeded().output


def test_a_run_killed_after_its_last_step_only_saves_its_model(recipe, whole, tmp_path):
    run = start(as_if_killed(whole, tmp_path / "run", 8), recipe).succeeded()
    assert run.json("result.json") == whole.json("result.json")
    assert_same_run(run, whole, 0)


def test_sigterm_to_one_rank_makes_all_save_and_stop(recipe, tmp_path):
    changes = {"method": "lora", "train": {"max_steps": 10**6, "schedule": "constant", "warmup_ratio": 0}}
    run = start(tmp_path / "run", recipe, 2, checkpoint={"every_steps": None}, **changes)
    run.wait_until(lambda: "tokens/s" in run.output)
    os.kill(run.processes[1].pid, signal.SIGTERM)
    assert run.wait().codes == [75, 75], run.output
    step = len(run.metrics)
    assert checkpoints(run) == [f"step-{step}"]

    again = start(run.folder, recipe, 2, checkpoint={"every_steps": None, "every_minutes": 1e-3}, **changes)
    again.wait_until(lambda: "saved checkpoint" in again.output)
    again.processes[0].kill()
    assert again.wait().codes == [-signal.SIGKILL, 75], again.output
    assert f"resuming after step {step}" in again.output


@pytest.mark.parametrize(
    ("changes", "tolerance"),
    [
        ({"method": "lora", "lora": {"dropout": 0.3}}, 1e-6),
        ({"method": "lora", "task": "dpo"}, 1e-6),
        ({"train": {"optimizer": "adamw-8bit"}}, 1e-3),
        ({"train": {"optimizer": "adamw-8bit", "precision": "bf16"}, "compute": {"sharding": "zero3"}}, 2e-2),
    ],
    ids=["dropout", "dpo", "8-bit", "8-bit under zero3"],
)
def test_other_kinds_of_run_resume_too(recipe, tmp_path, changes, tolerance):
    recipe = recipe | {"checkpoint": {"every_epochs": 1}}
    if changes.get("task") == "dpo":
        changes = changes | {"data": {"train": write_rows(tmp_path / "pairs.jsonl", preferences(14))}}
    ranks = 2 if "compute" in changes else 1
    whole = start(tmp_path / "whole", recipe, ranks, **changes).succeeded()
    assert checkpoints(whole) == ["step-3", "step-6"]
    assert whole.column("eval_loss")[-1] < whole.json("result.json")["eval_loss_before"]
    run = start(as_if_killed(whole, tmp_path / "run", 3), recipe, ranks, **changes).succeeded()
    assert_same_run(run, whole, tolerance)


def test_offloaded_moments_keep_32_bits_whatever_the_optimizer(recipe, tmp_path):
    offloaded = {"sharding": "zero2", "offload": True}
    plain, asked = (
        start(
            tmp_path / name, recipe, compute=offloaded, train={"max_steps": 3, "optimizer": name}
        ).succeeded()
        for name in ("adamw", "adamw-8bit")
    )
    assert asked.column("loss") == plain.column("loss") and "so they keep 32 bits" in asked.output


def test_other_settings_are_refused_and_nothing_is_lost(recipe, tmp_path):
    recipe = recipe | {
        "data": {"train": write_rows(tmp_path / "rows.jsonl", chats(4))},
        "train": {"max_steps": 2},
    }
    folder = as_if_killed(start(tmp_path / "whole", recipe).succeeded(), tmp_path / "run", 2)
    files = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert "other settings" in start(folder, recipe, train={"seed": 1}).refused()
    assert files == {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_loss_scale_of_fp16_moves_between_ddp_and_zero(tmp_path):
    """Only a GPU trains in fp16."""
    ddp, zero = torch.amp.GradScaler("cpu", init_scale=128), SimpleNamespace(cur_scale=1)
    resume = ResumePoint(SavedCheckpoint(4, tmp_path, []))
    TrainedState(Mock(), Mock(last_epoch=3), torch_scaler=ddp).save(StagingFolder(tmp_path), History(), {})
    resume.restore(sharded := TrainedState(Mock(), Mock(), zero_scaler=zero))
    assert zero.cur_scale == 128
    sharded.tensors.load.assert_called_once_with([], 3)

    zero.cur_scale = 32
    sharded.save(StagingFolder(tmp_path), History(), {})
    resume.restore(TrainedState(Mock(), Mock(), torch_scaler=ddp))
    assert ddp.get_scale() == 32
