import json

import pytest

from tests.fixtures.cluster import eventually
from tests.fixtures.controllers import FAILURE, SUCCESS, terminated
from tests.fixtures.run_folders import SWEEP, run_files, scored_files
from tunestack.runs import until_ended

pytestmark = pytest.mark.slow

KINDS = ["job", "jobset", "mpijob", "trainjob"]


def status(env, run="x"):
    (found,) = json.loads(env.tunestack("status", run, "--json").out)
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_each_kind_waits_runs_and_finishes(gke, kind):
    play, workload = gke.controllers, gke.deploy(kind=kind, nodes=2)
    assert status(gke)["state"] == "waiting"

    play.operate(workload)
    pods = play.pods(workload, 2 + (kind == "mpijob"))
    play.start(pods[0])
    assert status(gke)["note"] == "its pods are starting"

    for pod in pods[1:]:
        play.start(pod)
    gke.upload(gke.run, run_files(gke.run))
    price = gke.workspace.target(gke.name).environment.node("cpu").usd_per_hour
    progress = {"step": 40, "steps": 100, "loss": 0.25, "seconds_left": 180, "restarts": 1, "swept": {}}
    usd = pytest.approx(2 * price, abs=1e-4)  # two nodes, for two half hours
    expected = {"run": gke.run, "state": "running", "note": "", "usd": usd, **progress}
    assert {key: value for key, value in status(gke).items() if key in expected} == expected

    for pod in pods:
        play.set_container(pod, terminated(0))
    if kind != "job":
        play.end(workload, SUCCESS)
    assert eventually(lambda: (now := status(gke))["state"] == "finished" and now)["seconds_left"] is None


@pytest.mark.parametrize("kind", KINDS)
def test_on_a_claim_progress_and_failure_come_from_the_pods(existing, kind):
    play, (workload, pods) = existing.controllers, existing.running(restarts=2, kind=kind)
    line = "step {}/900  loss 1.2500  lr 1.00e-04  1,200 tokens/s  1 day, 1:02:03 left"
    play.say(pods[0], line.format(7), line.format(8), "step 8/900  eval loss 3.0000")
    restarts = "2" if kind in ("jobset", "trainjob") else "0"
    row = existing.tunestack("status").out.splitlines()[1]
    assert row.split() == [existing.run, "running", "8/900", "1.2500", "25h", "02m", "-", restarts]

    play.set_container(pods[0], terminated(2, message="loading\nerror: data.train: \x1b[2Jhas no rows\n"))
    if kind != "job":
        play.end(workload, FAILURE)
    eventually(lambda: status(existing)["state"] == "failed")
    shown = existing.tunestack("status").out
    assert "raise compute.attempt" in shown and "    error: data.train: [2Jhas no rows" in shown


def test_a_jobs_replaced_pod_is_a_restart_and_a_lack_of_memory_is_named(existing):
    play, (workload, [first]) = existing.controllers, existing.running(kind="job", max_restarts=0)
    play.set_container(first, terminated(75))
    [second] = play.pods(workload, 1)
    play.start(second)
    play.set_container(second, terminated(137, reason="OOMKilled"))
    now = eventually(lambda: (now := status(existing))["state"] == "failed" and now)
    assert now["restarts"] == 1 and "out of host memory" in now["note"]


def test_a_pods_own_events_and_conditions_say_why_it_waits(existing):
    """test_waiting.py has the other causes."""
    play = existing.controllers
    [pod] = play.pods(existing.deploy(kind="job"), 1)
    play.set_status(pod, conditions=[{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}])
    assert status(existing)["note"].startswith("no capacity: no node")
    play.event(pod, "FailedScaleUp", "GCE quota exceeded")
    assert status(existing)["note"].endswith("\nFailedScaleUp: GCE quota exceeded")

    play.schedule(pod := play.call("GET", play.path(pod)))
    play.set_container(pod, {"waiting": {"reason": "ContainerCreating"}})
    for minute, event in enumerate([("Pulling", "x"), ("FailedMount", 'failed for volume "secrets"')], 1):
        play.event(pod, *event, minute)
    assert "secret set NAME --env dev" in status(existing)["note"]


def test_a_namespaces_quota_is_named_though_there_is_no_pod(existing):
    play = existing.controllers
    quota = play.create("v1", "ResourceQuota", "small", spec={"hard": {"pods": "0"}})
    eventually(lambda: play.call("GET", play.path(quota))["status"])
    play.operate(existing.deploy(kind="jobset"))
    assert "exceeded quota: small" in eventually(
        lambda: (n := status(existing)["note"]).startswith("quota:") and n
    )


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_kueue_holds_says_so(existing, kind):
    play, workload = existing.controllers, existing.deploy(kind=kind)
    suspended = {"runPolicy": {"suspend": True}} if kind == "mpijob" else {"suspend": True}
    play.call("PATCH", play.path(workload), {"spec": suspended})
    assert status(existing)["note"].startswith("it is suspended")

    labels = {"labels": {"kueue.x-k8s.io/job-uid": workload["metadata"]["uid"]}}
    queued = play.create("kueue.x-k8s.io/v1beta2", "Workload", "queued", workload, labels)
    message = "pod set main: insufficient unused quota for cpu in flavor a, 2 more needed"
    play.set_status(queued, conditions=[{"type": "QuotaReserved", "status": "False", "message": message}])
    note = status(existing)["note"]
    assert note.startswith("quota: Kueue") and note.endswith(message)


def test_a_sweep_in_the_bucket_is_ranked_once_its_last_run_has_ended(gke, monkeypatch):
    gke.workspace.experiment(environments=[gke.name], compute={"pool": "cpu"}, **SWEEP)
    first, second = (gke.workspace.load("sweep={}", f"train.seed={seed}").id for seed in (1, 2))
    gke.upload(first, scored_files(first, [1, 0, 0]))
    assert "not deployed" in gke.tunestack("status", "x", "--wait", code=2).out

    gke.controllers.apply(gke.workspace.render("sweep={}", "train.seed=2", env=gke.name))
    monkeypatch.setattr(until_ended, "sleep", lambda _: gke.upload(second, scored_files(second, [1, 1, 0])))
    shown = gke.tunestack("status", "x", "--wait", "--json")
    assert f"{second} is waiting" in shown.err
    found = [(now["run"], now["rank"], now["lead_within_noise"]) for now in json.loads(shown.out)]
    assert found == [(second, 1, True), (first, 2, None)]


def test_a_finished_run_on_a_claim_is_looked_up_there_though_its_pod_shows_a_step(existing):
    play, (_, [pod]) = existing.controllers, existing.running(kind="job")
    play.say(pod, "step 8/40  loss 1.2500  lr 1.00e-04  1,200 tokens/s  0:02:03 left")
    assert "claim" not in existing.tunestack("status").err
    play.set_container(pod, terminated(0))
    eventually(lambda: status(existing)["state"] == "finished")
    shown = existing.tunestack("status", "--wait")
    assert "has no claim results" in shown.err and "8/40" not in shown.out


def test_a_run_that_will_use_up_its_hours_is_flagged(gke):
    gke.running(kind="job", max_hours=1.04)
    gke.upload(gke.run, run_files(gke.run))  # an hour used, and three minutes to go
    assert "max_hours (1.04) will end it" in status(gke)["note"]


def test_after_down_the_bucket_alone_answers(gke):
    def ended(reason, attempt=1):
        return {"attempt": attempt, "reason": reason, "message": f"because of {reason}"}

    folders = {
        "finished": {"result": {}, "ended": ended("stopped")},
        "stopped": {"ended": ended("stopped")},
        "out of time": {"ended": ended("time")},
        "failed": {"ended": ended("bad input")},
        "interrupted": {},
    }
    expected = {}
    for state, files in folders.items():
        run = gke.experiment(state.replace(" ", "-"))
        gke.upload(run, run_files(run, starts=[(60, 75)], **files))
        expected[run] = state
    retried = gke.experiment("retried", attempt=2)
    gke.upload(retried, run_files(retried, starts=[(60, 2)], ended=ended("stopped")))
    gke.upload("removed/0123456789", run_files("removed/0123456789", result={}))
    expected |= {
        retried: "interrupted",
        "removed/0123456789": "finished",
        gke.experiment("new"): "not deployed",
    }
    gke.workspace.write("experiments/broken.yaml", "model: [")
    gke.take_down()

    shown = gke.tunestack("status", "--json")
    assert {found["run"]: found["state"] for found in json.loads(shown.out)} == expected
    assert "is down" in shown.err and "broken has mistakes" in shown.err
    assert status(gke, "failed")["note"].startswith("because of bad input; raise compute.attempt")
    assert status(gke, "removed/0123456789")["usd"] is None
