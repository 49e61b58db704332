"""Deploys that must leave active runs alone: an upgrade of tunestack, and a higher attempt for a sweep."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.e2e.real_site import DESTROY, DOWN, SUPERVISOR, UP
from tests.fixtures import other_team
from tests.fixtures.cluster import ROOT, Site, control_plane

pytestmark = [pytest.mark.slow, pytest.mark.conformance, pytest.mark.usefixtures("deploy_tools")]

FIRST_RELEASE, LAST_RELEASE = "84e6d50", "9696ac1"
SWEEP = {"train.seed": [1, 2]}


@pytest.fixture
def site(tmp_path, stand_in_mirror):
    with control_plane(tmp_path / "cluster") as cluster:
        site = Site.create(cluster, tmp_path / "workspace", operators=["jobset"])
        site.variables["TUNESTACK_MIRROR"] = str(stand_in_mirror)
        yield site


def deployed(site):
    return {name: each["metadata"]["uid"] for name, each in site.get("jobsets").items()}


def replaced(site, before):
    now = deployed(site)
    assert now.keys() == before.keys()
    return [name for name in now if now[name] != before[name]]


def fail(site, name):
    status = json.dumps({"status": {"conditions": [{"type": "Failed", "status": "True"}]}})
    site.cluster.kubectl(
        "patch", "jobset", name, "-n", site.namespace, "--subresource=status", "--type=merge", "-p", status
    )


def deploy_with(commit, site):
    (release := site.root.with_name("release")).mkdir()
    archive = subprocess.check_output(
        ["git", "archive", commit, "main.py", "stacks", "trainer", "tunestack"], cwd=ROOT
    )
    subprocess.run(["tar", "-x"], input=archive, cwd=release, check=True)
    site.write("main.py", (release / "main.py").read_text())  # An upgrade leaves it alone.
    # It has other providers, and would install them over ours.
    own = {"PYTHONPATH": str(release), "TUNESTACK_TOOLS": str(site.root.parents[1] / "released-tools")}
    subprocess.run([sys.executable, "-m", "stacks.toolchain"], cwd=release, env=os.environ | own, check=True)
    replace(site, variables=site.variables | own).tunestack(*UP)


def test_runs_of_the_last_release_stay_and_its_operators_are_kept_for_another_team(site, cdktf_cli):
    site.environment(operators=["jobset", "mpi"])
    site.experiment("tune", compute={"nodes": 2})
    site.experiment("over-ssh", compute={"nodes": 2, "kind": "mpijob"})
    site.experiment("stated", train={"epochs": 1})
    deploy_with(LAST_RELEASE, site)
    before, [mpijob] = deployed(site), site.get("mpijobs").values()
    assert "to keep it, remove train.epochs from stated" in site.tunestack(*UP, "--interrupt", code=2).stderr
    site.experiment("stated")
    site.tunestack(*UP)
    assert not replaced(site, before) and list(site.get("mpijobs").values()) == [mpijob]

    site.experiment("stated", train={"epochs": 1})
    site.tunestack(*UP, "--interrupt", "--retrain")
    assert len(deployed(site).keys() - before.keys()) == 1

    theirs = other_team.jobset()
    theirs["metadata"]["finalizers"] = ["example.com/audit"]
    site.cluster.kubectl("create", "-f", "-", input=[theirs])
    site.cluster.kubectl("delete", "jobset", "theirs", "--wait=false")
    site.tunestack(*DESTROY)
    assert list(site.cluster.get("crd")) == ["jobsets.jobset.x-k8s.io"] and site.cluster.get("jobsets")


def test_runs_of_the_first_release_stay_until_their_own_keys_change(site):
    for name in ("edited", "kept"):
        site.experiment(name, compute={"nodes": 2})
    site.experiment("sweep", sweep=SWEEP)
    deploy_with(FIRST_RELEASE, site)
    assert SUPERVISOR not in site.get("cronjobs")
    before = deployed(site)
    edited, kept, failed, _ = before

    site.experiment("edited", compute={"nodes": 3})
    site.experiment("kept", compute={"nodes": 2, "pool": "cpu"})
    site.experiment("sweep", sweep=SWEEP, compute={"attempt": 2})
    review = site.tunestack(*UP, "--interrupt").stderr
    assert "earlier tunestack deployed keep their pods" in review and review.count("it is replaced") == 1
    assert replaced(site, before) == [edited] and SUPERVISOR in site.get("cronjobs")

    before = deployed(site)
    site.experiment(
        "kept", compute={"nodes": 2, "pool": "cpu", "kind": "jobset"}
    )  # as it was, in other words
    assert "No changes." in site.tunestack(*UP).stdout
    fail(site, failed)
    site.experiment("sweep", sweep=SWEEP, compute={"attempt": 3})
    site.tunestack(*UP)
    assert replaced(site, before) == [failed]

    site.environment(operators=["jobset"], pools={"cpu": {"cpus": 3, "memory_gb": 4, "max_nodes": 4}})
    assert f"{kept.replace('-', '/')} is active" in site.tunestack(*UP, code=2).stderr


def test_a_higher_attempt_restarts_only_the_runs_of_a_sweep_that_have_ended(site, cdktf_cli):
    site.experiment("sweep", sweep=SWEEP)
    site.tunestack(*UP)
    before = deployed(site)
    failed, healthy = before
    fail(site, failed)
    site.experiment("sweep", sweep=SWEEP, compute={"attempt": 2})
    site.supervise_here()
    site.tunestack("cdktf", "deploy", "dev-*", "--auto-approve")
    assert replaced(site, before) == [failed]
    assert "No changes." in site.tunestack(*UP).stdout

    # The attempt that it was spared doesn't undo a `stop`.
    site.tunestack("stop", healthy.replace("-", "/"), "--env", "dev")
    site.tunestack(*UP)
    assert list(deployed(site)) == [failed]
    site.tunestack(*DOWN)
