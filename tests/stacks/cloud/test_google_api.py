import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from google.oauth2.credentials import Credentials

from stacks.cloud import google_api
from stacks.cloud.errors import CloudError


@pytest.fixture
def service(monkeypatch):
    """Answers with each of `statuses`, and then with 200. Keeps each request's `headers`."""
    service = SimpleNamespace(statuses=[], headers=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            service.headers.append(self.headers)
            self.send_response(service.statuses.pop(0) if service.statuses else 200)
            self.end_headers()

        def do_POST(self):
            self.do_GET()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("GOOGLE_CLOUD_BUILD_CUSTOM_ENDPOINT", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        google_api.credentials.cache_clear()
        yield service
        server.shutdown()
    google_api.credentials.cache_clear()


def test_the_project_that_gcloud_noted_at_sign_in_is_not_sent(service, monkeypatch, tmp_path):
    person = dict.fromkeys(("client_id", "client_secret", "refresh_token"), "made-up")
    file = tmp_path / "credentials.json"
    file.write_text(json.dumps(person | {"type": "authorized_user", "quota_project_id": "another"}))
    monkeypatch.delenv("GOOGLE_OAUTH_ACCESS_TOKEN")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(file))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "another")  # or the library asks gcloud
    monkeypatch.setattr(Credentials, "refresh", lambda self, _: vars(self).update(token="new", expiry=None))
    google_api.call("GET", "cloudbuild", "builds")
    [headers] = service.headers
    assert (headers["authorization"], headers["x-goog-user-project"]) == ("Bearer new", None)


def test_a_passing_fault_ends_no_wait_for_a_build_and_starts_no_second_one(service):
    service.statuses += [503]
    assert google_api.call("GET", "cloudbuild", "builds/1") == {}
    service.statuses += [503]
    with pytest.raises(CloudError, match="answered 503"):
        google_api.call("POST", "cloudbuild", "builds")
