import json
import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from stacks.toolchain.programs import KUBERNETES
from tests.e2e import images, sandbox
from tests.e2e.real_site import RealSite
from tests.e2e.throwaway import Nodes, throwaway
from tests.fixtures.cluster import CONTEXT, Cluster
from tests.fixtures.workspace import ROOT


@dataclass
class Machines:
    cluster: Cluster
    nodes: Nodes | None
    """None in a cluster that isn't ours."""
    shared: Path
    """A folder that both nodes have."""
    images: dict


@pytest.fixture(scope="session")
def machines(tmp_path_factory, deploy_tools):
    if given := os.environ.get("E2E_KUBECONFIG"):
        view = ["config", "view", "--minify", "--flatten", "--output=json", f"--kubeconfig={given}"]
        config = json.loads(subprocess.check_output([KUBERNETES.program("kubectl"), *view]))
        config["current-context"] = config["contexts"][0]["name"] = CONTEXT
        kubeconfig = tmp_path_factory.mktemp("given") / "kubeconfig"
        kubeconfig.write_text(json.dumps(config))
        image, shared = os.environ["E2E_IMAGE"], Path(os.environ["E2E_SHARED_FOLDER"])
        cluster = Cluster(kubeconfig, port=0, token="", certificate=Path())
        yield Machines(cluster, None, shared, {"image": image, "supervisor": {"image": image}})
        return
    assert sandbox.FOLDER in os.environ, "run these tests with `make e2e`"
    folder = Path(os.environ[sandbox.FOLDER])
    (shared := folder / "claim").mkdir()
    os.chown(shared, 1000, 1000)
    with throwaway(folder) as (cluster, nodes):
        yield Machines(
            cluster, nodes, shared, {"image": images.TRAINER, "supervisor": {"image": images.BASE}}
        )


@pytest.fixture
def real(machines, tmp_path):
    """A workspace whose environment `dev` is a new namespace on the two nodes, with a tiny model."""
    site = RealSite.on(machines, tmp_path)
    shutil.copytree(ROOT / "tests/stored/format-1/model", tmp_path / "model")
    site.write("data/rows.jsonl", (ROOT / "data/tickets.jsonl").read_text())
    yield site
    print(site.cluster.kubectl("get", "pods,events", "-o", "wide", "-n", site.namespace).stdout)
    site.remove()


@pytest.fixture
def operated(real):
    """The same, with all four real operators.

    E2E_CONTROLLERS is a folder laid out like TUNESTACK_MIRROR, with their charts. For the throwaway cluster
    it also holds their images, as *.tar, under the names that the charts use.
    """
    real.variables["TUNESTACK_MIRROR"] = str(Path(os.environ["E2E_CONTROLLERS"]).absolute())
    real.environment(operators=["jobset", "kubeflow-trainer", "mpi", "kueue"])
    return real
