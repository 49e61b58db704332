"""What users have stored stays valid in every release. The files in stored/ are never made again."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from stacks.config.target import Target
from stacks.workloads.workload import Workload
from stacks.workspace import Workspace
from tests.fixtures.cluster import LOOPBACK_ONLY
from tests.fixtures.workspace import ROOT

STORED = {"84e6d50": ROOT / "tests/stored", "9696ac1": ROOT / "tests/stored/9696ac1"}


def pinned(release, name):
    return set((STORED[release] / name).read_text().split())


@pytest.mark.parametrize("release", STORED)
def test_the_examples_keep_their_run_ids(release):
    assert pinned(release, "run-ids.txt") <= {run.id for run in Workspace(ROOT).runs()}


def as_released(run, release):
    """Undoes what has been edited since. Like any edit by a user, that is a new revision."""
    experiment = run.experiment
    if run.name == "gemma-job":  # It stated the default learning rate, which was no part of its id.
        released = replace(run, experiment=experiment.with_train({"learning_rate": 2e-5}))
        vars(released)["hash"] = run.hash
        return released
    if release == "84e6d50":  # The demo had no scores.
        experiment = experiment.model_copy(update={"eval": experiment.eval.model_copy(update={"scores": ()})})
    return replace(run, experiment=experiment)


@pytest.mark.parametrize("release", STORED)
def test_the_examples_keep_their_revisions_so_that_an_upgrade_replaces_no_run(release):
    workspace = Workspace(ROOT)
    found = {
        f"{name}:{run.id}:{Workload(Target(name, environment), run).revision}"
        for name, environment in workspace.environments.items()
        for run in (as_released(each, release) for each in workspace.runs())
        if run.experiment.compute.pool in (None, *environment.pools)
    }
    assert pinned(release, "revisions.txt") <= found


def test_one_epoch_beside_max_steps_keeps_the_revision_as_well_as_the_id(workspace):
    workspace.experiment(train={"max_steps": 5}, compute={"pool": "l4"})
    plain, stated = workspace.load(), workspace.load("train.epochs=1")
    assert Workload(workspace.target(), plain).revision == Workload(workspace.target(), stated).revision


def resource_addresses(folder):
    variables = os.environ | LOOPBACK_ONLY | {"CDKTF_OUTDIR": str(folder), "TUNESTACK_MIRROR": ""}
    subprocess.run([sys.executable, "main.py"], cwd=ROOT, env=variables, check=True)
    return {
        f"{stack.parent.name}:{kind}.{name}"
        for stack in folder.glob("stacks/*/cdk.tf.json")
        for kind, resources in json.loads(stack.read_text()).get("resource", {}).items()
        for name in resources
    }


@pytest.mark.slow
def test_the_examples_keep_their_resource_addresses(tmp_path, deploy_tools):
    addresses = resource_addresses(tmp_path)
    for release in STORED:
        assert pinned(release, "addresses.txt") <= addresses, release
