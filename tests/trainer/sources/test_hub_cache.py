"""A model's weights cross NAT once: the real clients, a stand-in for the hub and one for the bucket."""

import json
import os
import subprocess
import sys

import pytest
from huggingface_hub import constants, hf_hub_download

from tests.fixtures.flaky_bucket import flaky_bucket
from tests.fixtures.hub import COMMIT, hub_file
from trainer import variables
from trainer.sources import hub_cache
from trainer.sources.hub_cache import fetch_weights
from trainer.sources.locations import ModelSource

SHARDS = {"one.safetensors": "first", "two.safetensors": "second"}
SOURCE = ModelSource("org/m", COMMIT, "org/m")


@pytest.fixture
def bucket(server, monkeypatch):
    index = json.dumps({"weight_map": {f"layer.{name}": name for name in SHARDS}})
    for name, text in (SHARDS | {"model.safetensors.index.json": index}).items():
        server.answers[f"/org/m/resolve/{COMMIT}/{name}"] = hub_file(text)
    server.otherwise = 404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}, ""
    with flaky_bucket() as front:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", front.url)
        monkeypatch.setenv(variables.HUB_CACHE_URL, "gs://b/hub-cache")
        monkeypatch.setattr(hub_cache, "POLL_SECONDS", 0.05)
        yield front


def downloaded(server):
    return sorted(name for path in server.sent if (name := path.rpartition("/")[2]) in SHARDS)


def test_a_new_node_takes_them_from_the_bucket_and_the_hubs_client_finds_them(
    server, bucket, tmp_path, monkeypatch
):
    for node in "first", "second":
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / node))
        fetch_weights(SOURCE)
        for name, text in SHARDS.items():
            path = tmp_path / node / hf_hub_download("org/m", name, revision=COMMIT)
            assert path.is_relative_to(tmp_path / node) and path.read_text() == text
    assert downloaded(server) == list(SHARDS)
    assert bucket.names("hub-cache/") == [f"models--org--m/{COMMIT}/{name}" for name in SHARDS]


@pytest.mark.slow
def test_nodes_that_start_together_download_each_file_once(server, bucket, tmp_path):
    program = (
        "from trainer.sources.hub_cache import fetch; import huggingface_hub.file_download; "
        f"input('\\n'); fetch('org/m', '{COMMIT}', {list(SHARDS)})"
    )
    nodes = []
    for node in map(tmp_path.joinpath, "abc"):
        own = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HUB_CACHE": str(node), "TUNESTACK_SCRATCH": str(node)}
        pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        nodes.append(subprocess.Popen([sys.executable, "-c", program], env=os.environ | own, **pipes))
    for node in nodes:
        node.stdout.readline()
    for node in nodes:
        os.write(node.stdin.fileno(), b"\n")
    assert [node.communicate(timeout=120) and node.returncode for node in nodes] == [0, 0, 0]
    assert downloaded(server) == list(SHARDS) and len(list(tmp_path.glob("?/*/snapshots/*/two.*"))) == 3


def test_the_lease_of_a_pod_that_is_gone_is_taken_over(server, bucket, monkeypatch):
    from trainer.sources import cached_file

    lease = cached_file.CachedFile(
        bucket.objects, "hub-cache", "model", "org/m", COMMIT, "one.safetensors"
    ).lease
    bucket.objects.blob(lease).upload_from_string("gone")
    monkeypatch.setattr(cached_file, "EXPIRY_SECONDS", 0.3)
    fetch_weights(SOURCE)
    assert downloaded(server) == list(SHARDS) and not bucket.names("hub-cache/leases/")
    assert server.sent[-1].endswith("one.safetensors")
