"""Runs llama-server on this machine's loopback, and asks it."""

import os
import secrets
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import requests

from trainer.errors import BadInput

LAST_LINES = 8  # of a program that failed
BROKEN_TEMPLATE = "failed to initialize chat template", "failed to apply template", "While executing"


class Rejected(Exception):
    """The error with which llama-server answered a request."""


class LlamaServer:
    """A client of the llama-server that `serving` has started."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self.session = url, requests.Session()
        self.session.trust_env = False
        self.session.headers.update({"Authorization": f"Bearer {key}", "Connection": "close"})

    def post(self, path: str, **content: Any) -> Any:
        reply = self.session.post(self.url + path, json=content)
        if not reply.ok:
            raise Rejected(" ".join(reply.json()["error"]["message"].split()))
        return reply.json()

    def tokenize(self, text: str, add_special: bool) -> list[int]:
        tokens: list[int] = self.post("/tokenize", content=text, add_special=add_special)["tokens"]
        return tokens

    def complete(self, prompt: Any, new_tokens: int, **options: Any) -> Any:
        """Generates greedily. The reply's `tokens` end in the stop token, if the model stopped."""
        greedy = {"temperature": 0, "repeat_penalty": 1, "return_tokens": True}
        return self.post("/completion", prompt=prompt, n_predict=new_tokens, **greedy, **options)

    def stops_at(self, token: int) -> bool:
        return bool(self.complete([token], 1, logit_bias=[[token, 1e6]])["stop_type"] == "eos")


@contextmanager
def serving(command: Sequence[str], context: int, log: Path) -> Iterator[LlamaServer]:
    """Starts it for one request at a time, of up to `context` tokens. Only we have its key."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", str(port), "--ctx-size", str(context), "--parallel", "1"]
    options += ["--cache-ram", "0", "--no-warmup", "--no-webui"]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment["LLAMA_API_KEY"] = secrets.token_hex()
    server = LlamaServer(f"http://127.0.0.1:{port}", environment["LLAMA_API_KEY"])
    with (
        log.open("wb") as file,
        subprocess.Popen([*command, *options], env=environment, stdout=file, stderr=file) as process,
    ):
        try:
            while not _is_ready(server):
                if process.poll() is not None:
                    raise requests.ConnectionError
                time.sleep(0.1)
            yield server
        except requests.ConnectionError:
            text = log.read_text(errors="replace")
            if any(words in text for words in BROKEN_TEMPLATE):
                fix = "serve it with vLLM or transformers instead"
                raise BadInput(f"llama.cpp's Jinja can't run this model's chat template; {fix}") from None
            last = text.strip().splitlines()[-LAST_LINES:]
            raise SystemExit(
                "\n".join([*last, "error: llama-server failed on the converted model"])
            ) from None
        finally:
            process.kill()


def _is_ready(server: LlamaServer) -> bool:
    with suppress(requests.ConnectionError):
        return server.session.get(f"{server.url}/health").ok
    return False
