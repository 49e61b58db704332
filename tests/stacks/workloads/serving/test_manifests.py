"""A server's objects: what they let in, what they hold, and which changes replace its pods."""

import json

import pytest

from stacks.workloads.serving.manifests import manifests, template
from tests.fixtures.pins import ON_THE_HUB, pin, promoted
from tests.fixtures.workspace import DEV, walk


@pytest.fixture
def serve(workspace):
    return lambda model=None, **keys: pin(workspace.root, model or promoted(), **{"pool": "l4"} | keys)


def of_kind(server, kind):
    return next(each for each in manifests(server) if each["kind"] == kind)["spec"]


def test_only_its_own_namespace_and_its_clients_may_call_it(serve):
    server = serve(clients=["shop"])
    assert of_kind(server, "Service")["type"] == "ClusterIP"
    [[source]] = (rule["from"] for rule in of_kind(server, "NetworkPolicy")["ingress"])
    assert source["namespaceSelector"]["matchExpressions"][0]["values"] == ["shop", "tunestack-dev"]


def test_the_engine_reads_only_its_own_model_and_no_secret_that_it_does_not_need(serve):
    def mounts(model):
        return {
            each["name"]: each for each in template(serve(model))["spec"]["containers"][0]["volumeMounts"]
        }

    assert mounts(promoted()).keys() == {"scratch", "shm", "own", "model"}
    assert mounts(promoted())["model"]["readOnly"]
    assert f"only-dir=promoted/{promoted().digest}" in json.dumps(template(serve()))
    assert mounts(promoted(adapter=ON_THE_HUB))["secrets"]["subPath"] == "HF_TOKEN"


def test_only_a_new_model_or_attempt_replaces_the_pods(workspace, serve):
    first = template(serve())
    pools = DEV["pools"] | {"l4": DEV["pools"]["l4"] | {"usd_per_hour": 9, "max_nodes": 9}}
    workspace.write("environments/dev.yaml", DEV | {"pools": pools})
    assert template(serve(replicas=3, clients=["shop"], accept=promoted().pin)) == first
    assert first not in (template(serve(attempt=2)), template(serve(promoted("x/2"))))


def test_an_old_replica_stays_for_the_new_one_unless_the_pool_is_full(serve):
    rollouts = [of_kind(serve(replicas=count), "Deployment")["strategy"]["rollingUpdate"] for count in (7, 8)]
    assert rollouts == [{"maxSurge": 1, "maxUnavailable": 0}, {"maxSurge": 0, "maxUnavailable": 1}]


def test_a_gpu_without_bf16_serves_in_fp16(serve):
    assert "float16" in walk(template(serve(pool="t4"))) and "bfloat16" in walk(template(serve()))


@pytest.mark.parametrize("pool", ["l4", "cpu"])
def test_a_templates_argument_is_not_expanded_by_kubernetes(serve, pool):
    server = serve(promoted(template_arguments={"date": "$(HOME)"}), pool=pool)
    assert '{"date": "$$(HOME)"}' in template(server)["spec"]["containers"][0]["args"]
