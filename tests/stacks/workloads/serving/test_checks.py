"""Whether a model fits its replica and its pool, what it costs, and what it leaves to the runs."""

import json

import pytest

from stacks.workloads.queues import cluster_queues
from stacks.workloads.serving.fit import ServerFit
from stacks.workspace import Workspace
from tests.fixtures.pins import LLAMA_8B, ON_THE_HUB, pin, promoted
from tests.fixtures.workspace import DEV
from trainer.errors import BadInput

POOLS = {
    "l4": {"gpu": "l4", "gpus_per_node": 2, "max_nodes": 2, "usd_per_hour": 2},
    "eight": {"gpu": "l4", "gpus_per_node": 8, "max_nodes": 2, "usd_per_hour": 8},
    "t4": {"gpu": "t4"},
    "flex": {"gpu": "h100", "capacity": "flex-start"},
    "cpu": {"machine": "c3-standard-8"},
}


@pytest.fixture
def serve(workspace):
    workspace.write("environments/dev.yaml", DEV | {"pools": POOLS, "operators": ["jobset", "kueue"]})
    return lambda model=None, **keys: pin(workspace.root, model or promoted(), **{"pool": "l4"} | keys)


def refusal(workspace, serve, *model, **keys):
    with pytest.raises(BadInput) as raised:
        serve(*model, **keys)
        Workspace.load(workspace.root)
    return str(raised.value)


def test_the_fit_counts_weights_and_the_cache_of_one_request_on_each_gpu(serve):
    model, gib = promoted(size=LLAMA_8B), 2**30
    one, two = (ServerFit(serve(model, gpus=gpus)) for gpus in (1, 2))
    assert one.needed == 2 * 8_030_261_248 + 2 * gib + 1 * gib  # 128 KiB for each of 8,192 tokens
    assert two.needed == 8_030_261_248 + 2 * gib + gib / 2
    assert one.needed < one.available < 22.5 * gib
    assert one.cached_tokens == (one.available - 2 * 8_030_261_248 - 2 * gib) // (128 * 1024)


@pytest.mark.parametrize(
    ("changes", "keys", "message"),
    [
        ({"size": LLAMA_8B}, {"pool": "t4"}, "model: doesn't fit"),
        ({"size": LLAMA_8B}, {"pool": "cpu"}, "raise `cpus`, or choose a pool with more memory"),
        ({"size": LLAMA_8B}, {"max_length": 100_000}, "; set `max_length: "),
        ({"size": LLAMA_8B | {"heads": 9}}, {"gpus": 2}, "gpus: must divide the model's 9 attention heads"),
        ({"takes_fp16": False}, {"pool": "t4"}, "pool: this model overflows in fp16"),
        ({"adapter": ON_THE_HUB}, {"pool": "cpu"}, "promote it again to merge it"),
        ({}, {"max_length": 4096}, "the model has only 2,048 positions"),
        ({}, {"max_length": 200}, "a held-out row that checks the model needs 300"),
        ({}, {"pool": "l44"}, "serve.router.pool: "),
        ({}, {"pool": None}, "serve.router.pool: "),
        ({}, {"pool": "flex"}, "flex-start nodes end after seven days"),
        ({}, {"replicas": 5}, "pools.l4.max_nodes: its servers need 3 nodes"),
        ({}, {"gpus": 4}, "a node of the pool has only 2"),
        ({}, {"cpus": 2}, "cpus: has no effect on a GPU pool"),
        ({}, {"pool": "cpu", "image": "vllm:1"}, "image: has no effect on a CPU pool"),
        ({}, {"pool": "cpu", "cpus": 9}, "CPUs free; lower it"),
        ({}, {"accept": "yes"}, "isn't a pin"),
        ({}, {"clients": ["a b"]}, "serve.router.clients"),
        ({}, {"name": "9lives"}, "serve.9lives"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_key(workspace, serve, changes, keys, message):
    assert message in refusal(workspace, serve, promoted(**changes), **keys)


def test_the_length_that_a_refusal_offers_fits(workspace, serve):
    model = promoted(size=LLAMA_8B)
    offered = int(refusal(workspace, serve, model, max_length=100_000).split("max_length: ")[1].split("`")[0])
    assert not list(ServerFit(serve(model, max_length=offered)).problems())
    assert list(ServerFit(serve(model, max_length=offered + 1)).problems())


@pytest.mark.parametrize(("replicas", "nodes"), [(0, 0), (1, 1), (2, 2), (3, 2)])
def test_a_month_costs_the_whole_nodes_over_which_rollouts_may_spread_it(serve, replicas, nodes):
    assert serve(replicas=replicas).usd_per_month == nodes * 2 * 730


def test_servers_with_room_to_roll_on_one_node_share_its_price(serve):
    serve(name="other", pool="eight")
    assert serve(pool="eight").usd_per_month == 4 * 730


def test_a_run_is_not_promised_a_node_that_a_rollout_may_take(workspace, serve):
    workspace.experiment(environments=["dev"], compute={"pool": "l4"})
    assert "leave room for 0 of its 1 nodes" in refusal(workspace, serve, replicas=2)


@pytest.mark.parametrize(
    ("keys", "surges", "pauses"),
    [({"replicas": 3}, True, False), ({"replicas": 4}, False, False), ({"pool": "t4"}, False, True)],
)
def test_a_rollout_pauses_only_for_one_replica_without_a_spare_gpu(serve, keys, surges, pauses):
    server = serve(**keys)
    assert (server.surges, server.pauses) == (surges, pauses)


def test_runs_are_queued_for_what_the_servers_leave_and_refused_if_that_is_too_little(workspace, serve):
    target = serve().target
    [queue] = (
        each
        for each in cluster_queues(target)
        if (each["kind"], each["metadata"]["name"]) == ("ClusterQueue", target.queue("l4"))
    )
    quotas = queue["spec"]["resourceGroups"][0]["flavors"][0]["resources"]
    assert {each["name"]: str(each["nominalQuota"]) for each in quotas}["nvidia.com/gpu"] == "3"

    workspace.experiment(environments=["dev"], compute={"pool": "l4", "nodes": 1})
    Workspace.load(workspace.root)
    workspace.experiment(environments=["dev"], compute={"pool": "l4", "nodes": 2})
    assert "the servers of dev leave room for 1 of its 2 nodes" in refusal(workspace, serve)


def test_check_shows_a_servers_fit_and_its_month(serve, tunestack):
    serve(promoted(size=LLAMA_8B))
    [found] = json.loads(tunestack("check", "--json", "--offline").out)["servers"]
    assert (found["server"], found["usd_per_month"], found["rollout_pauses"]) == ("router", 1460, False)
    text = tunestack("check", "--offline").out
    assert "18.0 of 20." in text and "at most $1,460.00 a month" in text
