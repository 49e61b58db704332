"""What `notify` adds to the manifests."""

import ast
import subprocess
import sys

import pytest

from stacks.workloads import supervisor
from stacks.workloads.mounted_source import SUPERVISOR
from stacks.workloads.workload import Workload
from tests.fixtures.workspace import DEV, KINDS, pod_specs

SECRETS = {"secrets": ["HF_TOKEN", "HOOK"]}
NOTIFY = SECRETS | {"notify": "HOOK"}
EXISTING = {
    "existing_cluster": {"context": "kind", "namespace": "ml", "volume_claim": "results"},
    "image": "example.com/trainer:1",
    "pools": {"cpu": {"cpus": 2, "memory_gb": 4}},
}


@pytest.fixture(autouse=True)
def experiment(workspace):
    workspace.experiment(compute={"pool": "cpu"})


@pytest.mark.parametrize("before", [DEV, EXISTING | SECRETS])
def test_it_replaces_no_run(workspace, before):
    def revision(environment):
        workspace.write("environments/dev.yaml", environment)
        return Workload(workspace.target(), workspace.load(env="dev")).revision

    assert revision(before) == revision(before | NOTIFY)


@pytest.mark.parametrize("kind", KINDS)
def test_every_launcher_learns_the_secrets_name(workspace, kind):
    workspace.write("environments/dev.yaml", DEV | NOTIFY)
    workspace.experiment(compute={"pool": "cpu", "nodes": 2} | KINDS[kind])
    given = [
        {e["name"]: e.get("value") for e in spec["containers"][0]["env"]}
        for spec in pod_specs(workspace.render())
    ]
    assert {(each["TUNESTACK_NOTIFY"], each["TUNESTACK_ENVIRONMENT"]) for each in given} == {("HOOK", "dev")}


def test_the_supervisor_starts_without_the_secret_and_gets_no_other(workspace):
    def volumes(environment):
        workspace.write("environments/dev.yaml", environment)
        [spec] = pod_specs(supervisor.manifests(workspace.target(), []))
        return spec["volumes"][1:]

    secret = {
        "secretName": "tunestack-dev-secrets",
        "items": [{"key": "HOOK", "path": "HOOK"}],
        "optional": True,
    }
    assert volumes(EXISTING | NOTIFY) == [{"name": "secrets", "secret": secret}]
    assert volumes(DEV | NOTIFY) == volumes(EXISTING | SECRETS) == []


@pytest.mark.slow
def test_the_supervisor_is_shipped_with_all_that_it_imports(tmp_path):
    for name, text in SUPERVISOR.files().items():
        ast.parse(text, feature_version=(3, 10))
        (tmp_path / "program" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "program" / name).write_text(text)
    code = f"import sys; sys.path.insert(0, {str(tmp_path / 'program')!r}); import trainer.supervisor.control"
    assert subprocess.run([sys.executable, "-I", "-S", "-c", code]).returncode == 0
