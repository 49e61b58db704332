"""A server under the real Deployment controller and the supervisor's own rights. The tests play its pods."""

import json

import pytest

from stacks.cloud.kubernetes_api import connect
from stacks.workloads import supervisor
from stacks.workloads.serving.manifests import manifests
from tests.fixtures.cluster import Site, eventually
from tests.fixtures.controllers import RUNNING, terminated
from tests.fixtures.pins import pin, promoted
from tests.fixtures.workspace import DEV
from trainer.supervisor import objects
from tunestack.deploy.down import why_busy

pytestmark = pytest.mark.slow

OLD, NEW = promoted("x/1"), promoted("x/2")
FINDING = "it doesn't answer as the run did: 3 of 40 answers begin as the run's did"


class Router:
    """The server `router`, on a pool of `nodes` nodes with a GPU each."""

    def __init__(self, env, nodes, **keys):
        self.env, self.play = env, env.controllers
        pools = {"cpu": {"gpu": "l4", "max_nodes": nodes}}  # The fixture's runs go to a pool of that name.
        env.workspace.write(f"environments/{env.name}.yaml", DEV | {"pools": pools} | keys)

    def kubectl(self, *arguments, **options):
        return self.play.cluster.kubectl(*arguments, "-n", self.play.namespace, **options)

    def deploy(self, model):
        """Replaces the objects whole, as its release does. Returns the new pod."""
        server = pin(self.env.workspace.root, model, env=self.env.name)
        own = supervisor.manifests(server.target, [])
        own[-1]["spec"]["suspend"] = True
        verb = "replace" if self.get("deployments") else "create"
        self.kubectl(verb, "--validate=strict", "-f", "-", input=[*own, *manifests(server)])
        return eventually(lambda: self.pods().get(model.pin))

    def pods(self):
        found = self.play.cluster.get("pods", self.play.namespace).values()
        current = (pod for pod in found if not objects.terminating(pod))
        return {pod["metadata"].get("annotations", {}).get(objects.PIN): pod for pod in current}

    def ready(self, pod):
        self.play.schedule(pod)
        self.report(pod, ready=True)
        [owner] = pod["metadata"]["ownerReferences"]
        version = self.play.path(owner | {"metadata": owner})
        eventually(lambda: self.play.call("GET", version)["status"].get("readyReplicas"))

    def report(self, pod, *, ready=False, restarts=0, **ends):
        containers = [
            {"name": name, "state": ends.get(name, RUNNING), "ready": ready, "restartCount": restarts}
            for name in (objects.ENGINE, objects.CHECK)
        ]
        condition = {"type": "Ready", "status": str(ready), "lastTransitionTime": "2026-01-01T00:00:00Z"}
        scheduled = self.play.call("GET", self.play.path(pod))["status"]["conditions"][-1]
        self.play.set_status(
            pod, phase="Running", containerStatuses=containers, conditions=[condition, scheduled]
        )

    def get(self, kind):
        return list(self.play.cluster.get(kind, self.play.namespace).values())

    def supervise(self, minutes=0):
        def observed():
            [deployment] = self.get("deployments")
            return deployment["status"].get("observedGeneration") == deployment["metadata"]["generation"]

        eventually(observed)
        Site(self.play.cluster, None, self.play.namespace).supervise_here(60 * minutes)
        eventually(observed)

    def status(self, *options, **more):
        [found] = json.loads(self.env.tunestack("status", "router", "--json", *options, **more).out)
        return found


@pytest.mark.parametrize(
    ("report", "minutes", "cause"),
    [
        ({"check": terminated(2, message=f"error: {FINDING}")}, 0, FINDING),
        ({"engine": terminated(137, reason="OOMKilled"), "restarts": 2}, 0, "last ran out of memory"),
        ({}, 61, "a replica had a node for 60 minutes, and wasn't ready"),
    ],
    ids=["check", "crashes", "hangs"],
)
def test_a_new_replica_that_fails_is_taken_away_and_the_old_one_stays(gke, report, minutes, cause):
    router = Router(gke, nodes=2)
    router.ready(old := router.deploy(OLD))
    assert router.status("--wait")["state"] == "serving"
    assert why_busy(connect(gke.workspace.target(gke.name))) == "the server router"

    gke.controllers.schedule(new := router.deploy(NEW))
    router.report(new, engine=terminated(1))
    router.supervise(59)
    assert router.status()["state"] == "updating"

    router.report(new, **report)
    router.supervise(minutes)
    eventually(lambda: list(router.pods()) == [OLD.pin])
    assert router.pods()[OLD.pin]["metadata"]["uid"] == old["metadata"]["uid"]
    now = router.status("--wait", code=1)
    assert (now["state"], now["serving"], now["deployed"]) == ("failed", [OLD.pin], NEW.pin)
    assert cause in now["note"] and f"{OLD.pin} goes on serving" in now["note"]


@pytest.mark.parametrize("earlier", [[OLD], [NEW, OLD]], ids=["a candidate", "a revert"])
def test_without_a_spare_gpu_the_last_model_comes_back_and_is_kept(gke, earlier):
    def fail(pod):
        gke.controllers.schedule(pod)
        router.report(pod, check=terminated(2, message=f"error: {FINDING}"))
        router.supervise()

    router = Router(gke, nodes=1)
    for model in earlier:
        router.ready(router.deploy(model))
        router.supervise()
    fail(router.deploy(NEW))
    eventually(lambda: list(router.pods()) == [OLD.pin])
    [before] = router.get("deployments")
    fail(router.pods()[OLD.pin])
    assert router.get("deployments")[0]["spec"] == before["spec"]


def test_a_first_model_that_crashes_for_an_hour_gives_its_node_back(gke):
    router = Router(gke, nodes=2)
    gke.controllers.schedule(pod := router.deploy(NEW))
    router.report(pod, engine=terminated(1, message="a quoted row"), restarts=2)
    router.supervise(59)
    assert router.get("deployments")[0]["spec"]["replicas"] == 1
    router.supervise(61)
    eventually(lambda: not router.pods())
    assert router.status()["note"].endswith("raise its `attempt` to try again\na quoted row")
    assert "a quoted row" not in gke.tunestack("status", "--markdown").out + str(router.get("deployments"))
    assert why_busy(connect(gke.workspace.target(gke.name))) != "the server router"


def test_a_model_that_has_served_is_tried_again_and_not_given_up(gke):
    router = Router(gke, nodes=2)
    router.ready(pod := router.deploy(OLD))
    router.supervise()
    router.report(pod, engine=terminated(1), restarts=5)
    eventually(lambda: not router.get("replicasets")[0]["status"].get("readyReplicas"))
    router.supervise()
    assert router.get("deployments")[0]["spec"]["replicas"] == 1 and list(router.pods()) == [OLD.pin]


def test_a_preempted_replica_is_no_failure(gke):
    router = Router(gke, nodes=2)
    router.ready(pod := router.deploy(OLD))
    gke.controllers.set_status(pod, phase="Failed", conditions=[])
    eventually(lambda: len(router.get("pods")) == 2)
    router.supervise(120)
    assert router.status()["state"] == "starting"


@pytest.mark.parametrize(
    ("nodes", "mode", "gives_way"), [(1, "standard", True), (2, "standard", False), (1, "autopilot", False)]
)
def test_a_run_gives_way_to_a_replica_only_when_the_pool_cannot_grow(gke, nodes, mode, gives_way):
    router = Router(gke, nodes, mode=mode)
    workload, _ = gke.running(kind="job")
    pod = router.deploy(OLD)
    since = pod["metadata"]["creationTimestamp"]
    unplaced = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}
    gke.controllers.set_status(pod, conditions=[unplaced | {"lastTransitionTime": since}])
    router.supervise(2)
    assert gke.controllers.call("GET", gke.controllers.path(workload))["spec"]["suspend"] == gives_way
