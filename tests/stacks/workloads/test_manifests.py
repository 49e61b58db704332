import random
import re
import subprocess

import pytest

from stacks.config import target
from stacks.config.run import Run
from stacks.workloads import runtimes
from stacks.workloads.mounted_source import MountedProgram
from stacks.workloads.workload import Workload, release_name
from tests.fixtures.workspace import DEV, KINDS, pod_specs, walk

every_kind = pytest.mark.parametrize("keys", KINDS.values(), ids=KINDS)


def render(workspace, keys, **compute):
    workspace.experiment(compute={"pool": "cpu", "nodes": 2} | keys | compute, env_vars={"EMPTY": ""})
    return workspace.render()


@every_kind
def test_every_pod_has_shared_memory_a_deadline_and_a_writable_run_folder(workspace, keys):
    pods = pod_specs(render(workspace, keys, max_hours=2))
    assert pods
    for pod in pods:
        (container,) = pod["containers"]
        mounts = {mount["mountPath"]: mount for mount in container["volumeMounts"]}
        volumes = {volume["name"]: volume for volume in pod["volumes"]}
        assert volumes[mounts["/dev/shm"]["name"]]["emptyDir"]["medium"] == "Memory"
        assert pod["activeDeadlineSeconds"] == 2.5 * 3600
        output = next(entry["value"] for entry in container["env"] if entry["name"] == "TUNESTACK_OUTPUT")
        assert output == f"/mnt/bucket/runs/{workspace.load().id}"
        bucket = volumes[mounts["/mnt/bucket"]["name"]]["csi"]
        assert not bucket.get("readOnly") and not mounts["/mnt/bucket"].get("readOnly")


@every_kind
def test_no_manifest_holds_an_empty_value_that_the_server_would_drop(workspace, keys):
    for block in walk(render(workspace, keys)):
        if isinstance(block, dict):
            empty = {key for key, value in block.items() if value in (None, "", [], {})}
            assert empty <= {"emptyDir", "torch"}  # These say something by being there.


@pytest.mark.parametrize("keys", [keys for name, keys in KINDS.items() if name != "intel-mpi"])
def test_only_the_training_pods_take_gpus(workspace, keys):
    pods = pod_specs(render(workspace, keys, pool="l4"))
    gpus = [pod["containers"][0]["resources"]["limits"].get("nvidia.com/gpu") for pod in pods]
    assert [count for count in gpus if count] == ["2"]


@pytest.mark.parametrize(
    ("keys", "master"),
    [(KINDS["job"], "{0}-0.{0}"), (KINDS["jobset"], "{0}-node-0-0.{0}")],
    ids=["job", "jobset"],
)
def test_node_zero_has_a_fixed_name_that_resolves_before_it_is_ready(workspace, keys, master):
    objects = render(workspace, keys)
    blocks = [block for block in walk(objects) if isinstance(block, dict)]
    assert {"name": "MASTER_ADDR", "value": master.format(objects[-1]["metadata"]["name"])} in blocks
    assert any(block.get("publishNotReadyAddresses") for block in blocks)
    assert any(block.get("completionMode") == "Indexed" for block in blocks)


def test_mpi_workers_end_with_the_run(workspace):
    assert render(workspace, KINDS["open-mpi"])[-1]["spec"]["runPolicy"]["cleanPodPolicy"] == "Running"
    jobset = render(workspace, KINDS["trainjob-mpi"])[0]["spec"]["template"]["spec"]
    assert jobset["successPolicy"]["targetReplicatedJobs"] == ["launcher"]


def test_the_kind_follows_from_the_operators(workspace):
    assert render(workspace, {})[-1]["kind"] == "JobSet"
    workspace.write("environments/dev.yaml", DEV | {"operators": []})
    assert [manifest["kind"] for manifest in workspace.render()] == ["Service", "Job"]


def test_derived_names_fit_and_differ_whatever_the_experiment_is_called(workspace):
    workspace.experiment()
    rng, experiment = random.Random(0), workspace.load().experiment
    names = {rng.choice("aA1") + "".join(rng.choices("abB1._-", k=rng.randrange(60))) for _ in range(300)}
    names |= {"x" * 100 + "1", "x" * 100 + "2", "a_b", "a-b", "A-b"}
    releases = {release_name(Run(name, experiment, workspace.root).id) for name in names}
    assert len(releases) == len(names)
    for name in releases:
        assert re.fullmatch("[a-z][-a-z0-9]*[a-z0-9]", name)
        for suffix in ("-dataset-initializer-0-0-xxxxx", "-node-0-999-xxxxx", "-worker-999"):
            assert len(name + suffix) <= 63


def test_a_new_image_or_launcher_leaves_a_run_alone_but_new_settings_replace_it(workspace, monkeypatch):
    def revisions():
        runs = workspace.load(), workspace.load("image=python:3")
        return [Workload(workspace.target(), run).revision for run in runs]

    workspace.script("pass", compute={"pool": "cpu"})
    before, manifests = revisions(), workspace.render()
    monkeypatch.setattr(target, "image_tag", lambda: "newer")
    monkeypatch.setattr(MountedProgram, "files", lambda _: {"other.py": ""})
    assert workspace.render() != manifests
    assert revisions() == before
    workspace.script("pass", compute={"pool": "cpu", "attempt": 2})
    assert not set(revisions()) & set(before)


def test_the_cluster_gets_seven_runtimes_with_pinned_images(workspace):
    found = runtimes.cluster_runtimes(workspace.target())
    assert [runtime["metadata"]["name"] for runtime in found] == [
        *(f"{name}-distributed" for name in ("torch", "deepspeed", "jax", "mlx")),
        *(f"torchtune-{model}" for model in ("llama3.2-1b", "llama3.2-3b", "qwen2.5-1.5b")),
    ]
    assert all(re.search(r":v?\d+\.\d+", pod["containers"][0]["image"]) for pod in pod_specs(found))
    workspace.write("environments/dev.yaml", DEV | {"operators": ["jobset"]})
    assert runtimes.cluster_runtimes(workspace.target()) == []


def test_an_initializer_reads_the_hub_token_from_its_file(workspace):
    container = runtimes.initializer(workspace.target(), "model", "hf://org/model")
    workspace.write("secrets/HF_TOKEN", "hf_$x y\n")
    workspace.write("bin/python", '#!/bin/sh\necho "$ACCESS_TOKEN $*"').chmod(0o755)
    command = [word.replace("/mnt", str(workspace.root)) for word in container["command"]]
    output = subprocess.check_output(command, env={"PATH": f"{workspace.root}/bin:/usr/bin:/bin"}, text=True)
    assert output == "hf_$x y -m pkg.initializers.model\n"
