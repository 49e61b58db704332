"""The claim's pod where it can't start. tests/e2e/test_claim.py has it on real nodes."""

import json

import pytest

from stacks.cloud.claim import pod
from stacks.cloud.claim.manifest import claim_pod
from tests.fixtures.workspace import DEV

pytestmark = pytest.mark.slow


def pods(play):
    return play.call("GET", f"api/v1/namespaces/{play.namespace}/pods")["items"]


def add_claim(play, name):
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "1Gi"}}}
    play.create("v1", "PersistentVolumeClaim", name, spec=spec)


def test_a_missing_claim_is_named_and_status_shows_what_it_can(existing):
    run = existing.experiment()
    for command in "fetch", "report":
        [line] = existing.tunestack(command, "x", code=1).err.splitlines()
        assert line.endswith("has no claim results")
    shown = existing.tunestack("status", "--json")
    assert [(each["run"], each["state"]) for each in json.loads(shown.out)] == [(run, "not deployed")]
    assert shown.err.startswith("warning: ") and "has no claim results" in shown.err


def test_on_gke_a_run_on_nfs_is_looked_for_through_a_pod_which_is_deleted(gke, monkeypatch):
    monkeypatch.setattr(pod, "STUCK_SECONDS", 0)
    gke.workspace.write(f"environments/{gke.name}.yaml", DEV | {"nfs": {"size_gb": 1024}})
    gke.experiment(storage="nfs")
    add_claim(gke.controllers, "nfs")
    assert "claim nfs through a pod: it can't be scheduled" in gke.tunestack("fetch", "x", code=1).err
    assert not pods(gke.controllers)
    spec = claim_pod(gke.workspace.target(gke.name))["spec"]
    assert spec["nodeSelector"] == {"tunestack.dev/pool": "system"}
    assert spec["containers"][0]["image"] == "python:3.11-slim-bookworm"
    assert spec["containers"][0]["volumeMounts"][0]["readOnly"]
    gke.take_down()
    assert "is down; bring it up" in gke.tunestack("fetch", "x", code=1).err
