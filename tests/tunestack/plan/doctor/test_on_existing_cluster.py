from http.server import BaseHTTPRequestHandler

import pytest

from tests.fixtures.cluster import Site
from tests.fixtures.https import serving

pytestmark = pytest.mark.slow


class Registry(BaseHTTPRequestHandler):
    """A public one, which wants a token all the same. It has the tag 1."""

    def do_HEAD(self):
        known = self.headers["Authorization"] == "Bearer anyone"
        self.send_response((200 if self.path == "/v2/trainer/manifests/1" else 404) if known else 401)
        self.send_header(
            "WWW-Authenticate", f'Bearer realm="https://{self.headers["Host"]}/token",scope="a,b"'
        )
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"token": "anyone"}')


def test_the_context_claim_operators_nodes_and_image(doctor, cluster, tmp_path, monkeypatch):
    def found(code=0):
        return [line.partition(":")[0].partition(" 127")[0] for line in doctor(code)]

    site = Site.create(cluster, tmp_path)
    site.experiment("x")
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(cluster.certificate))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "missing"))
    assert found(code=2) == ["failed context"]

    monkeypatch.setenv("KUBECONFIG", str(cluster.kubeconfig))
    pools = {"p": {"cpus": 2, "memory_gb": 4, "node_selector": {"pool": site.namespace}}}
    with serving(Registry, cluster.certificate) as port:
        site.environment(
            install_operators=False, operators=["jobset"], pools=pools, image=f"127.0.0.1:{port}/trainer:2"
        )
        assert found(code=2) == ["warning claim", "failed operator jobset", "warning pool p", "warning image"]

        status = {
            "allocatable": {"cpu": "2", "memory": "4Gi"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        metadata = {"name": site.namespace, "labels": {"pool": site.namespace}}
        node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
        cluster.kubectl("create", "-f", "-", input=[node])
        try:
            cluster.kubectl("delete", "pvc", "results", "-n", site.namespace)
            site.environment(operators=["jobset"], pools=pools, image=f"127.0.0.1:{port}/trainer:1")
            assert found(code=2) == ["failed claim"]
        finally:
            cluster.kubectl("delete", "node", site.namespace)
