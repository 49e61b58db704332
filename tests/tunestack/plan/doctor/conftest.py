import json
from http.server import BaseHTTPRequestHandler

import pytest
from huggingface_hub import constants

from tests.fixtures.https import serving

TOKEN = "hf_of_the_runs"


class Hub(BaseHTTPRequestHandler):
    """As the hub answers: `org/model` is public, `org/gated` is for TOKEN, and there is no other."""

    def do_HEAD(self):
        token = self.headers["Authorization"]
        if self.path.startswith("/org/model/") or ("/gated/" in self.path and token == f"Bearer {TOKEN}"):
            status, headers = 200, {"X-Repo-Commit": "a" * 40, "ETag": '"a"'}
        else:
            status = 403 if token and "/gated/" in self.path else 404 if token else 401
            headers = {"X-Error-Code": "GatedRepo" if "/gated/" in self.path else "RepoNotFound"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": "0"}).items():
            self.send_header(name, value)
        self.end_headers()


@pytest.fixture
def doctor(tunestack, monkeypatch):
    """Runs it, and returns the lines that didn't pass, as `STATUS CHECK: MESSAGE; FIX`."""

    def run(code=0):
        run.checks = json.loads(tunestack("doctor", "--env", "dev", "--json", code=code).out)["checks"]
        return [
            f"{each['status']} {each['check']}: {each['message']}; {each['fix']}"
            for each in run.checks
            if each["status"] != "passed"
        ]

    with serving(Hub, None) as port:
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(
            constants.ENDPOINT, f"http://127.0.0.1:{port}"
        )
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HTTPS_PROXY", "http://127.0.0.1:9")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_TOKEN", TOKEN)  # the caller's own, which no run gets
        yield run
