"""What the supervisor tells a webhook, with its own manifest and rights on a real API server."""

import base64
import json
from http.server import BaseHTTPRequestHandler

import pytest
import yaml

from stacks.workloads import supervisor
from tests.fixtures.cluster import Site
from tests.fixtures.controllers import FAILURE, SUCCESS, terminated
from tests.fixtures.https import serving
from tests.fixtures.webhook import TOKEN
from tests.fixtures.workspace import pod_specs
from trainer.launch.notify import BY_ANOTHER

pytestmark = pytest.mark.slow

STUCK = {"waiting": {"reason": "ErrImagePull", "message": "no <!channel>"}}


def add_notify(env):
    file = f"environments/{env.name}.yaml"
    keys = yaml.safe_load((env.workspace.root / file).read_text())
    env.workspace.write(file, keys | {"secrets": ["HF_TOKEN", "HOOK"], "notify": "HOOK"})


def supervised(env, monkeypatch, **moved):
    """Returns a pass of the supervisor, which takes the minutes by which its clock is ahead."""
    add_notify(env)
    play, manifests = env.controllers, supervisor.manifests(env.workspace.target(env.name), [])
    play.cluster.kubectl("create", "-n", play.namespace, "--validate=strict", "-f", "-", input=manifests)
    [spec] = pod_specs(manifests)
    for name, value in (
        {each["name"]: each["value"] for each in spec["containers"][0]["env"]} | moved
    ).items():
        monkeypatch.setenv(name, value)
    return lambda minutes=0: Site(play.cluster, None, play.namespace).supervise_here(60 * minutes)


@pytest.fixture
def metadata_host(plane):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            is_right = self.path == "/computeMetadata/v1/instance/service-accounts/default/token"
            self.send_response(200 if is_right and self.headers["Metadata-Flavor"] == "Google" else 403)
            self.end_headers()
            self.wfile.write(json.dumps({"access_token": plane[0].token, "token_type": "Bearer"}).encode())

    with serving(Handler, None) as port:
        yield f"127.0.0.1:{port}"


def stuck(env, name):
    play, workload = env.controllers, env.deploy(name, kind="job")
    [pod] = play.pods(workload, 1)
    play.schedule(pod)
    play.set_container(pod, STUCK)
    return workload


def test_on_gke_it_reads_secret_manager_and_ends_runs_without_it(
    gke, webhook, metadata_host, monkeypatch, capsys
):
    supervise = supervised(gke, monkeypatch, GCE_METADATA_HOST=metadata_host)
    gke.google.enable("secretmanager")
    first = stuck(gke, "first")
    supervise(21)
    assert not gke.controllers.exists(first)
    assert "its secret can't be read (status 404)" in capsys.readouterr().err

    value = {"payload": {"data": base64.b64encode(webhook.url.encode()).decode()}}
    gke.google.resources[
        f"secret_manager/projects/acme-ml/secrets/tunestack-{gke.name}-HOOK/values/latest"
    ] = value
    second = stuck(gke, "second")
    # It outlasts its deletion, so the next pass sees it again.
    gke.controllers.call(
        "PATCH", gke.controllers.path(second), {"metadata": {"finalizers": ["example.com/x"]}}
    )
    supervise(42)
    supervise(43)
    [body] = webhook.bodies
    assert (body["run"], body["environment"], body["reason"]) == (gke.run, gke.name, "failed")
    assert "couldn't start: ErrImagePull: no &lt;!channel&gt;" in body["text"]
    assert TOKEN not in capsys.readouterr().err


def test_it_tells_only_the_endings_that_no_launcher_does(existing, webhook, monkeypatch):
    def ended(name, kind, state, condition=None):
        workload = existing.deploy(name, kind=kind)
        play.operate(workload)
        play.set_container(play.pods(workload, 1 + (kind == "mpijob"))[-1], state)
        if condition:
            play.end(workload, condition)
        return workload

    play, told = existing.controllers, terminated(2, message=f"error: a row\n{BY_ANOTHER}\n")
    ended("deployed-before", "jobset", terminated(0), SUCCESS)
    supervise = supervised(existing, monkeypatch, TUNESTACK_SECRETS=str(webhook.secrets))
    ended("finished", "jobset", terminated(0), SUCCESS)
    ended("bad-input", "jobset", told, FAILURE)
    ended("killed", "jobset", terminated(137, message="a row"), FAILURE)
    seen_by_both = ended("mpi", "mpijob", told)
    supervise()
    supervise(1)
    assert not play.exists(seen_by_both)
    found = sorted((body["run"].partition("/")[0], body["reason"]) for body in webhook.bodies)
    assert found == [("deployed-before", "finished"), ("killed", "failed")]
    assert "a row" not in json.dumps(webhook.bodies)

    # An earlier release's records don't say which runs were over.
    play.call(
        "PATCH", f"{play.collection('v1', 'ConfigMap')}/tunestack-dev-supervisor", {"data": {"over": None}}
    )
    supervise(2)
    assert len(webhook.bodies) == 2
