"""Whose an object or an operator is, on a real API server."""

import pytest
import yaml

from stacks.cloud.kubernetes_api import connect
from stacks.config.environment import WORKLOAD_OPERATORS
from stacks.config.operators import APIS
from stacks.config.target import ENVIRONMENT_LABEL
from stacks.lifecycle import installation
from stacks.lifecycle.ownership import Ownership
from stacks.workspace import Workspace
from tests.fixtures import other_team
from tests.fixtures.cluster import STAND_INS, Site, control_plane, eventually
from trainer.supervisor.objects import PODS, RUN_LABEL

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def plane(tmp_path_factory):
    with control_plane(tmp_path_factory.mktemp("shared")) as cluster:
        yield cluster


@pytest.fixture
def site(plane, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(plane.kubeconfig))
    site = Site.create(plane, tmp_path, claim=False, operators=list(APIS))
    site.api = connect(Workspace(tmp_path).target("dev"))
    return site


def test_what_we_did_not_make_is_listed_once_and_what_gke_made_is_not(site, plane):
    ours = other_team.job(name="ours", **{ENVIRONMENT_LABEL: "dev"})
    of_prod = other_team.job(name="of-prod", **{ENVIRONMENT_LABEL: "prod"})
    applied = other_team.job(name="rendered", **{RUN_LABEL: "rendered"})
    plane.kubectl(
        "create", "-n", site.namespace, "-f", "-", input=[ours, of_prod, applied, other_team.claim()]
    )
    plane.kubectl(
        "create", "-f", "-", input=[other_team.job(name="of-a-namesake", **{ENVIRONMENT_LABEL: "dev"})]
    )
    plane.kubectl("create", "-n", "kube-system", "-f", "-", input=[other_team.job()])
    eventually(lambda: len(site.get("pods")) == 3)
    found = [str(each).replace(site.namespace, "") for each in Ownership(site.api).others_workloads()]
    assert found == [
        "PersistentVolumeClaim /theirs",
        "Job default/of-a-namesake",
        "Job /of-prod",
        "Job /rendered",
    ]


def test_a_pod_that_is_given_up_keeps_other_peoples_finalizers(site, plane):
    finalizers = ["batch.kubernetes.io/job-tracking", "example.com/audit"]
    spec = other_team.job()["spec"]["template"]["spec"] | {"nodeName": "lost"}
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "p", "finalizers": finalizers},
        "spec": spec,
    }
    create = ("create", "-n", site.namespace, "-f", "-")
    eventually(lambda: not plane.kubectl(*create, input=[pod], check=False).returncode)
    site.api.give_up(site.api.listed(PODS, "")[0])
    assert site.get("pods")["p"]["metadata"]["finalizers"] == finalizers[1:]
    plane.kubectl(
        "patch", "pod/p", "-n", site.namespace, "--type=merge", "-p", '{"metadata":{"finalizers":null}}'
    )


@pytest.mark.conformance
@pytest.mark.parametrize("name", WORKLOAD_OPERATORS)
def test_someone_elses_operator_is_used_if_its_api_has_what_we_need(site, plane, upstream_mirror, name):
    api = APIS[name]
    [folder] = (folder for folder, (group, _, _) in STAND_INS.items() if group == api.resource[0])
    crd = yaml.safe_load((upstream_mirror / folder / f"{api.resource[0]}_{api.resource[2]}.yaml").read_text())
    crd["spec"].pop("conversion", None)
    assert installation.find(site.api, name) == installation.Installation("absent")

    plane.kubectl("create", "-f", "-", input=[crd])
    assert installation.find(site.api, name) == installation.Installation("crds")

    for version in crd["spec"]["versions"]:
        version["schema"]["openAPIV3Schema"]["properties"]["spec"] = {"type": "object"}
        version["schema"]["openAPIV3Schema"].pop("x-kubernetes-validations", None)
    plane.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input=[crd])
    assert f"older than {api.since}" in installation.find(site.api, name).problem
