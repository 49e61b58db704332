"""The supervisor with its own rights, and `status`, for the kinds whose operators the tests have to play."""

import json
import time

import pytest

from stacks.cloud.kubernetes_api import connect
from stacks.workloads import supervisor
from tests.fixtures.cluster import Site, eventually
from tests.fixtures.controllers import terminated
from tunestack.deploy.down import why_busy

pytestmark = pytest.mark.slow


def status(env):
    (found,) = json.loads(env.tunestack("status", "x", "--json").out)
    return found


@pytest.fixture
def supervise(gke):
    """Takes the minutes by which the supervisor's clock is ahead."""
    play = gke.controllers
    manifests = supervisor.manifests(gke.workspace.target(gke.name), [])
    manifests[-1]["spec"]["suspend"] = True
    play.cluster.kubectl("create", "-n", play.namespace, "--validate=strict", "-f", "-", input=manifests)
    return lambda minutes: Site(play.cluster, None, play.namespace).supervise_here(60 * minutes)


@pytest.mark.parametrize("kind", ["jobset", "mpijob", "trainjob"])
def test_a_run_gives_its_node_back_tries_again_and_is_ended_when_it_cannot_start(gke, supervise, kind):
    def suspended():
        spec = play.call("GET", play.path(workload))["spec"]
        return spec.get("runPolicy", spec).get("suspend")

    play, workload = gke.controllers, gke.deploy(kind=kind, nodes=2)
    play.operate(workload)
    *_, first, second = play.pods(workload, 2 + (kind == "mpijob"))
    supervise(1)
    play.start(first)
    supervise(9)
    assert not suspended()
    supervise(12)
    assert suspended() and "gave them back" in status(gke)["note"]
    supervise(23)
    assert not suspended()

    play.schedule(second)
    play.set_container(second, {"waiting": {"reason": "ErrImagePull", "message": "no such image"}})
    supervise(44)
    assert not play.exists(workload)
    now = status(gke)
    assert now["state"] == "failed" and "couldn't start: ErrImagePull: no such image" in now["note"]


def test_an_mpijobs_failed_worker_is_replaced_until_it_has_crashed_too_often(gke, supervise):
    play, (workload, [*_, first, second]) = (
        gke.controllers,
        gke.running(kind="mpijob", nodes=2, max_restarts=1),
    )
    play.set_container(first, terminated(137))
    assert why_busy(connect(gke.workspace.target(gke.name))) == "an active run"
    supervise(0)
    assert play.exists(workload) and not play.exists(first)
    play.set_container(second, terminated(137))
    supervise(1)
    assert not play.exists(workload) and "its workers failed 2 times" in status(gke)["note"]


def test_the_cause_of_a_wait_outlasts_the_pods_that_kueue_took_back_and_their_events(gke, supervise):
    play, workload = gke.controllers, gke.deploy(kind="job")
    [pod] = play.pods(workload, 1)
    play.event(pod, "FailedScaleUp", "Node scale up failed: GCE out of resources.")
    supervise(0)
    play.call("PATCH", play.path(workload), {"spec": {"suspend": True}})
    eventually(lambda: not play.pods(workload))
    labels = {"labels": {"kueue.x-k8s.io/job-uid": workload["metadata"]["uid"]}}
    queued = play.create("kueue.x-k8s.io/v1beta2", "Workload", "queued", workload, labels)
    play.set_status(
        queued, conditions=[{"type": "Requeued", "status": "False", "reason": "PodsReadyTimeout"}]
    )
    play.call("DELETE", play.collection("v1", "Event"))
    supervise(61)
    assert status(gke)["note"].startswith("no capacity: Google has none")


def test_a_deactivated_run_is_not_active(gke):
    play, cluster = gke.controllers, connect(gke.workspace.target(gke.name))
    workload = gke.deploy(kind="jobset")
    play.call("PATCH", play.path(workload), {"spec": {"suspend": True}})
    labels = {"labels": {"kueue.x-k8s.io/job-uid": workload["metadata"]["uid"]}}
    play.create("kueue.x-k8s.io/v1beta2", "Workload", "queued", workload, labels, spec={"active": False})
    now = status(gke)
    assert now["state"] == "failed" and "deactivated" in now["note"]
    assert list(cluster.workloads().values()) == ["failed"]


def test_a_run_that_makes_no_progress_shows_no_time_left(gke, monkeypatch):
    from tests.fixtures.run_folders import run_files

    gke.running(kind="job")
    gke.upload(gke.run, run_files(gke.run))
    assert status(gke)["seconds_left"]
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 480)
    now = status(gke)
    assert (now["state"], now["seconds_left"]) == ("running", None) and "no step for over 8 min" in now[
        "note"
    ]
