"""A child before a real API server: the supervisor with its own rights, `status` and `stop`."""

import json

import pytest

from stacks.workloads import supervisor
from tests.fixtures.cluster import Site, eventually
from tests.fixtures.controllers import terminated
from trainer.supervisor import objects
from trainer.supervisor.objects import ENDED_WORSE

pytestmark = pytest.mark.slow


def deploy_child(env, name, parent, **compute):
    keys = {"environments": [env.name], "compute": {"pool": "cpu"} | compute}
    env.workspace.experiment(name, model=f"run://{parent}", **keys)
    return env.controllers.apply(env.workspace.render(name=name, env=env.name))


def supervisor_of(env, child):
    play = env.controllers
    manifests = supervisor.manifests(env.workspace.target(env.name), [env.workspace.load(name=child)])
    manifests[-1]["spec"]["suspend"] = True
    play.cluster.kubectl("create", "-n", play.namespace, "-f", "-", input=manifests)
    return Site(play.cluster, None, play.namespace).supervise_here


def status(env, name):
    (found,) = json.loads(env.tunestack("status", name, "--json").out)
    return found["state"], found["note"]


def test_children_of_every_kind_wait_for_free_and_join_their_queue_once_the_parent_has_finished(gke):
    play, (parent, _) = gke.controllers, gke.running(kind="jobset", max_hours=100)
    kinds = "job", "jobset", "mpijob", "trainjob"
    children = [deploy_child(gke, kind, "x", kind=kind, max_hours=1) for kind in kinds]
    supervise = supervisor_of(gke, "job")

    def queues():
        labels = (play.call("GET", play.path(each))["metadata"]["labels"] for each in children)
        return {each[objects.KUEUE_QUEUE_LABEL] for each in labels}

    own_queue = parent["metadata"]["labels"][objects.KUEUE_QUEUE_LABEL]
    supervise(48 * 3600)
    assert own_queue not in queues()
    state, note = status(gke, "mpijob")
    assert state == "waiting" and f"starts when {gke.run} has finished" in note
    play.set_status(parent, conditions=[{"type": "Completed", "status": "True"}])
    supervise(49 * 3600)
    assert queues() == {own_queue}


def test_a_parents_failure_ends_its_descendants_with_the_cause(gke):
    play, (parent, (pod,)) = gke.controllers, gke.running(kind="job")
    deploy_child(gke, "child", "x")
    deploy_child(gke, "grandchild", "child")
    supervise = supervisor_of(gke, "child")
    play.set_container(pod, terminated(2, message="error: data.train: it has no rows"))
    eventually(lambda: objects.outcome(play.call("GET", play.path(parent))) == "failed")
    supervise(0)
    supervise(60)
    for name in "child", "grandchild":
        state, note = status(gke, name)
        assert state == "failed" and f"its parent {gke.run} failed (" in note and "exit code 2" in note
    assert "it has no rows" in status(gke, "x")[1]
    assert "it has no rows" not in str(play.call("GET", play.collection("v1", "ConfigMap")))


def test_a_worse_result_ends_a_child_before_it_gets_a_node_unless_it_accepts_one(gke):
    play, (parent, (pod,)) = gke.controllers, gke.running(kind="job")
    child = deploy_child(gke, "child", "x")
    gke.workspace.experiment(
        "willing", model="run://x", accept_worse=True, environments=[gke.name], compute={"pool": "cpu"}
    )
    willing = play.apply(gke.workspace.render(name="willing", env=gke.name))
    supervise = supervisor_of(gke, "child")
    play.set_container(pod, terminated(0, message=ENDED_WORSE))
    eventually(lambda: objects.outcome(play.call("GET", play.path(parent))) == "finished")
    supervise(0)
    assert not play.exists(child) and f"{gke.run} is worse than its start" in status(gke, "child")[1]
    assert objects.WAITS_FOR not in play.call("GET", play.path(willing))["metadata"]["annotations"]


def test_a_parent_that_is_stopped_before_the_first_pass_ends_its_child(gke):
    gke.deploy(kind="jobset")
    child = deploy_child(gke, "child", "x")
    supervise = supervisor_of(gke, "child")
    gke.tunestack("stop", "x")
    supervise(0)
    assert not gke.controllers.exists(child) and f"{gke.run} was stopped" in status(gke, "child")[1]
