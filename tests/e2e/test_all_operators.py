"""Deploys and teardowns under the real JobSet, Kubeflow Trainer, MPI Operator and Kueue."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from huggingface_hub import constants

from stacks.toolchain.programs import HELM
from stacks.workloads.volumes import NFS
from tests.e2e.real_site import DEMO, DEPLOY, DESTROY, DOWN, UP
from tests.fixtures import other_team
from tests.fixtures.cluster import ROOT, eventually
from trainer.supervisor.objects import KUEUE_QUEUE_LABEL, ROLE_LABEL, conditions

pytestmark = [pytest.mark.e2e, pytest.mark.controllers]

KINDS = ("job", "jobset", "mpijob", "trainjob")
NOTES = {("configmaps", "tunestack-dev-ended")}
OPERATORS = "tunestack-dev-operators"


def over(site, name):
    return site.until(name, lambda now: now["state"] not in ("waiting", "running"), 900)


def test_each_kind_trains_resumes_after_a_lost_pod_and_leaves_nothing(operated):
    before = operated.everything()
    for kind in KINDS:
        operated.training(f"{kind}-run", 600, kind=kind, nodes=2, max_restarts=0)
    operated.tunestack(*DEPLOY)
    waiting = {f"{kind}-run" for kind in KINDS}
    while waiting:  # Kueue admits one at a time.
        [name] = eventually(lambda: [each for each in waiting if operated.pods(each)], 600)
        operated.trains_past(100, name)
        lost = max(n for n, pod in operated.pods(name).items() if ROLE_LABEL not in pod["metadata"]["labels"])
        operated.kubectl("delete", "pod", lost, "--wait=false")
        ended = over(operated, name)
        assert (ended["state"], ended["restarts"]) == ("finished", 1), ended
        waiting.remove(name)
    operated.tunestack(*DESTROY)
    assert operated.everything() == before | NOTES

    expected = operated.rehearsed("job-run")
    for name in (f"{kind}-run" for kind in KINDS):
        assert "resuming after step" in operated.tunestack("logs", name, "--env", "dev").stdout
        operated.tunestack("fetch", name, "--env", "dev", "--output", name)
        assert operated.losses(name) == pytest.approx(expected, abs=1e-3)


def test_the_demo_is_deployed_by_cdktf_destroyed_in_mid_run_and_resumed(operated):
    cache = f"models--{DEMO['model'].replace('/', '--')}"
    shutil.copytree(
        Path(constants.HF_HUB_CACHE, cache), operated.machines.shared / "hub" / cache, dirs_exist_ok=True
    )
    shutil.copytree(ROOT / "data", operated.root / "data", dirs_exist_ok=True)
    offline = {"HF_HUB_CACHE": f"{NFS}/hub", "HF_HUB_OFFLINE": "1"}  # The cluster has no way out.
    keys = DEMO | {"environments": ["dev"], "compute": {}, "env_vars": offline}
    operated.write("experiments/demo.yaml", keys)
    operated.write("experiments/longer.yaml", keys | {"train": DEMO["train"] | {"epochs": 20}})
    operated.tunestack(*DEPLOY)
    assert over(operated, "demo")["state"] == "finished"
    step = operated.trains_past(5, "longer")
    said = operated.tunestack(*DESTROY).stdout
    assert "Keeping" not in said, said
    assert not operated.get("pods") and operated.statuses("longer")[0]["state"] == "interrupted"

    operated.tunestack(*DEPLOY)
    assert over(operated, "longer")["state"] == "finished" and not operated.pods("demo")
    log = operated.tunestack("logs", "longer", "--env", "dev").stdout
    assert int(re.search(r"resuming after step (\d+)", log)[1]) >= step
    for name in "demo", "longer":
        operated.tunestack("fetch", name, "--env", "dev", "--output", name)
        result = json.loads((operated.root / name / "result.json").read_text())
        print(name, step, re.findall("resuming.*", log), result)
        assert (operated.root / name / "model/adapter_model.safetensors").stat().st_size
        assert result["eval_loss_after"] < result["eval_loss_before"] / 5


@pytest.mark.parametrize(("deploy", "teardown"), [(UP, DOWN), (DEPLOY, DESTROY)], ids=["down", "cdktf"])
def test_a_teardown_ends_beside_another_teams_admitted_workload(operated, deploy, teardown):
    cluster, before = operated.cluster, operated.everything()
    operated.script("working", "import time; time.sleep(3600)", compute={"nodes": 2})
    operated.tunestack(*deploy)
    operated.until("working", lambda now: now["state"] == "running")
    namespace = cluster.namespace()
    theirs = [
        *other_team.queues(),
        other_team.jobset(operated.defaults["image"], **{KUEUE_QUEUE_LABEL: "theirs"}),
    ]
    cluster.kubectl("create", "-n", namespace, "-f", "-", input=theirs)

    def running():
        admitted = [w for w in cluster.get("workloads", namespace).values() if "Admitted" in conditions(w)]
        pods = [pod for pod in cluster.get("pods", namespace).values() if pod["status"]["phase"] == "Running"]
        return (
            admitted
            and pods
            and [(each["metadata"]["uid"], each["metadata"].get("finalizers")) for each in admitted + pods]
        )

    first = eventually(running)
    try:
        said = operated.tunestack(*teardown)
        assert "Keeping kueue" in said.stdout + said.stderr and "Keeping jobset" in said.stdout + said.stderr
        assert (
            running() == first
            and not operated.get("pods")
            and list(cluster.get("clusterqueues")) == ["theirs"]
        )
        assert sorted(cluster.get("deployments", OPERATORS)) == [
            "jobset-controller",
            "kueue-controller-manager",
        ]

        operated.tunestack(*deploy)
        operated.until("working", lambda now: now["state"] == "running")
        assert running() == first and "No changes." in operated.tunestack(*UP).stdout
    finally:
        cluster.kubectl("delete", "-n", namespace, "-f", "-", input=theirs[::-1])
        cluster.kubectl("delete", "namespace", namespace)
    operated.tunestack(*teardown)
    assert operated.everything() == before


def test_another_teams_trainjob_keeps_trainer_jobset_and_its_runtime(operated):
    cluster, before = operated.cluster, operated.everything()
    operated.tunestack(*UP)
    cluster.kubectl("create", "-f", "-", input=[other_team.trainjob()])
    try:
        assert "in use: jobset, kubeflow-trainer, in" in operated.tunestack(*DOWN).stdout
        cluster.kubectl("label", "trainjob", "their-training", "still=editable")
        assert "torch-distributed" in cluster.get("clustertrainingruntimes")
        operated.tunestack(*UP)
    finally:
        cluster.kubectl("delete", "trainjob", "their-training")
    eventually(lambda: not cluster.get("jobsets"))
    operated.tunestack(*DOWN)
    assert operated.everything() == before


def test_operators_that_someone_else_installed_are_used_and_left(operated):
    mirror, cluster = Path(operated.variables["TUNESTACK_MIRROR"]), operated.cluster
    manifest = mirror / "mpi-operator-v0.8.0/mpi-operator.yaml"

    def helm(*arguments):
        command = [HELM.program("helm"), *arguments, "--namespace=jobset-system", "--wait"]
        subprocess.run(command, env=os.environ | operated.variables, check=True)

    helm(
        "install",
        "jobset",
        mirror / "jobset-v0.12.0",
        "--create-namespace",
        "--set=controller.resources.requests.cpu=10m",
    )
    cluster.kubectl("apply", "--server-side", "-f", manifest)
    before = operated.everything()
    try:
        for kind in ("trainjob", "mpijob"):
            operated.training(kind, 5, kind=kind, nodes=2)
        assert operated.tunestack("doctor", "--env", "dev").stdout.count("the cluster has it already") == 2
        operated.tunestack(*UP)
        assert not [name for name in cluster.get("deployments", OPERATORS) if "jobset" in name]
        assert [over(operated, kind)["state"] for kind in ("trainjob", "mpijob")] == ["finished"] * 2
        operated.tunestack(*DOWN)
        assert operated.everything() == before | NOTES
    finally:
        cluster.kubectl("delete", "-f", manifest)
        helm("uninstall", "jobset")
        cluster.kubectl("delete", "namespace/jobset-system", "crd/jobsets.jobset.x-k8s.io")


def test_a_teardown_ends_while_kueue_is_dead(operated):
    before = operated.everything()
    operated.environment(operators=["jobset", "kueue"])
    operated.script("working", "import time; time.sleep(3600)")
    operated.tunestack(*DEPLOY)
    operated.until("working", lambda now: now["state"] == "running")
    operated.cluster.kubectl("scale", "deployment/kueue-controller-manager", "--replicas=0", "-n", OPERATORS)
    operated.tunestack(*DESTROY)
    assert operated.everything() == before
