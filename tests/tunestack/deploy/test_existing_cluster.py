"""`up`, `down` and `secret set`, against a real API server."""

import base64
import contextlib
import fcntl
import json
import os
import signal
import subprocess
import zipfile

import pytest

from tests.fixtures.cluster import Site, control_plane, eventually
from tunestack.terraform import StackFolder

pytestmark = [pytest.mark.slow, pytest.mark.deploys, pytest.mark.usefixtures("deploy_tools")]

UP, DOWN = (("up", "--env", "dev", "--yes"), ("down", "--env", "dev", "--yes"))
OPERATORS = ["jobset", "kubeflow-trainer", "mpi", "kueue"]
PLANTED = "hf_planted_7f3a9c1e5b"


def names(objects):
    """The experiments that these workloads are of."""
    return sorted(name.rpartition("-")[0] for name in objects)


def find(site, kind, experiment):
    [name] = [name for name in site.get(kind) if names([name]) == [experiment]]
    return name


def set_condition(site, kind, experiment, condition):
    status = {"status": {"conditions": [{"type": condition, "status": "True"}]}}
    name, patch = (
        find(site, kind, experiment),
        ("--subresource=status", "--type=merge", "-p", json.dumps(status)),
    )
    site.cluster.kubectl("patch", kind, name, "-n", site.namespace, *patch)


def contents(folder):
    for path in folder.rglob("*"):
        if path.suffix == ".tfplan":
            with zipfile.ZipFile(path) as plan:
                yield from map(plan.read, plan.namelist())
        elif path.is_file() and ".terraform" not in path.parts:
            yield path.read_bytes()


def test_runs_are_guarded_while_active_and_stay_over_once_ended(tmp_path, stand_in_mirror):
    with control_plane(tmp_path / "cluster") as cluster:
        site = Site.create(cluster, tmp_path / "workspace", operators=["jobset"])
        site.variables["TUNESTACK_MIRROR"] = str(stand_in_mirror)
        for name in ("active", "cleaned", "failed", "finished", "retried"):
            site.experiment(name)
        site.tunestack(*UP)
        assert names(site.get("jobsets")) == ["active", "cleaned", "failed", "finished", "retried"]
        # Kept in ConfigMaps, the releases can be read by a reviewer who may not list Secrets.
        assert not site.get("secrets")
        assert sum(name.startswith("sh.helm.release") for name in site.get("configmaps")) == 5 + 1

        cluster.kubectl("delete", "jobset", find(site, "jobsets", "cleaned"), "-n", site.namespace)
        for experiment, condition in {
            "finished": "Completed",
            "failed": "Failed",
            "retried": "Failed",
        }.items():
            set_condition(site, "jobsets", experiment, condition)
        before = site.get("jobsets")
        for name in ("active", "finished"):
            site.experiment(name, compute={"max_hours": 2})
        [refusal] = [
            line for line in site.tunestack(*UP, code=2).stderr.splitlines() if line.startswith("error")
        ]
        assert "active/" in refusal and "--interrupt" in refusal
        assert site.get("jobsets") == before

        site.write("experiments/active.yaml", "model: [broken")
        assert "Kept: the namespace" in site.tunestack(*DOWN).stdout
        assert not cluster.get("customresourcedefinitions")
        assert set(site.get("configmaps")) == {"kube-root-ca.crt", "tunestack-dev-ended"}

        site.experiment("active")
        site.experiment("retried", compute={"attempt": 2})
        site.tunestack(*UP)
        assert names(site.get("jobsets")) == ["active", "retried"]


def test_a_secret_must_have_a_value_and_the_value_goes_nowhere_else(site, tmp_path, cdktf_cli):
    site.environment(secrets=["HF_TOKEN"])
    site.experiment("tune")
    assert "tunestack secret set HF_TOKEN" in site.tunestack(*UP, code=2).stderr
    deploy = ("cdktf", "deploy", "dev-*", "--auto-approve")
    refused = site.tunestack(*deploy, code=1)
    assert "HF_TOKEN has no value" in " ".join((refused.stdout + refused.stderr).split())
    assert not site.get("jobs")

    site.variables |= {"TF_LOG": "trace", "TF_LOG_PATH": str(tmp_path / "terraform.log")}
    outputs = [site.tunestack("secret", "set", "HF_TOKEN", "--env", "dev", input=f"{PLANTED}\r\n")]
    outputs.append(site.tunestack(*deploy))
    assert names(site.get("jobs")) == ["tune"]
    encoded = base64.b64encode(PLANTED.encode()).decode()
    assert site.get("secrets")["tunestack-dev-secrets"]["data"] == {"HF_TOKEN": encoded}

    assert (tmp_path / "terraform.log").stat().st_size and (
        tmp_path / "terraform.dev-workloads.tfstate"
    ).exists()
    seen = [*contents(tmp_path), *((done.stdout + done.stderr).encode() for done in outputs)]
    # A plan needs no lock, so a reviewer gets one while a deploy holds it.
    with (tmp_path / "terraform.dev-workloads.tfstate").open("r+") as state:
        fcntl.lockf(state, fcntl.LOCK_EX)
        plan = StackFolder(tmp_path / "cdktf.out/stacks/dev-workloads").plan()
    assert plan.resources
    with zipfile.ZipFile(plan.file) as saved:
        seen += [saved.read(name) for name in saved.namelist()]
    assert not any(value.encode() in content for value in (PLANTED, encoded) for content in seen)


def test_a_deploy_that_was_killed_can_be_finished_or_destroyed(site):
    def kill_halfway():
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        with site.start(*UP, start_new_session=True, **quiet) as process:
            eventually(lambda: site.get("jobs") or process.poll() is not None, 600)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        # The worst that a kill can leave: objects that the state lacks, and a release that Helm is still at.
        (site.root / "terraform.dev-workloads.tfstate").unlink(missing_ok=True)
        record = next(name for name in site.get("configmaps") if name.startswith("sh.helm.release"))
        site.cluster.kubectl(
            "label", "configmap", record, "status=pending-install", "--overwrite", "-n", site.namespace
        )

    site.variables["TMPDIR"] = str(site.root)
    for name in ("one", "two"):
        site.experiment(name)
    kill_halfway()
    site.tunestack(*DOWN)
    assert not site.get("jobs")
    assert set(site.get("configmaps")) == {"kube-root-ca.crt"}

    kill_halfway()
    site.tunestack(*UP)
    assert names(site.get("jobs")) == ["one", "two"]
    assert "No changes." in site.tunestack(*UP).stdout


def test_an_unreachable_cluster_loses_no_state_until_it_is_forgotten(tmp_path):
    with control_plane(tmp_path / "cluster") as cluster:
        site = Site.create(cluster, tmp_path / "workspace")
        site.experiment("tune")
        assert "pass --yes" in site.tunestack("up", "--env", "dev", code=2).stderr
        assert not site.get("jobs")
        site.tunestack("up", "--env", "dev", input="y\n")
    state = site.root / "terraform.dev-workloads.tfstate"
    assert "can't reach the cluster" in site.tunestack(*DOWN, code=1).stderr
    assert "helm_release" in state.read_text()
    site.tunestack(*DOWN, "--forget")
    assert "helm_release" not in state.read_text()


@pytest.mark.conformance
def test_up_twice_and_down_with_the_operators_own_crds(tmp_path, upstream_mirror):
    with control_plane(tmp_path / "cluster") as cluster:
        site = Site.create(cluster, tmp_path / "workspace", operators=OPERATORS)
        site.variables["TUNESTACK_MIRROR"] = str(upstream_mirror)
        kinds = ("job", "jobset", "mpijob", "trainjob")
        for kind in kinds:
            site.experiment(kind, compute={"kind": kind, "nodes": 2})
        site.tunestack(*UP)
        assert all(names(site.get(f"{kind}s")) == [kind] for kind in kinds)
        assert list(site.get("localqueues")) == list(cluster.get("clusterqueues")) == ["tunestack-dev-cpu"]
        assert "mpi-operator" in cluster.get("deployments", "mpi-operator")
        # Trainer's webhook refuses a TrainJob whose runtime isn't there yet.
        [runtime], [job] = (site.get(kind).values() for kind in ("trainingruntimes", "trainjobs"))
        assert int(runtime["metadata"]["resourceVersion"]) < int(job["metadata"]["resourceVersion"])

        assert "No changes." in site.tunestack(*UP).stdout
        site.tunestack(*DOWN)
        assert not cluster.get("customresourcedefinitions")
        assert not site.get("jobs")
        assert "tunestack-dev-operators" not in cluster.get("namespaces")
