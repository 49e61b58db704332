import pytest
from kubernetes.utils import parse_quantity

from stacks.config.catalog import catalog
from stacks.config.environment import Environment
from stacks.config.target import Target
from stacks.workloads.manifests import manifests
from stacks.workloads.placement import GPU, light_placement, placement
from tests.fixtures.workspace import DEV, pod_specs

GIB = 2**30


def target(mode="standard", operators=(), **pool):
    keys = {"project": "acme-ml", "region": "us-central1", "mode": mode, "operators": operators}
    return Target("dev", Environment.model_validate(keys | {"pools": {"p": pool}}))


def requests(place):
    return {name: parse_quantity(quantity) for name, quantity in place.resources["requests"].items()}


def test_a_pod_asks_for_its_share_of_the_disk_and_has_no_disk_limit():
    pool = target(gpu="l4", gpus_per_node=2, disk_gb=100)  # GKE leaves 49 GiB of this disk.
    whole, half = placement(pool, "p", gpus=2), placement(pool, "p", gpus=1)
    assert 30 * GIB < requests(whole)["ephemeral-storage"] <= (49 - 5) * GIB  # less the sidecar's
    assert requests(half)["ephemeral-storage"] == requests(whole)["ephemeral-storage"] / 2
    assert set(whole.resources["limits"]) == {"memory", GPU}


def test_local_ssds_are_the_disk():
    assert (
        requests(placement(target(gpu="a100-80gb", gpus_per_node=2), "p", gpus=2))["ephemeral-storage"]
        > 500 * GIB
    )


def test_a_whole_node_leaves_room_for_what_gke_runs_on_it():
    for machine in catalog().machines.values():
        asked = requests(placement(target(machine=machine.name), "p", gpus=machine.gpus))
        # Beside a GPU, GKE's agents and the bucket's sidecar ask for about a whole CPU.
        assert (2 if machine.gpus else 1) <= machine.cpus - asked["cpu"] <= 3
        assert 0.55 * machine.memory_gb < asked["memory"] / GIB < 0.97 * machine.memory_gb - 4


# From Google's "Resource requests in Autopilot": by GPU and count, the most CPUs, memory and disk.
AUTOPILOT = {
    "l4": {1: (31, 115), 2: (23, 83), 4: (47, 177), 8: (95, 363)},
    "a100-40gb": {1: (11, 74), 2: (22, 148), 4: (46, 310), 8: (94, 632), 16: (94, 1264)},
    "a100-80gb": {1: (11, 148, 280), 2: (22, 310, 585), 4: (46, 632, 1220), 8: (94, 1264, 2540)},
    "h100": {8: (206, 1795, 5250)},
    "h100-mega": {8: (206, 1795, 5250)},
    "h200": {8: (220, 2810, 10240)},
    "b200": {8: (220, 3800, 10240)},
    "rtx-pro-6000": {1: (47, 164), 2: (94, 330), 4: (190, 675), 8: (380, 1350)},
}


@pytest.mark.parametrize("machine", catalog().machines.values(), ids=lambda machine: machine.name)
def test_with_its_sidecar_a_pod_stays_under_the_caps_of_autopilot(machine):
    """A shape that isn't in the table is held to what its machine has."""
    caps = AUTOPILOT.get(machine.gpu, {}).get(machine.gpus, (machine.cpus - 1, machine.memory_gb * 0.95))
    most_cpus, most_gib, most_disk, *_ = *caps, machine.local_ssds * 375 or 56 * 1024
    shape = {"gpu": machine.gpu, "gpus_per_node": machine.gpus} if machine.gpu else {"machine": machine.name}
    asked = requests(placement(target("autopilot", **shape), "p", gpus=machine.gpus))
    assert asked["cpu"] + 1 <= most_cpus
    assert asked["memory"] / GIB + 4 <= most_gib
    assert asked["ephemeral-storage"] / GIB + 5 <= most_disk


def test_a_g2_standard_12_keeps_room_for_gkes_agents():
    """GKE reserves 4.52 GiB of it, image streaming 0.18, and the kubelet 0.1."""
    asked = requests(placement(target(gpu="l4"), "p", gpus=1))["memory"] / GIB
    assert 48 * 0.97 - 4.52 - 0.18 - 0.1 - float(asked) >= 2.5


@pytest.mark.parametrize("mode", ["standard", "autopilot"])
@pytest.mark.parametrize("max_nodes", [1, 2])
def test_every_flex_start_pod_selects_flex_start(mode, max_nodes):
    place = placement(target(mode, gpu="l4", capacity="flex-start", max_nodes=max_nodes), "p", gpus=1)
    assert place.node_selector["cloud.google.com/gke-flex-start"] == "true"


@pytest.mark.parametrize(("mode", "grace"), [("standard", 120), ("autopilot", 25)])
def test_a_pod_that_may_land_on_spot_selects_its_class_and_has_spots_notice(workspace, mode, grace):
    pools = {"p": {"gpu": "l4", "capacity": ["on-demand", "spot"]}}
    workspace.write("environments/dev.yaml", DEV | {"mode": mode, "pools": pools})
    workspace.experiment()
    [pod] = pod_specs(workspace.render())
    googles = {key: value for key, value in pod["nodeSelector"].items() if "google" in key}
    assert googles == {"cloud.google.com/compute-class": "tunestack-dev-p"}
    assert {"name": "TUNESTACK_NOTICE", "value": "15"} in pod["containers"][0]["env"]
    assert pod["terminationGracePeriodSeconds"] == grace


@pytest.mark.parametrize(
    ("pool", "labels"),
    [
        ({"gpu": "l4"}, {"gke-accelerator": "nvidia-l4", "gke-gpu-driver-version": "latest"}),
        ({"gpu": "l4", "capacity": "spot"}, {"gke-spot": "true"}),
        ({"gpu": "l4", "capacity": "flex-start"}, {"gke-flex-start": "true"}),
        ({"gpu": "l4", "capacity": "reservation", "reservation": "r"}, {"reservation-name": "r"}),
        ({"machine": "c4-standard-8"}, {"machine-family": "c4"}),
    ],
)
def test_on_autopilot_the_selector_says_what_a_node_pool_would(pool, labels):
    selector = placement(target("autopilot", **pool), "p", gpus=int("gpu" in pool)).node_selector
    assert selector.items() >= {(f"cloud.google.com/{key}", value) for key, value in labels.items()}


@pytest.mark.parametrize(
    ("cpus", "memory_gb", "spelled"),
    [(1, 1, ("1", "1Gi")), (1.5, 1.5, ("1500m", "1536Mi")), (64, 1024, ("64", "1Ti"))],
)
def test_quantities_are_spelled_as_the_server_spells_them(cpus, memory_gb, spelled):
    cluster = {"context": "c", "namespace": "n", "volume_claim": "v"}
    keys = {"existing_cluster": cluster, "pools": {"p": {"cpus": cpus, "memory_gb": memory_gb}}}
    asked = placement(Target("dev", Environment.model_validate(keys)), "p", gpus=0).resources["requests"]
    assert (asked["cpu"], asked["memory"]) == spelled


def test_a_launcher_stays_off_the_gpu_nodes_but_waits_in_their_queue(workspace):
    pool = target(operators=["kueue"], gpu="l4")
    light = light_placement(pool, "p")
    assert light.node_selector == {"tunestack.dev/pool": "system"}
    assert GPU not in light.resources["requests"]
    workspace.experiment(compute={"kind": "mpijob"})
    job = manifests(pool, workspace.load())[-1]
    assert job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] == "tunestack-dev-p"
