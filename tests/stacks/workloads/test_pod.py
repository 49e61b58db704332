import json

import pytest

from stacks.workloads.placement import ZONE_LABEL
from tests.fixtures.workspace import DEV, KINDS, pod_specs, walk
from trainer.supervisor.objects import ROLE_LABEL
from tunestack.local import kubelet, operators


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        ({"pool": "cpu"}, {"TUNESTACK_OUTPUT_URL": "{url}"}),
        ({"pool": "l4", "storage": "nfs"}, {"TUNESTACK_COPY_URL": "{url}", "TUNESTACK_NOTICE": "15"}),
    ],
)
def test_the_trainer_is_told_of_the_bucket_and_of_spots_notice(workspace, compute, expected):
    workspace.write("environments/dev.yaml", DEV | {"nfs": {"size_gb": 1024}})
    workspace.experiment(compute=compute)
    url = f"gs://{workspace.target().bucket}/runs/{workspace.load().id}"
    (pod,) = pod_specs(workspace.render())
    told = {entry["name"]: entry.get("value") for entry in pod["containers"][0]["env"]}
    assert told.pop("TUNESTACK_HUB_CACHE_URL") == f"gs://{workspace.target().bucket}/hub-cache"
    assert {name: value for name, value in told.items() if name.endswith(("_URL", "_NOTICE"))} == {
        name: value.format(url=url) for name, value in expected.items()
    }


def test_a_rehearsal_is_not_told_of_the_bucket(workspace, tmp_path):
    workspace.experiment(compute={"pool": "cpu"})
    (pod,) = operators.pods(workspace.render(), 1)
    assert "gs://" in json.dumps(pod.spec)
    assert "gs://" not in json.dumps(kubelet.process(pod, tmp_path, "python", {}, {}).environ)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("nodes", "zones", "held"), [(2, [], True), (1, [], False), (2, ["us-central1-a"], False)]
)
def test_the_nodes_of_a_run_must_share_a_zone_and_a_launcher_need_not(workspace, kind, nodes, zones, held):
    workspace.write("environments/dev.yaml", DEV | {"pools": {"cpu": DEV["pools"]["cpu"] | {"zones": zones}}})
    workspace.experiment(compute=KINDS[kind] | {"nodes": nodes})
    for template in (each for each in walk(workspace.render()) if isinstance(each, dict) and "spec" in each):
        if "containers" not in template["spec"]:
            continue
        labels = template["metadata"]["labels"]
        affinity = template["spec"].get("affinity", {}).get("podAffinity", {})
        terms = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", [])
        assert [term["topologyKey"] for term in terms] == [ZONE_LABEL] * (held and ROLE_LABEL not in labels)
        # The first pod is placed only if it matches its own term.
        assert all(term["labelSelector"]["matchLabels"].items() <= labels.items() for term in terms)


def test_autopilot_is_told_not_to_evict_an_mpijobs_launcher(workspace):
    workspace.write("environments/dev.yaml", DEV | {"mode": "autopilot"})
    workspace.experiment(compute={"pool": "l4", "kind": "mpijob"})
    roles = workspace.render()[-1]["spec"]["mpiReplicaSpecs"]
    notes = {role: spec["template"]["metadata"]["annotations"] for role, spec in roles.items()}
    key = "cluster-autoscaler.kubernetes.io/safe-to-evict"
    assert {role: each.get(key) for role, each in notes.items()} == {"Launcher": "false", "Worker": None}


@pytest.mark.parametrize(("disk_gb", "asked"), [(None, "88Gi"), (500, "326Gi")])
def test_on_autopilot_a_pod_asks_for_what_the_pools_disk_leaves(workspace, disk_gb, asked):
    pools = {"l4": {"gpu": "l4", "gpus_per_node": 8, "disk_gb": disk_gb}}
    workspace.write("environments/dev.yaml", DEV | {"mode": "autopilot", "pools": pools})
    workspace.experiment()
    [pod] = pod_specs(workspace.render())
    assert pod["containers"][0]["resources"]["requests"]["ephemeral-storage"] == asked
