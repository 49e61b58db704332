"""A few quick cases of benchmarks/fault_campaign.py."""

import random

import pytest

from benchmarks.fault_campaign import Trial, distance, make_recipe
from tests.fixtures.flaky_bucket import flaky_bucket
from tests.fixtures.training import start
from tests.fixtures.workspace import Folder

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def setting(quick_model, tmp_path_factory):
    workspace = Folder.create(tmp_path_factory.mktemp("campaign"))
    recipe = make_recipe(workspace, quick_model, "lora", 2)
    return workspace, recipe, start(workspace.root / "whole", recipe).succeeded()


@pytest.mark.parametrize(
    ("place", "faults"),
    [("folder", ["SIGKILL in a save", "SIGTERM in a step"]), ("bucket", ["429 and 503, then SIGKILL"])],
)
def test_a_run_that_meets_faults_ends_like_one_that_met_none(setting, place, faults):
    workspace, recipe, whole = setting
    with flaky_bucket() as cloud:
        trial = Trial(workspace, recipe, place, random.Random(0), cloud if place == "bucket" else None)
        run = trial.suffer([("forked", fault) for fault in faults])
    assert all(trial.met[fault] for fault in faults)
    assert max(distance(run, whole)) < 1e-4
