"""Weights & Biases and MLflow, through their real clients and with no server. TensorBoard is in test_sft."""

import json

import pytest

from tests.fixtures.training import chats, start, write_rows
from trainer import variables
from trainer.runs.folder import RunFolder
from trainer.train import tracking

pytestmark = pytest.mark.slow


@pytest.fixture
def recipe(quick_model, tmp_path):
    data = {"train": write_rows(tmp_path / "rows.jsonl", chats(4))}
    return {"model": str(quick_model), "data": data, "train": {"max_steps": 3}}


def test_wandb_and_mlflow_get_the_run(recipe, tmp_path):
    environment = {
        variables.RUN: "support/abc",
        "MLFLOW_TRACKING_URI": (tmp_path / "mlflow").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_DIR": str(tmp_path),
        "WANDB_CACHE_DIR": str(tmp_path),
        "WANDB_CONFIG_DIR": str(tmp_path),
    }
    run = start(
        tmp_path / "run", recipe, environment=environment, trl={"report_to": ["wandb", "mlflow"]}
    ).succeeded()
    (losses,) = tmp_path.glob("mlflow/*/*/metrics/loss")
    assert [float(line.split()[1]) for line in losses.read_text().splitlines()] == run.column("loss")
    assert run.column("mean_token_accuracy") and not list(tmp_path.glob("mlflow/*/*/metrics/*accuracy"))
    (log,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert b"support/abc" in log.read_bytes() and b"train/loss" in log.read_bytes()
    assert log.stem == "run-" + json.loads((tmp_path / "run/run.json").read_text())["wandb_run_id"]


def test_each_folder_of_a_run_has_a_wandb_run_of_its_own_and_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setenv(variables.RUN, "support/abc")
    here, there = RunFolder(tmp_path / "here"), RunFolder(tmp_path / "there")
    first = tracking.wandb_run_id(here, {})
    assert tracking.wandb_run_id(there, {}) != first
    assert tracking.wandb_run_id(here, {"wandb_run_id": first}) == first  # if run.json was cut off
    here.describe({"wandb_run_id": first})
    assert tracking.wandb_run_id(here, {}) == first
    there.describe({"run": "support/abc"})  # as the first release wrote it
    assert tracking.wandb_run_id(there, {}) == "7dd0f2c8867982a4"


@pytest.mark.parametrize(
    ("tracker", "needed"), [("mlflow", "MLFLOW_TRACKING_URI"), ("wandb", "WANDB_API_KEY")]
)
def test_a_tracker_with_nowhere_to_report_is_refused(recipe, tmp_path, tracker, needed):
    environment = {
        needed: "",
        "WANDB_MODE": "online",
        "NETRC": str(tmp_path / "absent"),  # not HOME, in which the kernels would be compiled again
        "WANDB_BASE_URL": "http://127.0.0.1:9",
    }
    assert (
        needed
        in start(tmp_path / "run", recipe, environment=environment, trl={"report_to": tracker}).refused()
    )
