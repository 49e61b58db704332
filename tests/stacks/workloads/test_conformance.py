"""The examples and the runtimes, before a real API server that has the operators' own CRDs."""

import base64
import gzip
import json

import pytest
import yaml

from stacks.workloads.compute_classes import compute_classes
from stacks.workloads.runtimes import cluster_runtimes
from stacks.workloads.serving import manifests as serving
from tests.fixtures.cluster import Site, control_plane
from tests.fixtures.pins import ON_THE_HUB, pin, promoted
from tests.fixtures.workspace import DEV, KINDS, ROOT, Folder, pod_specs, walk

pytestmark = pytest.mark.conformance

EXAMPLES = sorted(path.stem for path in ROOT.glob("experiments/*.yaml"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, upstream_mirror):
    with control_plane(tmp_path_factory.mktemp("conformance")) as cluster:
        for folder in ("jobset-v0.12.0", "trainer-v2.3.0", "mpi-operator-v0.8.0", "compute-class"):
            cluster.kubectl("apply", "--server-side", "-f", upstream_mirror / folder)
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all", "--timeout=300s")
        yield cluster


@pytest.fixture(scope="module")
def accept(server):
    namespace = server.namespace()
    for account in ("trainer", "server", "default"):
        server.kubectl("create", "serviceaccount", account, "-n", namespace, check=False)

    def dry_run(objects):
        """Pod Security judges only pods, so each template is also sent as one."""
        pods = [as_pod(f"pod-{index}", spec) for index, spec in enumerate(pod_specs(objects))]
        for manifest in objects:
            manifest["metadata"].pop("namespace", None)
        flags = ("--dry-run=server", "--validate=strict", "--warnings-as-errors", "-o", "yaml")
        done = server.kubectl("create", "-n", namespace, *flags, "-f", "-", input=[*objects, *pods])
        for sent, stored in zip([*objects, *pods], yaml.safe_load_all(done.stdout), strict=True):
            assert_kept(sent, stored)

    return dry_run


def as_pod(name, spec):
    """With the claim that JobSet adds for a volumeClaimPolicy."""
    volumes = list(spec["volumes"])
    if {"name": "initializer", "mountPath": "/workspace"} in walk(spec["containers"]) and not any(
        volume["name"] == "initializer" for volume in volumes
    ):
        volumes.append({"name": "initializer", "persistentVolumeClaim": {"claimName": "initializer"}})
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": name},
        "spec": spec | {"volumes": volumes},
    }


def assert_kept(sent, stored):
    """The server may add defaults, but what we wrote must come back as we wrote it."""
    if isinstance(sent, dict):
        for key, value in sent.items():
            assert_kept(value, stored[key])
    elif isinstance(sent, list):
        for item, kept in zip(sent, stored[: len(sent)], strict=True):
            assert_kept(item, kept)
    else:
        assert sent == stored


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_is_accepted_unchanged(accept, name):
    accept(Folder(ROOT).render(name=name, env="autopilot" if name == "gemma-job" else "dev"))


@pytest.mark.parametrize("keys", KINDS.values(), ids=KINDS)
def test_every_kind_is_accepted_on_two_nodes(accept, workspace, keys):
    workspace.experiment(compute=keys | {"pool": "cpu", "nodes": 2, "cpus_per_node": 1.5})
    accept(workspace.render())


def test_the_seven_runtimes_are_accepted(accept):
    accept(cluster_runtimes(Folder(ROOT).target()))


@pytest.mark.parametrize("mode", ["standard", "autopilot"])
def test_the_compute_classes_are_accepted(accept, workspace, mode):
    every = ["reservation", "spot", "flex-start", "on-demand"]
    pools = {
        "l4": {"gpu": "l4", "capacity": every, "reservation": "r", "zones": ["us-central1-a"]},
        "h100": {"gpu": "h100", "capacity": ["flex-start", "spot"]},
        "cpu": {"machine": "c4-standard-8", "capacity": ["spot", "on-demand"]},
    }
    workspace.write("environments/dev.yaml", DEV | {"mode": mode, "pools": pools})
    classes = compute_classes(workspace.target())
    assert [len(each["spec"]["priorities"]) for each in classes] == [2, 2, 4]
    accept(classes)


@pytest.mark.parametrize("mode", ["standard", "autopilot"])
@pytest.mark.parametrize(("pool", "adapter"), [("l4", ON_THE_HUB), ("t4", None), ("cpu", None)])
def test_a_server_is_accepted_unchanged(accept, workspace, mode, pool, adapter):
    workspace.write("environments/dev.yaml", DEV | {"mode": mode})
    accept(serving.manifests(pin(workspace.root, promoted(adapter=adapter), pool=pool, clients=["shop"])))


def test_helms_record_of_trainer_fits_a_config_map(upstream_mirror):
    """It holds the CRDs twice: as the chart's templates, and as they were rendered. The rest is small."""
    crds = [
        file.read_bytes() for file in (upstream_mirror / "trainer-v2.3.0").rglob("trainer.kubeflow.org_*")
    ]
    record = {
        "templates": [base64.b64encode(crd).decode() for crd in crds],
        "manifest": b"".join(crds).decode(),
    }
    assert 0.5 < len(base64.b64encode(gzip.compress(json.dumps(record).encode()))) / 2**20 < 0.95


@pytest.mark.parametrize("fault", [{"hostPID": True}, {"restartPolcy": "Never"}])
def test_the_server_does_refuse_a_faulty_pod(accept, fault):
    objects = Folder(ROOT).render(name="llama-jobset")
    pod_specs(objects)[0].update(fault)
    with pytest.raises(AssertionError, match=r"violates PodSecurity|unknown field"):
        accept(objects)


def test_cdktf_deploys_and_destroys_all_four_kinds(server, cdktf_cli, tmp_path):
    operators = ["jobset", "kubeflow-trainer", "mpi"]
    site = Site.create(server, tmp_path, operators=operators, install_operators=False)
    kinds = ("job", "jobset", "mpijob", "trainjob")
    for kind in kinds:
        site.experiment(kind, compute={"kind": kind, "nodes": 2})
    site.tunestack("cdktf", "deploy", "dev-*", "--auto-approve")
    assert [len(site.get(f"{kind}s")) for kind in kinds] == [1, 1, 1, 1]
    site.tunestack("cdktf", "destroy", "dev-*", "--auto-approve")
    assert not any(site.get(f"{kind}s") for kind in (*kinds, "trainingruntime"))
