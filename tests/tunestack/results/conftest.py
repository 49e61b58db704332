"""A stand-in for the hub's upload API, on loopback. Weights go through Git LFS, as they do without Xet."""

import base64
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

TOKEN, COMMIT = "hf_writer", "a" * 40


class Hub(BaseHTTPRequestHandler):
    def answer(self, content, status=200, **headers):
        body = json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        name = self.path.removeprefix("/api/models/").partition("?")[0]
        if not (found := self.server.repositories.get(name)):
            return self.answer({"error": "Repository not found"}, 404, **{"X-Error-Code": "RepoNotFound"})
        files = [{"rfilename": file} for file in found["files"]]
        self.answer({"id": name, "sha": COMMIT, "private": found["private"], "siblings": files})

    def do_PUT(self):
        content = self.body()
        self.server.blobs[hashlib.sha256(content).hexdigest()] = content
        self.answer({})

    def do_POST(self):
        body, url = self.body(), self.server.url
        if self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer({"error": "You don't have the rights to do this"}, 403)
        if "/commit/" in self.path:
            return self.commit(self.path.removeprefix("/api/models/").partition("/commit/")[0], body)
        asked = json.loads(body)
        if self.path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            status = 409 if name in self.server.repositories else 200
            new = {"private": asked.get("visibility") == "private", "files": {}}
            self.server.repositories.setdefault(name, new)
            self.answer({"url": f"{url}/{name}"}, status)
        elif "/preupload/" in self.path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith(".safetensors") else "regular" for f in asked["files"]
            }
            self.answer(
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]}
            )
        elif self.path.endswith("/info/lfs/objects/batch"):
            upload = {"actions": {"upload": {"href": f"{url}/blob"}}}
            self.answer({"objects": [each | upload for each in asked["objects"]]})
        else:
            self.answer({}, 200 if self.path == "/api/validate-yaml" else 404)

    def commit(self, name, body):
        files = self.server.repositories[name]["files"]
        for line in map(json.loads, body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del files[value["path"]]
        self.answer({"commitUrl": f"{self.server.url}/{name}/commit/{COMMIT}", "commitOid": COMMIT})

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url, server.repositories, server.blobs = f"http://127.0.0.1:{server.server_port}", {}, {}
        for name, value in {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "NO_PROXY": "127.0.0.1"}.items():
            monkeypatch.setenv(name, value)
        # The client has read its variables already.
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
