"""A GKE environment's whole life, with the real providers, a real API server and a stand-in for Google."""

import base64
import contextlib
import io
import json
import re
import tarfile
import threading

import pytest

from stacks.cloud.errors import CloudError
from stacks.config.target import Target
from stacks.workloads.serving.engines import VLLM_IMAGE
from stacks.workspace import Workspace
from tests.e2e.real_site import DEPLOY, DESTROY, DOWN, UP
from tests.fixtures import other_team
from tests.fixtures.cluster import LOOPBACK_ONLY, ROOT, Site, control_plane, schemaless_crd
from tests.fixtures.google import PROJECT, google_cloud
from tests.fixtures.pins import compared, pin, promoted, stored_objects
from tunestack.terraform import synthesized

pytestmark = [pytest.mark.slow, pytest.mark.conformance, pytest.mark.usefixtures("deploy_tools")]

NAMESPACE, BUCKET, STATE = "tunestack-dev", f"{PROJECT}-tunestack-dev", "acme-state"
PLANTED = "hf_planted_7f3a9c1e5b"
ENVIRONMENT = {
    "project": PROJECT,
    "region": "us-central1",
    "state_bucket": STATE,
    "pools": {"l4": {"gpu": "l4", "capacity": "spot"}},
    "operators": ["jobset"],
    "secrets": ["HF_TOKEN"],
    "nfs": {"size_gb": 1024},
}


@contextlib.contextmanager
def setup_pods_succeed(cluster):
    """There is no kubelet to run the Job that makes the share writable."""
    stop, namespace = threading.Event(), f"{NAMESPACE}-setup"
    patch = ("--subresource=status", "--type=merge", "-p", '{"status": {"phase": "Succeeded"}}')

    def watch():
        while not stop.wait(3):
            for name, pod in cluster.get("pods", namespace).items():
                if pod["status"]["phase"] == "Pending":
                    cluster.kubectl("patch", "pod", name, "-n", namespace, *patch)

    thread = threading.Thread(target=watch)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def gke(tmp_path, stand_in_mirror):
    with control_plane(tmp_path / "cluster") as cluster, google_cloud(cluster) as (google, variables):
        crd = schemaless_crd("secrets-store.csi.x-k8s.io", "v1", "SecretProviderClass", "Namespaced")
        cluster.kubectl("create", "-f", "-", input=[crd])
        site = Site(
            cluster, tmp_path / "workspace", NAMESPACE, variables | {"TUNESTACK_MIRROR": str(stand_in_mirror)}
        )
        site.write("environments/dev.yaml", ENVIRONMENT)
        with setup_pods_succeed(cluster):
            yield site, google


def runs(site):
    """The id of each run that has a workload, by experiment."""
    ids = [name.rpartition("-")[::2] for name in site.get("jobsets")]
    return {name: f"{name}/{digest}" for name, digest in ids}


def test_from_an_empty_project_to_runs_and_back(gke):
    site, google = gke
    for name in ("active", "crashed", "finished", "refused"):
        site.experiment(name)

    # `base` stands, and nothing that costs by the hour follows until the secret has its value.
    assert "tunestack secret set HF_TOKEN" in site.tunestack(*UP, code=2).stderr
    assert google.named("b")[STATE]["versioning"] == {"enabled": True}
    assert not google.named("clusters")
    [build] = google.builds
    assert build["serviceAccount"].endswith(f"/ts-dev-build@{PROJECT}.iam.gserviceaccount.com")
    source = google.objects[tuple(build["source"]["storageSource"].values())]
    with tarfile.open(fileobj=io.BytesIO(source)) as archive:
        assert {"Dockerfile", "requirements.txt"} < set(archive.getnames())

    site.tunestack("secret", "set", "HF_TOKEN", "--env", "dev", input=PLANTED)
    site.tunestack(*UP)
    ids = runs(site)
    assert list(ids) == ["active", "crashed", "finished", "refused"]
    [bindings] = (each["rbacBindingConfig"] for each in google.named("clusters").values())
    assert list(bindings.values()) == [False, False]
    assert build["images"][0] in json.dumps(site.get("jobsets"))
    assert site.cluster.get("persistentvolumes")[NAMESPACE]["spec"]["nfs"]["server"] == "10.9.8.2"
    assert site.get("persistentvolumeclaims")["nfs"]["status"]["phase"] == "Bound"
    assert (site.root / "data/rows.jsonl").read_bytes() in google.objects.values()
    encoded = base64.b64encode(PLANTED.encode())
    assert not any(PLANTED.encode() in content or encoded in content for content in google.objects.values())
    assert not any(site.cluster.token.encode() in content for content in google.objects.values())
    assert not any(request.endswith(":access") for request in google.requests)

    google.objects[BUCKET, f"runs/{ids['finished']}/result.json"] = b"{}"
    google.objects[BUCKET, f"runs/{ids['refused']}/ended.json"] = b'{"attempt": 1, "message": "a quoted row"}'
    site.cluster.kubectl("delete", "jobset", ids["crashed"].replace("/", "-"), "-n", NAMESPACE)
    assert "No changes." in site.tunestack(*UP).stdout

    site.write("environments/dev.yaml", ENVIRONMENT | {"pools": {"l4": {"gpu": "l4"}}})
    assert f"{ids['active']} is active, and the nodes of l4 go" in site.tunestack(*UP, code=2).stderr
    site.write("environments/dev.yaml", ENVIRONMENT | {"protect": True})
    site.tunestack(*UP)
    assert "protect" in site.tunestack(*DOWN, code=2).stderr
    site.write("environments/dev.yaml", ENVIRONMENT)

    site.cluster.kubectl("create", "-n", NAMESPACE, "-f", "-", input=[other_team.claim()])
    site.cluster.kubectl("create", "-f", "-", input=[other_team.job()])
    refusal = site.tunestack(*DOWN, code=2).stderr
    assert f"PersistentVolumeClaim {NAMESPACE}/theirs, Job default/theirs. Idle, it costs about $" in refusal
    assert "active" in runs(site)

    kept = site.tunestack(*DOWN, "--delete-others").stdout
    assert "$163.9" in kept and f"gs://{BUCKET}" in kept
    assert not google.named("clusters") and not google.named("routers")
    assert not site.get("jobsets") and not site.get("persistentvolumeclaims")
    assert (
        site.tunestack("status", "finished", "--env", "dev").stdout.splitlines()[1].split()[1] == "finished"
    )
    # The rest goes with a real cluster. Ours is an API server that outlives its deletion.
    namespaces = (f"namespace/{NAMESPACE}{suffix}" for suffix in ("", "-setup", "-operators"))
    site.cluster.kubectl("delete", *namespaces, f"persistentvolume/{NAMESPACE}")

    site.tunestack(*UP)
    assert list(runs(site)) == ["active"]
    assert len(google.builds) == 1
    assert not any(b"a quoted row" in text for (bucket, _), text in google.objects.items() if bucket == STATE)

    google.delete_cluster()
    site.tunestack(*UP)
    assert set(google.named("nodePools")) == {"system", "l4"}


def test_cdktf_alone_refuses_a_bad_pin_and_spares_other_peoples_work_and_the_results(gke, cdktf_cli):
    site, google = gke
    pools = {"l4": ENVIRONMENT["pools"]["l4"] | {"max_nodes": 2}}
    site.write("environments/dev.yaml", ENVIRONMENT | {"secrets": [], "nfs": None, "pools": pools})
    for name in ("main.py", "cdktf.json"):
        site.write(name, (ROOT / name).read_text())
    for name in ("active", "crashed"):
        site.experiment(name)
    google.resources[f"storage/b/{STATE}"] = {}
    old, new = promoted("x/1"), promoted("x/2")
    pin(site.root, new, follows=old, comparison=compared("worse"))
    refusal = " ".join(re.sub(r"\x1b\[\d+m|\u2502", "", site.tunestack(*DEPLOY, code=1).stdout).split())
    assert "beyond noise" in refusal and "isn't in its storage" in refusal
    assert not google.named("clusters")

    google.objects.update({(BUCKET, name): content for name, content in stored_objects(new).items()})
    pin(site.root, new, follows=old, comparison=compared("worse"), accept=new.pin)
    site.tunestack(*DEPLOY)
    assert VLLM_IMAGE in json.dumps(site.get("deployments")["router"])
    ids = runs(site)
    site.cluster.kubectl("delete", "jobset", ids["crashed"].replace("/", "-"), "-n", NAMESPACE)
    site.cluster.kubectl("create", "-f", "-", input=[other_team.claim()])
    site.write("experiments/faulty.yaml", "model: [")  # So the stack is synthesized without its runs.
    assert "PersistentVolumeClaim default/theirs" in site.tunestack(*DESTROY, code=1).stdout
    assert list(runs(site)) == ["active"]

    (site.root / "experiments/faulty.yaml").unlink()
    site.variables["TUNESTACK_DELETE_OTHERS"] = "dev"
    assert "dev-base is kept" in site.tunestack(*DESTROY, code=1).stdout
    assert not google.named("clusters") and google.named("networks") and google.named("repositories")
    kept = {name for b, name in google.objects if b == BUCKET}
    assert kept == {f"runs/{ids['crashed']}/ended.json", *stored_objects(new)}


def test_a_lack_of_quota_stops_up_and_purge_deletes_the_results_once_the_name_is_typed(gke):
    site, google = gke
    site.write(
        "environments/dev.yaml",
        ENVIRONMENT | {"pools": {"l4": {"gpu": "l4"}}, "operators": [], "keep_checkpoints_days": 30},
    )
    site.experiment("tune")
    google.project.regional["NVIDIA_L4_GPUS"] = 0
    # It stops after `base`: the quota can be asked for only once that stack has turned the API on.
    assert "NVIDIA_L4_GPUS in us-central1 is 0, and tune needs 1" in site.tunestack(*UP, code=2).stderr
    assert google.builds and not google.named("clusters")
    rules = google.named("b")[BUCKET]["lifecycle"]["rule"]
    of_the_hub, deleting = (rule["condition"] for rule in rules if rule["action"]["type"] == "Delete")
    assert of_the_hub.items() >= {"age": 30, "matchesPrefix": ["hub-cache/"]}.items()
    assert deleting["daysSinceCustomTime"] == 30 and "age" not in deleting

    google.objects[BUCKET, "runs/tune/1/result.json"] = b"{}"
    assert "Nothing was changed" in site.tunestack(*DOWN, "--purge", input="yes\n", code=1).stderr
    assert (BUCKET, "runs/tune/1/result.json") in google.objects
    site.tunestack(*DOWN, "--purge", input="dev\n")
    assert list(google.resources) == [f"storage/b/{STATE}"]


def test_terraform_alone_refuses_to_plan_runs_while_a_secret_has_no_value(cluster, tmp_path, monkeypatch):
    site = Site(cluster, tmp_path, NAMESPACE)
    site.write("environments/dev.yaml", ENVIRONMENT | {"state_bucket": None, "nfs": None, "operators": []})
    site.experiment("tune")
    with google_cloud(cluster) as (google, variables):
        google.enable("secretmanager")  # as the base stack would have
        for name, value in (variables | LOOPBACK_ONLY).items():
            monkeypatch.setenv(name, value)
        target = Target("dev", Workspace(tmp_path).environment("dev"))
        with synthesized(tmp_path, target, "deploy") as stacks, pytest.raises(CloudError, match="HF_TOKEN"):
            stacks["workloads"].plan(lookups=["base"])


def test_local_state_moves_into_a_state_bucket_that_is_set_later(site):
    site.experiment("tune")
    site.tunestack(*UP)
    site.environment(state_bucket=STATE)
    with google_cloud(site.cluster) as (google, variables):
        google.resources[f"storage/b/{STATE}"] = {}
        site.variables |= variables
        assert "No changes." in site.tunestack(*UP).stdout
    assert b"helm_release" in google.objects[STATE, "tunestack/dev-workloads/default.tfstate"]
    assert not (site.root / "terraform.dev-workloads.tfstate").exists()
