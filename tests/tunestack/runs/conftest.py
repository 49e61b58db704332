"""Two environments on a real API server: an existing cluster, and GKE with the stand-in for Google."""

import secrets
from dataclasses import dataclass
from typing import Any

import pytest

from stacks.cloud import buckets, google_api
from tests.fixtures.cluster import (
    CONTEXT,
    LOOPBACK_ONLY,
    STAND_INS,
    control_plane,
    eventually,
    schemaless_crd,
)
from tests.fixtures.controllers import Controllers, kubelet
from tests.fixtures.google import google_cloud
from tests.fixtures.workspace import DEV, Folder


@pytest.fixture(scope="session")
def plane(tmp_path_factory):
    """Not the shared cluster, which has neither custom resources nor a node."""
    with control_plane(tmp_path_factory.mktemp("watched")) as cluster, kubelet(cluster) as logs:
        kinds = [(g, v, *kind) for g, v, kinds in STAND_INS.values() for kind in kinds.items()]
        kinds.append(("kueue.x-k8s.io", "v1beta2", "Workload", "Namespaced"))
        cluster.kubectl("create", "-f", "-", input=[schemaless_crd(*kind) for kind in kinds])
        cluster.kubectl("wait", "crd", "--all", "--for=condition=Established", "--timeout=120s")
        with google_cloud(cluster) as (google, variables):
            google.enable("container")
            google.page_size = 3
            yield cluster, logs, google, variables


@dataclass
class Environment:
    name: str
    workspace: Folder
    controllers: Controllers
    command: Any
    bucket: Any = None
    google: Any = None

    def tunestack(self, *arguments, **options):
        return self.command(*arguments, "--env", self.name, **options)

    def experiment(self, name="x", **compute):
        """Returns the run's id."""
        self.workspace.experiment(name, environments=[self.name], compute={"pool": "cpu"} | compute)
        return self.workspace.load(name=name).id

    def deploy(self, name="x", **compute):
        """Returns the workload, on which no operator has acted yet."""
        self.run = self.experiment(name, **compute)
        return self.controllers.apply(self.workspace.render(name=name, env=self.name))

    def running(self, restarts=0, **compute):
        """Returns the workload, and its pods with the leading one first."""
        workload = self.deploy(**compute)
        self.controllers.operate(workload, restarts)
        pods = self.controllers.pods(workload, compute.get("nodes", 1) + (workload["kind"] == "MPIJob"))
        for pod in pods:
            self.controllers.start(pod)
        return workload, pods

    def upload(self, run, files):
        for name, text in files.items():
            self.bucket.blob(f"runs/{run}/{name}").upload_from_string(text)

    def take_down(self):
        self.google.delete_cluster()


def _namespace(plane, monkeypatch, name):
    cluster, logs, _, variables = plane
    for variable, value in (variables | LOOPBACK_ONLY | {"KUBECONFIG": str(cluster.kubeconfig)}).items():
        monkeypatch.setenv(variable, value)
    google_api.credentials.cache_clear()
    controllers = Controllers(cluster, name, logs)
    controllers.call("POST", "api/v1/namespaces", {"metadata": {"name": name}})
    for account in "trainer", "server":
        controllers.create("v1", "ServiceAccount", account)
    eventually(
        lambda: controllers.exists(
            {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default"}}
        )
    )
    return controllers


@pytest.fixture
def gke(plane, workspace, monkeypatch, request):
    name = f"e{secrets.token_hex(4)}"
    controllers = _namespace(plane, monkeypatch, f"tunestack-{name}")
    workspace.write(f"environments/{name}.yaml", DEV)
    cluster, _, google, _ = plane
    google.resources[f"container/projects/acme-ml/locations/us-central1/clusters/tunestack-{name}"] = {
        "status": "RUNNING",
        "controlPlaneEndpointsConfig": {"dnsEndpointConfig": {"endpoint": f"127.0.0.1:{cluster.port}"}},
    }
    google.resources[f"storage/b/{workspace.target(name).bucket}"] = {}
    bucket = buckets.bucket(workspace.target(name).bucket)
    yield Environment(name, workspace, controllers, request.getfixturevalue("tunestack"), bucket, google)
    google_api.credentials.cache_clear()


@pytest.fixture
def existing(plane, workspace, monkeypatch, request):
    controllers = _namespace(plane, monkeypatch, f"test-{secrets.token_hex(4)}")
    place = {"context": CONTEXT, "namespace": controllers.namespace, "volume_claim": "results"}
    environment = {
        "existing_cluster": place | {"install_operators": False},
        "image": "example.com/trainer:1",
        "pools": {"cpu": {"cpus": 2, "memory_gb": 4, "max_nodes": 4}},
    }
    workspace.write("environments/dev.yaml", environment)
    return Environment("dev", workspace, controllers, request.getfixturevalue("tunestack"))
