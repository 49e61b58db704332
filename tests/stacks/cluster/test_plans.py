"""A matrix of new environments, planned by the real providers with no credentials and no network."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from stacks.config.catalog import catalog
from stacks.toolchain.programs import OPENTOFU, TERRAFORM, Tool
from stacks.workloads.serving.engines import VLLM_IMAGE
from tests.fixtures.cluster import LOOPBACK_ONLY, ROOT
from tests.fixtures.iam import holds
from tests.fixtures.pins import ON_THE_HUB, pin, promoted
from trainer.runs.replicas import server_path
from trainer.spec.promoted import promoted_path
from tunestack.deploy.up import plan_all
from tunestack.terraform import StackFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("deploy_tools")]

CAPACITIES = {
    "on-demand": {"gpu": "l4"},
    "spot": {"gpu": "h100", "capacity": "spot"},
    "flex": {"gpu": "h100", "capacity": "flex-start"},
    "queued": {"gpu": "h200", "gpus_per_node": 8, "capacity": "flex-start", "max_nodes": 2},
    "reserved": {"gpu": "b200", "gpus_per_node": 8, "capacity": "reservation", "reservation": "ours"},
    "cpu": {"machine": "c3-standard-44", "max_nodes": 2},
    "either": {"gpu": "l4", "capacity": ["spot", "on-demand"], "max_nodes": 2},
}
FAMILIES = {name.rpartition("-")[0]: machine for name, machine in catalog().machines.items()}
MACHINES = {machine.name: {"machine": machine.name, "capacity": "spot"} for machine in FAMILIES.values()}
GKE = {
    "project": "acme-ml",
    "region": "europe-west4",
    "state_bucket": "acme-state",
    "operators": ["jobset", "kubeflow-trainer", "mpi", "kueue"],
    "secrets": ["HF_TOKEN", "HOOK"],
    "notify": "HOOK",
    "nfs": {"size_gb": 2048},
}
GITHUB = {"github": {"repository_id": 42, "project_number": 123456789012}}
LONGEST = "a-name-of-twenty-chr"
ENVIRONMENTS = {
    "standard": GKE | {"pools": CAPACITIES | MACHINES, "readable_buckets": ["public"]},
    LONGEST: GKE | {"pools": CAPACITIES, "mode": "autopilot", "protect": True, "project": "p" * 30} | GITHUB,
    "existing": {
        "existing_cluster": {"context": "${nowhere}", "namespace": "ml", "volume_claim": "results"},
        "image": "example.com/trainer:1",
        "pools": {"cpu": {"cpus": 2, "memory_gb": 4, "max_nodes": 2}},
    },
}
EXPERIMENTS = {
    **{
        kind: {
            "environments": list(ENVIRONMENTS),
            "model": "org/model",
            "data": {"train": "rows %{x}.jsonl"},
            "compute": {"pool": "cpu", "nodes": 2, "kind": kind},
        }
        for kind in ("job", "jobset", "mpijob", "trainjob")
    },
    "remote": {
        "environments": ["standard", LONGEST],
        "model": "gs://team.models/llama",
        "script": "train.py",
        "image": "europe-docker.pkg.dev/acme-ml/team/python:1",
        "data": {"train": ["gs://public/rows.jsonl", "nfs://rows.jsonl"]},
        "compute": {"pool": "queued", "nodes": 2, "storage": "nfs"},
    },
}


def synthesize(workspace, name, **variables):
    variables = os.environ | LOOPBACK_ONLY | {"CDKTF_OUTDIR": name, "TUNESTACK_MIRROR": ""} | variables
    subprocess.run([sys.executable, ROOT / "main.py"], cwd=workspace, env=variables, check=True)
    return workspace / name / "stacks"


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    root = tmp_path_factory.mktemp("matrix")
    for folder, files in {"environments": ENVIRONMENTS, "experiments": EXPERIMENTS}.items():
        (root / folder).mkdir()
        for name, keys in files.items():
            (root / folder / f"{name}.yaml").write_text(yaml.safe_dump(keys))
    (root / "rows %{x}.jsonl").write_text('{"text": "a"}\n')
    (root / "train.py").write_text("pass\n")
    for name in "standard", LONGEST:
        pin(
            root,
            promoted(adapter=ON_THE_HUB, template_arguments={"text": "${x}"}),
            env=name,
            pool="on-demand",
        )
    return root


@pytest.fixture(scope="module")
def deployable(workspace):
    """The stacks as cdktf gets them."""
    return synthesize(workspace, "deploy")


@pytest.fixture(scope="module")
def plans(workspace):
    folders = sorted(synthesize(workspace, "offline", TUNESTACK_PURPOSE="offline").iterdir())
    return plan_all({folder.name: StackFolder(folder, offline=True) for folder in folders}, new=True)


def planned(plans, stack, kind):
    return {c.address.split(".")[1]: c.after for c in plans[stack].changes if c.type == kind}


def config(deployable, stack):
    return json.loads((deployable / stack / "cdk.tf.json").read_text())


def test_every_stack_of_a_new_environment_plans(plans):
    assert len(plans) == 4 + 4 + 2
    assert all({change.action for change in plan.resources} == {"create"} for plan in plans.values())
    runs = [name for name in planned(plans, "standard-workloads", "helm_release") if name.startswith("run_")]
    assert len(runs) == len(EXPERIMENTS)


@pytest.mark.parametrize("name", ["standard", LONGEST])
def test_a_server_on_a_gpu_plans_in_both_modes(plans, name):
    release = planned(plans, f"{name}-workloads", "helm_release")["serve_router"]
    assert release["name"] == "serve-router"
    deployment = yaml.safe_load(yaml.safe_load(release["values"][0])["manifests"])["items"][-1]
    engine = deployment["spec"]["template"]["spec"]["containers"][0]
    assert engine["image"] == VLLM_IMAGE and '{"text": "$${x}"}' in engine["args"]  # Kubernetes reads one $


def test_synthesis_is_deterministic_and_can_be_limited_to_one_environment(workspace, deployable):
    again = synthesize(workspace, "again", TUNESTACK_ENV=LONGEST, PYTHONHASHSEED="1")
    assert len(list(again.iterdir())) == 4
    assert all(config(again, stack.name) == config(deployable, stack.name) for stack in again.iterdir())


def test_the_stacks_are_deployed_in_order_and_so_destroyed_backwards(deployable):
    stacks = json.loads((deployable.parent / "manifest.json").read_text())["stacks"]
    parts = [f"standard-{part}" for part in ("base", "cluster", "operators", "workloads")]
    assert [stacks[name]["dependencies"] for name in parts] == [[], *([name] for name in parts[:-1])]
    resources = config(deployable, "standard-operators")["resource"]
    releases = resources["helm_release"]

    def before(address):
        kind, name = address.split(".")
        [earlier] = resources[kind][name]["depends_on"]
        return earlier if earlier.startswith("helm_release.") else before(earlier)

    order = [f"helm_release.{name}" for name in ("jobset", "kubeflow-trainer", "mpi", "kueue", "queues")]
    assert list(map(before, order[1:])) == order[:-1]
    assert all(releases[name]["atomic"] and releases[name]["version"] for name in ("jobset", "kueue"))


def test_each_machine_family_gets_its_zones_disks_and_the_latest_driver(plans):
    pools = planned(plans, "standard-cluster", "google_container_node_pool")
    for machine in FAMILIES.values():
        pool = pools[f"pool_{machine.name}"]
        [node] = pool["node_config"]
        assert node["machine_type"] == machine.name
        assert pool["autoscaling"][0]["total_min_node_count"] == pool["initial_node_count"] == 0
        assert [taint["key"] for taint in node["taint"]] == ["tunestack.dev/pool"]  # GKE adds the GPU's.
        if machine.gpus:
            [gpu] = node["guest_accelerator"]
            assert gpu["count"] == machine.gpus
            assert gpu["gpu_driver_installation_config"] == [{"gpu_driver_version": "LATEST"}]
    b200 = pools["pool_a4-highgpu-8g"]
    assert b200["node_locations"] == ["europe-west4-b"]
    assert b200["node_config"][0]["disk_type"] == "hyperdisk-balanced"
    assert b200["node_config"][0]["ephemeral_storage_local_ssd_config"][0]["local_ssd_count"] == 32


def test_each_capacity_type_has_the_settings_that_gke_demands(plans):
    pools = planned(plans, "standard-cluster", "google_container_node_pool")

    def facts(name):
        pool = pools[f"pool_{name}"]
        [node], [management] = pool["node_config"], pool["management"]
        reservations = [(r["consume_reservation_type"], r["values"]) for r in node["reservation_affinity"]]
        return (
            node["spot"],
            bool(node["flex_start"]),
            bool(pool["queued_provisioning"]),
            management["auto_repair"],
            reservations,
        )

    assert facts("on-demand") == (False, False, False, True, [])
    assert facts("spot") == (True, False, False, True, [])
    assert facts("flex") == (False, True, False, False, [("NO_RESERVATION", None)])
    assert facts("queued") == facts("flex-queued") == (False, True, True, False, [("NO_RESERVATION", None)])
    assert facts("reserved") == (False, False, False, True, [("SPECIFIC_RESERVATION", ["ours"])])


def test_a_list_of_capacities_is_a_compute_class_over_a_node_pool_each_or_over_machines(plans):
    def priorities(name):
        values = planned(plans, f"{name}-operators", "helm_release")["capacity"]["values"][0]
        [found] = yaml.safe_load(yaml.safe_load(values)["manifests"])["items"]
        assert found["metadata"]["name"] == f"tunestack-{name}-either"
        assert found["spec"]["whenUnsatisfiable"] == "DoNotScaleUp" and "activeMigration" not in found["spec"]
        return found["spec"]["priorities"]

    pools = {p["name"]: p for p in planned(plans, "standard-cluster", "google_container_node_pool").values()}
    nodes = [pools[name]["node_config"][0] for rule in priorities("standard") for name in rule["nodepools"]]
    assert [node["spot"] for node in nodes] == [True, False]
    labels = {"tunestack.dev/pool": "either", "cloud.google.com/compute-class": "tunestack-standard-either"}
    assert all(node["labels"] == {t["key"]: t["value"] for t in node["taint"]} == labels for node in nodes)
    chosen = [(rule["machineType"], rule["spot"]) for rule in priorities(LONGEST)]
    assert chosen == [("g2-standard-12", True), ("g2-standard-12", False)]


def test_the_system_pool_can_grow_by_a_node_for_each_launcher(plans):
    pools = planned(plans, "standard-cluster", "google_container_node_pool")
    assert pools["pool_system"]["autoscaling"][0]["total_max_node_count"] > 2 * 8 + 8


def test_on_a_shared_vpc_nothing_of_the_network_is_ours(tmp_path):
    network = {"project": "acme-host", "name": "corp", "subnet": "ml", "pods_range": "ml-pods"}
    (tmp_path / "environments").mkdir()
    keys = GKE | {"pools": {"l4": {"gpu": "l4"}}, "network": network}
    (tmp_path / "environments/dev.yaml").write_text(yaml.safe_dump(keys))
    folder = synthesize(tmp_path, "offline", TUNESTACK_PURPOSE="offline")
    plans = plan_all(
        {part: StackFolder(folder / f"dev-{part}", offline=True) for part in ("base", "cluster")}, new=True
    )
    assert not [c.address for plan in plans.values() for c in plan.changes if "google_compute_" in c.type]
    [cluster] = planned(plans, "cluster", "google_container_cluster").values()
    assert cluster["network"] == "projects/acme-host/global/networks/corp"
    assert cluster["subnetwork"] == "projects/acme-host/regions/europe-west4/subnetworks/ml"
    assert cluster["ip_allocation_policy"][0]["cluster_secondary_range_name"] == "ml-pods"
    assert "master_ipv4_cidr_block" not in cluster["private_cluster_config"][0]
    [[share]] = (each["networks"] for each in planned(plans, "base", "google_filestore_instance").values())
    assert (share["network"], share["connect_mode"]) == (cluster["network"], "PRIVATE_SERVICE_ACCESS")


def test_only_flex_start_pools_wait_for_queued_provisioning(plans):
    values = planned(plans, "standard-operators", "helm_release")["queues"]["values"][0]
    objects = yaml.safe_load(yaml.safe_load(values)["manifests"])["items"]
    queues = {o["metadata"]["name"]: o["spec"] for o in objects if o["kind"] == "ClusterQueue"}
    assert len(queues) == len(CAPACITIES | MACHINES)
    assert [name for name, spec in queues.items() if "admissionChecksStrategy" in spec] == [
        "tunestack-standard-flex",
        "tunestack-standard-queued",
    ]
    [flavour] = queues["tunestack-standard-queued"]["resourceGroups"][0]["flavors"]
    assert {"name": "nvidia.com/gpu", "nominalQuota": "16"} in flavour["resources"]


@pytest.mark.parametrize("name", ["standard", LONGEST])
def test_the_cluster_is_private_yet_open_to_its_clients_and_its_webhooks(plans, deployable, name):
    [cluster] = planned(plans, f"{name}-cluster", "google_container_cluster").values()
    [private], [firewall] = (
        cluster["private_cluster_config"],
        planned(plans, f"{name}-cluster", "google_compute_firewall").values(),
    )
    assert private["enable_private_nodes"]
    assert firewall["source_ranges"] == [private["master_ipv4_cidr_block"]]
    assert "9443" in firewall["allow"][0]["ports"]
    assert cluster["control_plane_endpoints_config"][0]["dns_endpoint_config"][0]["allow_external_traffic"]
    assert (
        "dns_endpoint_config" in config(deployable, f"{name}-workloads")["provider"]["kubernetes"][0]["host"]
    )
    assert cluster["deletion_protection"] == (name == LONGEST)


@pytest.mark.parametrize("name", ["standard", LONGEST])
def test_the_cluster_admits_the_role_binding_in_trainers_chart_and_none_for_anonymous_users(plans, name):
    [cluster] = planned(plans, f"{name}-cluster", "google_container_cluster").values()
    allowed = [key for key, on in cluster["rbac_binding_config"][0].items() if on]
    assert allowed == ["enable_insecure_binding_system_authenticated"]


def test_workload_identity_bindings_wait_for_the_cluster(deployable):
    resources = config(deployable, "standard-cluster")["resource"]
    bindings = [
        r for kind in resources.values() for r in kind.values() if "svc.id.goog/" in r.get("member", "")
    ]
    assert [binding["depends_on"] for binding in bindings] == [["google_container_cluster.gke_cluster"]] * 9


def test_grants_are_few_and_on_the_resources_alone(plans):
    changes = [c for name, plan in plans.items() if name.startswith("standard") for c in plan.changes]
    assert not any("key" in change.type for change in changes)
    grants = [
        (
            c.after.get("bucket") or c.after.get("secret_id") or c.type.split("_")[1],
            c.after["role"].removeprefix("roles/"),
        )
        for c in changes
        if "_iam_" in c.type and not c.address.split(".")[1].startswith("server_")
    ]
    assert sorted(grants) == [
        ("acme-ml-ts-standard-build", "storage.objectViewer"),
        ("acme-ml-tunestack-standard", "storage.objectUser"),
        ("artifact", "artifactregistry.reader"),  # on our repository, and on that of an experiment's image
        ("artifact", "artifactregistry.reader"),
        ("artifact", "artifactregistry.writer"),
        ("project", "container.defaultNodeServiceAccount"),
        ("project", "logging.logWriter"),
        ("project", "serviceusage.serviceUsageConsumer"),
        ("team.models", "storage.objectViewer"),
        ("tunestack-standard-HF_TOKEN", "secretmanager.secretAccessor"),
        *[("tunestack-standard-HOOK", "secretmanager.secretAccessor")] * 2,
    ]
    readers = planned(plans, "standard-cluster", "google_secret_manager_secret_iam_member").values()
    of_supervisor = "/subject/ns/tunestack-standard/sa/tunestack-standard-supervisor"
    assert [each["secret_id"] for each in readers if each["member"].endswith(of_supervisor)] == [
        "tunestack-standard-HOOK"
    ]


def test_a_replica_reads_its_model_and_writes_its_records_but_can_touch_no_run(plans):
    release = planned(plans, "standard-workloads", "helm_release")["serve_router"]
    pod = yaml.safe_load(yaml.safe_load(release["values"][0])["manifests"])["items"][-1]["spec"]["template"]
    account = pod["spec"]["serviceAccountName"]
    made = planned(plans, "standard-workloads", "kubernetes_service_account_v1").values()
    assert account in [each["metadata"][0]["name"] for each in made]
    grants = [
        change.after
        for change in plans["standard-cluster"].changes
        if change.after.get("member", "").endswith(f"/sa/{account}")
    ]

    def roles(name, kind="Object"):
        return {
            grant["role"].removeprefix("roles/storage.")
            for grant in grants
            if "bucket" in grant
            if all(holds(each["expression"], grant["bucket"], name, kind) for each in grant["condition"])
        } - {"legacyBucketReader"}  # which shows names alone

    assert roles(f"{promoted_path('x/1@abc')}/run/model/model.safetensors") == {"objectViewer"}
    assert roles("servers") == roles(f"{server_path('router')}/replicas/a.json") == {"objectUser"}
    assert roles("runs/x/1", "Folder") == {"objectCreator"}
    assert not any(map(roles, ("runs/x/1/result.json", "inputs/1/rows.jsonl", "servers.csv", "promoted.csv")))

    [mounted] = [each["csi"] for each in pod["spec"]["volumes"] if each["name"] == "secrets"]
    [provider] = [
        each
        for release in planned(plans, "standard-workloads", "helm_release").values()
        if "SecretProviderClass" in str(release.get("values"))
        for each in yaml.safe_load(yaml.safe_load(release["values"][0])["manifests"])["items"]
        if each["metadata"]["name"] == mounted["volumeAttributes"]["secretProviderClass"]
    ]
    wanted = [
        each["resourceName"].split("/")[3] for each in json.loads(provider["spec"]["parameters"]["secrets"])
    ]
    assert (
        wanted
        == [each["secret_id"] for each in grants if "secret_id" in each]
        == ["tunestack-standard-HF_TOKEN"]
    )


def test_google_itself_protects_the_results(plans):
    bucket = planned(plans, "standard-base", "google_storage_bucket")["results_bucket"]
    [filestore] = planned(plans, "standard-base", "google_filestore_instance").values()
    assert (bucket["force_destroy"], bucket["public_access_prevention"]) == (False, "enforced")
    assert bucket["hierarchical_namespace"] == [{"enabled": True}]
    assert filestore["deletion_protection_enabled"]
    assert filestore["networks"][0]["network"] == "tunestack-standard"


def test_the_share_is_made_writable_outside_the_restricted_namespace(plans):
    namespaces = planned(plans, "standard-workloads", "kubernetes_namespace_v1").values()
    levels = {
        n["metadata"][0]["name"]: n["metadata"][0]["labels"]["pod-security.kubernetes.io/enforce"]
        for n in namespaces
    }
    release = planned(plans, "standard-workloads", "helm_release")["nfs"]
    assert (levels["tunestack-standard"], levels[release["namespace"]]) == ("restricted", "baseline")
    assert release["wait_for_jobs"] and '"chown"' in release["values"][0]


@pytest.mark.conformance
def test_every_stack_is_valid_under_opentofu(deployable, tmp_path):
    providers = TERRAFORM.prefix() / "plugins/registry.terraform.io"
    shutil.copytree(providers, tmp_path / "mirror/registry.opentofu.org", copy_function=os.symlink)
    tofu = OPENTOFU.program("tofu")
    for stack in deployable.iterdir():
        variables = os.environ | LOOPBACK_ONLY | {"TF_DATA_DIR": str(tmp_path / stack.name)}
        for arguments in (["init", "-backend=false", f"-plugin-dir={tmp_path / 'mirror'}"], ["validate"]):
            done = subprocess.run(
                [tofu, *arguments], cwd=stack, env=variables, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr


@pytest.mark.conformance
def test_checkov_finds_nothing_but_exceptions_with_reasons(deployable):
    checkov = Tool("checkov", ("checkov=3.2.489",)).program("checkov")
    files = [f"--file={file}" for file in deployable.glob("*/cdk.tf.json")]
    command = [checkov, *files, "--framework=terraform_json", "--output=json", "--skip-download"]
    done = subprocess.run(command, env=os.environ | LOOPBACK_ONLY, capture_output=True, text=True)
    results = json.loads(done.stdout)["results"]
    assert len(results["passed_checks"]) > 100
    # Checkov 3.2 reads no exceptions from Terraform's JSON, so they are matched here.
    reasons = {
        (file.parent.name, name, skip["id"]): skip["comment"]
        for file in deployable.glob("*/cdk.tf.json")
        for resources in json.loads(file.read_text()).get("resource", {}).values()
        for name, resource in resources.items()
        for skip in resource["//"].get("checkov", {}).get("skip", ())
    }
    findings = {
        (Path(found["file_abs_path"]).parent.name, found["resource"].rpartition(".")[2], found["check_id"])
        for found in results["failed_checks"]
    }
    assert findings <= set(reasons), findings - set(reasons)
    assert all(len(reason) > 20 for reason in reasons.values())


def test_kueue_asks_again_within_a_minute_and_still_queues_each_kind(deployable):
    values = json.loads(
        config(deployable, "standard-operators")["resource"]["helm_release"]["kueue"]["values"][0]
    )
    stated = yaml.safe_load(values["managerConfig"]["controllerManagerConfigYaml"])
    assert stated["waitForPodsReady"]["requeuingStrategy"] == {"backoffMaxSeconds": 60}
    kinds = {name.rpartition("/")[2] for name in stated["integrations"]["frameworks"]}
    assert {"job", "jobset", "mpijob", "trainjob"} <= kinds


def test_the_mpi_operator_that_is_installed_can_resume_a_suspended_mpijob(deployable):
    release = config(deployable, "standard-operators")["resource"]["helm_release"]["mpi"]
    assert release["set_sensitive"][0]["value"].endswith('mpi-operator:0.8.2"))}')
    assert "jobs/status" in release["values"][0]


def test_helm_keeps_the_shared_runtimes_which_other_peoples_trainjobs_may_use(deployable):
    values = yaml.safe_load(config(deployable, "existing-workloads")["locals"]["with_runtimes"])
    _, *runtimes = yaml.safe_load_all(values["manifests"])
    assert [each["metadata"]["annotations"]["helm.sh/resource-policy"] for each in runtimes] == ["keep"] * 7
