"""`doctor` against the stand-in, whose project has all that a deploy needs until a test takes it away."""

import threading

import pytest

from stacks.cloud import google_api, secrets
from stacks.cloud.apis import APIS
from tests.fixtures.google import NUMBER, PROJECT
from tests.fixtures.pins import pin, promoted
from tunestack.plan.doctor import examine, images
from tunestack.plan.review.markdown import Review

pytestmark = pytest.mark.slow

L4 = {"gpu": "l4", "gpus_per_node": 2, "max_nodes": 4}
BUCKET = f"{PROJECT}-tunestack-dev"
CLUSTER = f"container/projects/{PROJECT}/locations/us-central1/clusters/tunestack-dev"
SHARED = {"project": "acme-host", "name": "corp", "subnet": "ml", "pods_range": "pods"}
VPC, SUBNET = (
    "projects/acme-host/global/networks/corp",
    "projects/acme-host/regions/us-central1/subnetworks/ml",
)
GKE_ACCOUNT = f"serviceAccount:service-{NUMBER}@container-engine-robot.iam.gserviceaccount.com"


@pytest.fixture(autouse=True)
def environment(google, workspace, monkeypatch):
    def write(pool=L4, **keys):
        base = {"project": PROJECT, "region": "us-central1", "pools": {"p": pool}}
        workspace.write("environments/dev.yaml", base | keys)

    monkeypatch.setattr(google_api, "RETRIES", google_api.RETRIES.new(backoff_factor=0))
    monkeypatch.setattr(examine, "SECONDS", 120)
    google.enable(*APIS)
    write()
    workspace.experiment(environments=["dev"], compute={"nodes": 2})
    return write


def test_a_sound_project_passes_and_is_only_read(doctor, google):
    assert doctor() == []
    checks = {each["check"] for each in doctor.checks}
    assert checks == {"credentials", "billing", "APIs", "permissions", "quota", "pool p", "model org/model"}
    assert all(r.startswith("GET ") or r.endswith(":testIamPermissions") for r in google.requests)


def test_what_up_turns_on_passes_and_what_it_hides_is_unknown(doctor, google):
    google.services -= {"compute.googleapis.com", "container.googleapis.com"}
    assert [line.partition(";")[0] for line in doctor()] == [
        f"unknown {check}: the compute API is off, so it can't be asked" for check in ("quota", "pool p")
    ]
    assert "`up` turns on compute, container" in [each["message"] for each in doctor.checks]


def test_no_billing_stops_up_before_it_creates_anything(doctor, google, environment, tunestack):
    google.project.billing = False
    environment(state_bucket="acme-state")
    [line] = doctor(code=2)
    assert line.startswith("failed billing") and f"gcloud billing projects link {PROJECT}" in line
    assert "--no-doctor" in tunestack("up", "--env", "dev", "--yes", "--no-forecast", code=2).err
    assert not google.resources


@pytest.mark.parametrize(("status", "words"), [(401, "failed credentials"), (403, "failed project")])
def test_without_access_nothing_else_is_asked(doctor, google, status, words):
    google.meddle = lambda *_: status
    [line] = doctor(code=2)
    assert line.startswith(words)


@pytest.mark.parametrize(
    ("capacity", "limits", "expected"),
    [
        (
            "on-demand",
            {"NVIDIA_L4_GPUS": 0},
            "failed quota: NVIDIA_L4_GPUS in us-central1 is 0, and x needs 4;",
        ),
        (
            "on-demand",
            {"NVIDIA_L4_GPUS": 4},
            "warning quota: NVIDIA_L4_GPUS in us-central1 is 4, and the pools",
        ),
        ("on-demand", {"NVIDIA_L4_GPUS": 8, "CPUS": 0}, None),
        ("on-demand", {"GPUS_ALL_REGIONS": 0}, "failed quota: GPUS_ALL_REGIONS is 0"),
        (
            "on-demand",
            {"SSD_TOTAL_GB": 400},
            "failed quota: SSD_TOTAL_GB in us-central1 is 400, and x needs 450",
        ),
        ("spot", {"PREEMPTIBLE_NVIDIA_L4_GPUS": 0}, None),
        ("spot", {"PREEMPTIBLE_NVIDIA_L4_GPUS": 0, "NVIDIA_L4_GPUS": 0}, "failed quota: NVIDIA_L4_GPUS"),
        ("spot", {"PREEMPTIBLE_NVIDIA_L4_GPUS": 2}, "failed quota: PREEMPTIBLE_NVIDIA_L4_GPUS"),
        ("spot", {"NVIDIA_L4_GPUS": 0}, None),
        (["spot", "on-demand"], {"NVIDIA_L4_GPUS": 0}, "warning quota: NVIDIA_L4_GPUS"),
    ],
)
def test_quota_fails_only_below_what_a_run_needs(doctor, google, environment, capacity, limits, expected):
    environment(L4 | {"capacity": capacity})
    for metric, limit in limits.items():
        (google.project.worldwide if "ALL" in metric else google.project.regional)[metric] = limit
    lines = doctor(code=2 if expected and expected.startswith("failed") else 0)
    assert [line[: len(expected)] for line in lines] == [expected] if expected else not lines


@pytest.mark.parametrize(
    ("file", "content", "code"),
    [("result", b"{}", 0), ("ended", b'{"attempt": 1}', 0), ("ended", b'{"attempt": 7}', 2)],
)
def test_a_run_that_is_over_needs_no_quota(doctor, google, workspace, file, content, code):
    google.project.regional["NVIDIA_L4_GPUS"] = 0
    google.resources[f"storage/b/{BUCKET}"] = {}
    google.objects[BUCKET, f"runs/{workspace.load().id}/{file}.json"] = content
    assert len(doctor(code=code)) == 1


@pytest.mark.parametrize(
    ("mode", "pool", "metric", "needs"),
    [
        ("autopilot", L4, "SSD_TOTAL_GB", 420),
        ("autopilot", L4 | {"disk_gb": 400}, "SSD_TOTAL_GB", 840),
        ("standard", {"gpu": "a100-80gb", "max_nodes": 2}, "LOCAL_SSD_TOTAL_GB", 750),
    ],
)
def test_disks_count_on_autopilot_too_and_so_do_local_ssds(
    doctor, google, environment, mode, pool, metric, needs
):
    environment(pool, mode=mode)
    google.project.regional[metric] = 250
    [line] = doctor(code=2)
    assert line.startswith(f"failed quota: {metric} in us-central1 is 250, and x needs {needs};")


def test_the_state_bucket_must_allow_the_planners_conditions(doctor, google, environment):
    environment(state_bucket="acme-state", github={"repository_id": 42, "project_number": int(NUMBER)})
    assert doctor() == []
    google.resources["storage/b/acme-state"] = bucket = {"name": "acme-state"}
    assert "--uniform-bucket-level-access" in doctor(code=2)[0]
    bucket["iamConfiguration"] = {"uniformBucketLevelAccess": {"enabled": True}}
    assert doctor() == []


def test_the_role_that_reads_a_failed_builds_log_is_asked_for(doctor, google):
    google.project.denied = {"logging.logEntries.list"}
    [line] = doctor()
    assert line.startswith("warning permissions") and "roles/logging.viewer" in line


def test_a_newer_gpus_quota_comes_from_cloud_quotas(doctor, google, environment):
    environment({"gpu": "h100", "gpus_per_node": 8, "max_nodes": 2})
    granted = {"dimensions": {"gpu_family": "NVIDIA_H100", "region": "us-east4"}, "details": {"value": "16"}}
    rest = {"details": {}, "applicableLocations": ["us-central1"]}
    google.project.quota_infos["GPUS-PER-GPU-FAMILY-per-project-region"] = [granted, rest]
    assert doctor(code=2)[0].startswith("failed quota: NVIDIA_H100_GPUS in us-central1 is 0, and x needs 16")
    granted["dimensions"]["region"] = "us-central1"
    assert doctor() == []
    google.services.remove("cloudquotas.googleapis.com")
    assert doctor()[0].startswith("unknown quota: NVIDIA_H100_GPUS: the cloudquotas API is off")


def test_a_missing_role_is_named_and_fails_only_what_is_yet_to_be_made(doctor, google):
    google.project.denied = {"container.clusters.create", "file.instances.create"}
    fix = f"ask for roles/container.admin in {PROJECT}"
    assert doctor(code=2) == [f"failed permissions: you lack container.clusters.create; {fix}"]
    google.resources[CLUSTER] = {"status": "RUNNING"}
    assert doctor()[0].startswith("warning permissions")


def test_an_owner_passes_though_its_rights_in_buckets_are_not_the_projects(doctor, google):
    google.project.denied = {"storage.buckets.setIamPolicy", "storage.buckets.get", "storage.objects.create"}
    assert doctor() == []


def test_every_page_is_read(doctor, google):
    google.page_size = 2
    assert doctor() == []
    assert "all are on" in [each["message"] for each in doctor.checks]


def test_a_429_is_tried_again_and_one_that_lasts_is_unknown(doctor, google):
    seen = set()
    google.meddle = lambda verb, path: None if path in seen else seen.add(path) or 429
    assert doctor() == []
    google.meddle = lambda verb, path: 429 if "billingInfo" in path else None
    assert doctor() == ["unknown billing: cloudbilling answered 429: Too Many Requests; None"]


def test_an_answer_that_never_comes_is_unknown(google, workspace, monkeypatch):
    monkeypatch.setattr(examine, "SECONDS", 0.1)
    over = threading.Event()
    google.meddle = lambda *_: over.wait() and 400
    [finding] = examine.examine(workspace.target(), [])
    over.set()
    assert (finding.status, finding.message) == ("unknown", "no answer came in time")


@pytest.mark.parametrize("lacking", ["g2-standard-24", "nvidia-l4"])
def test_a_zone_without_the_machine_fails_a_node_pool(doctor, google, environment, lacking):
    google.project.absent = {("us-central1-c", lacking)}
    assert "isn't offered in us-central1-c; set pools.p.zones" in doctor(code=2)[0]
    environment(mode="autopilot")
    assert doctor()[0].startswith("warning pool p")


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        (None, "failed reservation r: us-central1-a has none"),
        ({"count": "1"}, "failed reservation r: it holds 1 nodes, too few for x"),
        (
            {"instanceProperties": {"machineType": "g2-standard-8"}},
            "failed reservation r: it is for g2-standard-8",
        ),
        ({"count": "4", "inUseCount": "3"}, "warning reservation r: 1 of its 4 nodes are free"),
    ],
)
def test_a_reservation_must_exist_with_room(doctor, google, environment, held, expected):
    environment(L4 | {"capacity": "reservation", "reservation": "r", "zones": ["us-central1-a"]})
    google.project.regional["NVIDIA_L4_GPUS"] = 0
    if held:
        found = {"specificReservation": held, "specificReservationRequired": True, "status": "READY"}
        google.resources[f"compute/projects/{PROJECT}/zones/us-central1-a/reservations/r"] = found
    [line] = doctor(code=2 if expected.startswith("failed") else 0)
    assert line.startswith(expected)


@pytest.mark.parametrize(("version", "path"), [(":1", "tags/1"), ("@sha256:ab", "versions/sha256:ab")])
def test_a_named_image_must_exist(doctor, google, environment, version, path):
    environment(image=f"us-docker.pkg.dev/{PROJECT}/team/ml/trainer{version}")
    assert "doesn't have it" in doctor(code=2)[0]
    packages = f"artifact_registry/projects/{PROJECT}/locations/us/repositories/team/packages"
    google.resources[f"{packages}/ml/trainer/{path}"] = {}
    assert doctor() == []


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("python", ("registry-1.docker.io", "library/python", "latest")),
        ("team/tool:1", ("registry-1.docker.io", "team/tool", "1")),
        ("localhost:5000/a/b:1@sha256:ab", ("localhost:5000", "a/b", "sha256:ab")),
    ],
)
def test_an_images_name_is_read_as_docker_reads_it(name, parts):
    assert images.parts(name) == parts


def test_a_gated_model_needs_the_runs_own_token(doctor, google, environment, workspace):
    workspace.experiment(environments=["dev"], model="org/gated")
    assert doctor(code=2)[0].startswith("failed model org/gated: it is gated; set HF_TOKEN")
    environment(secrets=["HF_TOKEN"])
    assert doctor()[0].startswith("unknown model org/gated: it is gated, and HF_TOKEN has no value yet")
    secret = f"projects/{PROJECT}/secrets/tunestack-dev-HF_TOKEN"
    google.resources[f"secret_manager/{secret}"] = {"name": secret}
    secrets.store(workspace.target(), "HF_TOKEN", b"hf_of_another")
    [line] = doctor(code=2)
    assert "accepted the model's terms" in line and "hf_of" not in line
    secrets.store(workspace.target(), "HF_TOKEN", b"hf_of_the_runs")
    assert doctor() == []


def test_a_server_needs_quota_and_a_token_for_its_gated_base(doctor, google, workspace):
    workspace.experiment()
    pin(workspace.root, promoted(adapter={"rank": 8, "hub_id": "org/gated"}))
    google.project.regional["NVIDIA_L4_GPUS"] = 0
    quota, model = doctor(code=2)
    assert quota.startswith("failed quota: NVIDIA_L4_GPUS in us-central1 is 0, and router needs 2")
    assert model.startswith("failed model org/gated: it is gated; set HF_TOKEN")


def test_a_shared_vpc_needs_its_ranges_and_grants(doctor, google, environment):
    environment(network=SHARED, nfs={})
    assert "doesn't exist" in doctor(code=2)[0]
    ranges = [{"rangeName": "pods", "ipCidrRange": "10.8.0.0/23"}]
    google.resources[f"compute/{SUBNET}"] = {
        "network": f"https://www.googleapis.com/compute/v1/{VPC}",
        "secondaryIpRanges": ranges,
    }
    google.resources[f"compute/{VPC}"] = {"name": "corp"}
    google.resources["compute/projects/acme-host/regions/us-central1/routers/a"] = {"network": "another"}
    heads = [line.partition(":")[0] for line in doctor(code=2)]
    assert heads == [
        "failed subnet",
        "warning subnet",
        "warning NAT",
        *["failed Shared VPC"] * 2,
        *["failed grants"] * 3,
    ]

    ranges[0]["ipCidrRange"], google.project.host, google.page_size = "10.8.0.0/20", "acme-host", 1
    google.resources[f"compute/{SUBNET}"]["privateIpGoogleAccess"] = True
    google.resources[f"compute/{VPC}"] = {"peerings": [{"network": "global/networks/servicenetworking"}]}
    nat = {
        "name": "out",
        "sourceSubnetworkIpRangesToNat": "LIST_OF_SUBNETWORKS",
        "subnetworks": [{"name": SUBNET}],
    }
    google.resources["compute/projects/acme-host/regions/us-central1/routers/b"] = {
        "network": VPC,
        "nats": [nat],
    }
    users = [GKE_ACCOUNT, f"serviceAccount:{NUMBER}@cloudservices.gserviceaccount.com"]
    google.policies[f"compute/{SUBNET}/getIamPolicy"] = {
        "bindings": [{"role": "roles/compute.networkUser", "members": users}]
    }
    agent = {"role": "roles/container.hostServiceAgentUser", "members": ["group:gke@example.com"]}
    google.policies["resource_manager/projects/acme-host"] = {"bindings": [agent]}
    assert [line.partition(":")[0] for line in doctor()] == ["unknown grants"]
    agent["members"] = [GKE_ACCOUNT]
    assert doctor() == []


def test_a_review_shows_the_findings_less_the_permissions(google, workspace):
    google.project.billing, google.project.denied = False, {"container.clusters.create"}
    findings = examine.examine(workspace.target(), [], permissions=False)
    text = Review(workspace.target(), {}, {}, {}, findings).markdown()
    assert "### Doctor" in text and "**Failed**: `` billing: " in text and "permissions" not in text


def test_an_earlier_run_that_nothing_produces_stops_the_deploy(doctor, google, workspace):
    google.resources[f"storage/b/{BUCKET}"] = {}
    workspace.experiment(model="run://sft/0123", environments=["dev"])
    (line,) = doctor(code=2)
    assert line.startswith("failed model run://sft/0123") and "doesn't produce it" in line
    google.objects[BUCKET, "runs/sft/0123/result.json"] = b"{}"
    assert doctor() == []


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [("ended", b'{"attempt": 1}', "has ended without a result"), ("result", b"{}", "finished without loss")],
)
def test_a_parent_that_cannot_be_ranked_stops_the_deploy(doctor, google, workspace, file, content, message):
    google.resources[f"storage/b/{BUCKET}"] = {}
    data = {"train": "data/rows.jsonl", "eval_fraction": 0.1}
    workspace.experiment("sft", environments=["dev"], data=data, sweep={"train.seed": [1, 2]})
    workspace.experiment(model="run://sft", environments=["dev"])
    assert not [line for line in doctor() if "model" in line]
    google.objects[BUCKET, f"runs/{workspace.load().parent.runs[0].id}/{file}.json"] = content
    assert any(message in line for line in doctor(code=2))


def test_a_parent_that_is_worse_than_its_start_stops_the_deploy(doctor, google, workspace):
    google.resources[f"storage/b/{BUCKET}"] = {}
    workspace.experiment("sft", environments=["dev"])
    parent = workspace.load(name="sft").id
    google.objects[BUCKET, f"runs/{parent}/result.json"] = (
        b'{"verdict": {"outcome": "worse", "evidence": "a"}}'
    )
    for model in "run://sft", f"run://{parent}":
        workspace.experiment(model=model, environments=["dev"])
        assert any(f"{parent} is worse than its start" in line for line in doctor(code=2))
    workspace.experiment(model="run://sft", environments=["dev"], accept_worse=True)
    assert not [line for line in doctor() if "model" in line]
