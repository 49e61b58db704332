"""The middleware as vLLM loads it from the server's ConfigMap, before a FastAPI app on uvicorn."""

import runpy
import threading

import fastapi
import pytest
import requests
import uvicorn

from stacks.workloads.serving.engines import OWN_FILES
from stacks.workloads.serving.manifests import manifests
from tests.fixtures.cluster import eventually, free_ports
from tests.fixtures.pins import ON_THE_HUB, pin, promoted


@pytest.fixture
def served(workspace, monkeypatch):
    """The address of an app that echoes requests, and the name that vLLM would list for the base."""
    _, files, *_, deployment = manifests(pin(workspace.root, promoted(adapter=ON_THE_HUB), pool="l4"))
    engine = deployment["spec"]["template"]["spec"]["containers"][0]
    variables = {each["name"]: each["value"] for each in engine["env"]}
    options = dict(zip(engine["args"], engine["args"][1:], strict=False))
    module, name = options["--middleware"].split(".")
    assert variables["PYTHONPATH"] == OWN_FILES in [each["mountPath"] for each in engine["volumeMounts"]]
    monkeypatch.setenv("TUNESTACK_ADAPTER", variables["TUNESTACK_ADAPTER"])
    app, [port] = fastapi.FastAPI(), free_ports(1)
    app.add_middleware(runpy.run_path(workspace.write("module.py", files["data"][f"{module}.py"]))[name])

    @app.post("/v1/completions")
    def echo(request: dict):
        return request

    server = uvicorn.Server(uvicorn.Config(app, "127.0.0.1", port, log_config=None))
    thread = threading.Thread(target=server.run)
    thread.start()
    eventually(lambda: server.started, pause=0.01)
    yield f"http://127.0.0.1:{port}/v1/completions", options["--served-model-name"]
    server.should_exit = True
    thread.join()


def test_no_request_gets_the_base(served):
    url, base = served
    text = "é" * 10**6  # arrives in several parts
    for named in {}, {"model": None}, {"model": ""}, {"model": base}, {"model": "router"}:
        assert requests.post(url, json={"prompt": text} | named).json() == {"prompt": text, "model": "router"}
    assert requests.post(url, json={"model": "other"}).json() == {"model": "other"}
    assert [requests.post(url, data=body).status_code for body in (b"{", b"[]")] == [422, 422]
