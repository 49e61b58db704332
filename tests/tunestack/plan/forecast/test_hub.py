"""`check` against a stand-in for the hub, on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.fixtures.configs import LLAMA_1B

pytestmark = pytest.mark.slow


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.asked.append(self.path)
        found = self.path == "/org/open/resolve/main/config.json"
        self.send_response(200 if found else 403 if "gated" in self.path else 404)
        error = "GatedRepo" if "gated" in self.path else "RepoNotFound"
        headers = {"ETag": '"1"', "X-Repo-Commit": "a" * 40} if found else {"X-Error-Code": error}
        body = json.dumps(LLAMA_1B).encode() * found
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


def check(workspace, port, *models):
    for model in models:
        workspace.experiment(model, model=f"org/{model}", environments=["dev"], compute={"pool": "l4"})
    hub = {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(workspace.root / "hf"), "HF_TOKEN": ""}
    done = workspace.tunestack("check", "--json", **hub, HF_HUB_OFFLINE="0", NO_PROXY="127.0.0.1")
    return {run["run"].partition("/")[0]: run for run in json.loads(done.stdout)["runs"]}


def test_only_small_files_are_fetched_and_a_refusal_is_the_reason(workspace):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        runs = check(workspace, server.server_port, "gated", "missing", "open")
        server.shutdown()
    assert "accept its terms" in runs["gated"]["no_forecast"]
    assert "check the spelling" in runs["missing"]["no_forecast"]
    assert (runs["open"]["fit"], runs["open"]["steps"], runs["open"]["tokens"]) == ("fits", 20, None)
    files = {path.rpartition("/")[2] for path in server.asked if "/resolve/" in path}
    assert files == {"config.json", "tokenizer.json"}


def test_a_silent_hub_is_waited_for_once(workspace):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        runs = check(workspace, silent.getsockname()[1], "a", "b", "c")
        silent.setblocking(False)
        silent.accept()[0].close()
        with pytest.raises(BlockingIOError):
            silent.accept()
    assert all("can't be reached" in run["no_forecast"] and run["ceiling_usd"] for run in runs.values())
