import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.fixtures.cluster import Site, eventually
from tests.fixtures.controllers import SUCCESS
from tests.fixtures.run_folders import run_files
from trainer.launch.options import GRACE_SECONDS

pytestmark = pytest.mark.slow


def note(gke, run):
    blob = gke.bucket.get_blob(f"runs/{run}/ended.json")
    return blob and json.loads(blob.download_as_bytes())


@pytest.mark.parametrize("kind", ["job", "jobset", "mpijob", "trainjob"])
def test_the_ranks_get_their_time_to_save(gke, kind):
    play, (workload, pods) = gke.controllers, gke.running(kind=kind, nodes=2, attempt=3)
    gke.upload(gke.run, run_files(gke.run, attempt=3))
    gke.workspace.write(
        "experiments/x.yaml", "model: ["
    )  # The deployed attempt counts, whatever the file says.

    with ThreadPoolExecutor() as pool:
        stopping = pool.submit(gke.tunestack, "stop", "x")
        try:
            for pod in pods:
                path = play.path(pod)
                grace = eventually(
                    lambda at=path: play.call("GET", at)["metadata"].get("deletionGracePeriodSeconds")
                )
                assert grace == GRACE_SECONDS
            assert not stopping.done() and not play.exists(workload)
            assert note(gke, gke.run).items() >= {"attempt": 3, "reason": "stopped"}.items()
            saved = "step-9/complete.json", "step-41/complete.json", "step-50/state.json"
            gke.upload(gke.run, {f"checkpoints/{name}": "{}" for name in saved})
        finally:
            for pod in pods:
                play.remove(pod)
    assert f"{gke.run} is stopped, with a checkpoint after step 41" in stopping.result().out
    assert gke.tunestack("status", gke.run).out.splitlines()[1].split()[1] == "stopped"


def test_a_run_that_is_over_or_was_never_deployed_is_left_alone(gke):
    workload = gke.deploy(kind="jobset")
    gke.controllers.end(workload, SUCCESS)
    new = gke.experiment("new")
    shown = gke.tunestack("stop", "x", "new").out.splitlines()
    assert shown == [f"{gke.run} is left as it is: finished.", f"{new} is left as it is: not deployed."]
    assert gke.controllers.exists(workload) and not note(gke, gke.run) and not note(gke, new)


def test_a_run_can_be_stopped_while_its_environment_is_down(gke):
    run = gke.experiment(attempt=2)
    gke.upload(run, run_files(run, starts=[(60, 1)]))
    gke.take_down()
    assert "is stopped, with no checkpoint" in gke.tunestack("stop", "x").out
    assert note(gke, run)["attempt"] == 2


def test_one_unknown_name_stops_nothing(gke):
    workload = gke.deploy(kind="jobset")
    gke.tunestack("stop", "x", "y", code=2)
    assert gke.controllers.exists(workload) and not note(gke, gke.run)


def test_up_starts_a_stopped_run_only_with_a_higher_attempt(
    plane, deploy_tools, tunestack, tmp_path, monkeypatch
):
    site, up = Site.create(plane[0], tmp_path), ("up", "--env", "dev", "--yes")
    monkeypatch.setenv("KUBECONFIG", site.variables["KUBECONFIG"])
    for name in "same", "edited", "raised":
        site.experiment(name)
    site.tunestack(*up)
    tunestack("stop", "same", "edited", "raised", "--env", "dev")
    assert not site.get("jobs")

    site.experiment("edited", compute={"max_hours": 2})
    site.experiment("raised", compute={"attempt": 2})
    site.tunestack(*up)
    assert [name.partition("-")[0] for name in site.get("jobs")] == ["raised"]
    states = [found["state"] for found in json.loads(tunestack("status", "--env", "dev", "--json").out)]
    assert states == ["stopped", "waiting", "stopped"]
