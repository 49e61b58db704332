"""A real run downloads its model's weights while it prepares its rows, from a stand-in for the hub."""

import hashlib
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.fixtures.hub import COMMIT
from tests.fixtures.prefetch import use_hub
from tests.fixtures.training import chats, start, write_rows

pytestmark = pytest.mark.slow

WEIGHTS = "model.safetensors"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, name = self.server, self.path.partition("?")[0].rpartition("/")[2]
        if name == WEIGHTS and hub.is_gated:
            (hub.folder / "asked").touch()
            return self.answer(403, {"X-Error-Code": "GatedRepo"})
        if "/resolve/" not in self.path or not (hub.model / name).is_file():
            return self.answer(404, {"X-Error-Code": "EntryNotFound"})
        body = (hub.model / name).read_bytes()
        self.answer(200, {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "Content-Length": len(body)})
        if self.command == "GET" and name == WEIGHTS:
            hub.downloads += 1
            (hub.folder / "asked").touch()
            if hub.stalls:
                self.rfile.read(1)  # until the client has gone
                return hub.abandoned.set()
        return self.wfile.write(body) if self.command == "GET" else None

    do_HEAD = do_GET

    def answer(self, status, headers):
        self.send_response(status)
        for name, value in ({"Content-Length": 0, "X-Repo-Commit": COMMIT} | headers).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(quick_model, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.model, hub.folder, hub.abandoned = quick_model, tmp_path, threading.Event()
        hub.downloads, hub.stalls, hub.is_gated = 0, False, False
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        yield hub
        hub.shutdown()


def run_on(hub, rows, ranks=1):
    """Its rows are read only once the hub has been asked for the weights."""
    recipe = {"model": "org/m", "data": {"train": write_rows(hub.folder / "rows.jsonl", rows)}}
    fault = partial(use_hub, f"http://127.0.0.1:{hub.server_port}", hub.folder)
    return start(hub.folder / "run", recipe, ranks, fault=fault, train={"max_steps": 1})


def test_a_node_downloads_them_once_before_its_rows_are_ready(hub):
    run_on(hub, chats(4), ranks=2).succeeded()
    assert hub.downloads == 1


def test_bad_data_ends_a_download_that_it_does_not_wait_for(hub):
    hub.stalls = True
    assert "rows.jsonl:2: " in run_on(hub, [*chats(1), {"no": "row"}]).refused()
    assert hub.abandoned.wait(60) and not list(hub.folder.rglob("*.incomplete"))


def test_a_refused_download_hides_no_bad_data(hub):
    hub.is_gated = True
    said = run_on(hub, [*chats(1), {"no": "row"}]).refused()
    assert "rows.jsonl:2: " in said and "gated" not in said
