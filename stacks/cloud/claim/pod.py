"""Creates the pod on a claim, waits for it, connects to it, and always deletes it."""

from __future__ import annotations

import io
import json
import secrets
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import urllib3
import websocket
from kubernetes import client

from stacks.cloud.claim import agent
from stacks.cloud.claim.manifest import ROLE
from stacks.cloud.claim.session import ClaimSession
from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import CLAIMS, request
from stacks.cloud.pod_streams import open_stream
from stacks.workloads.volumes import NFS
from trainer.supervisor.objects import EVENTS, PODS, ROLE_LABEL, Manifest, Resource, conditions, over, path_of

START_SECONDS = 600  # A node may have to pull the trainer's image.
STUCK_SECONDS = 10  # for a cause that may pass by itself, such as a lack of room
SILENCE_SECONDS = 120
_STILL_STARTING = ("ContainerCreating", "PodInitializing")
_STDIN, _STDOUT = b"\0", b"\1"  # An exec's messages begin with the number of their stream.


@contextmanager
def opened(
    api: client.ApiClient, manifest: Manifest, timeout: float = START_SECONDS
) -> Iterator[ClaimSession]:
    """Yields a session on the claim. Raises CloudError if its pod can't start within `timeout` seconds."""
    pod = _ClaimPod(api, manifest)
    pod.require_claim()
    with _ending_on_signals():
        try:
            pod.create()
            pod.wait(timeout)
            with closing(pod.execute()) as stream:
                yield ClaimSession(pod.claim, io.BufferedReader(stream), stream.send)
        finally:
            pod.delete(pod.name)
            pod.wait_until_gone()


@contextmanager
def _ending_on_signals() -> Iterator[None]:
    """Makes SIGTERM and SIGHUP unwind the stack, as Ctrl-C does."""
    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: sys.exit(128 + number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


class _ClaimPod:
    """A short-lived pod that mounts a volume claim, so that a command can read or write its files."""

    def __init__(self, api: client.ApiClient, manifest: Manifest) -> None:
        metadata = dict(manifest["metadata"])
        # Named here, so that it can be deleted even if the answer to its creation is lost.
        self.name = metadata["name"] = metadata.pop("generateName") + secrets.token_hex(3)
        self.api, self.namespace = api, metadata["namespace"]
        self.manifest = manifest | {"metadata": metadata}
        self.claim = manifest["spec"]["volumes"][0]["persistentVolumeClaim"]["claimName"]

    def require_claim(self) -> None:
        try:
            self._ask("GET", CLAIMS, self.claim)
        except CloudError as error:
            if error.status == 404:
                raise CloudError(f"the namespace {self.namespace} has no claim {self.claim}") from None
            if error.status != 403:  # The scheduler will tell, then.
                raise

    def create(self) -> None:
        with suppress(CloudError):  # those of commands that were killed
            for pod in self._ask("GET", PODS, label_selector=f"{ROLE_LABEL}={ROLE}")["items"]:
                if over(pod):
                    self.delete(pod["metadata"]["name"])
        self._ask("POST", PODS, body=self.manifest)

    def delete(self, name: str) -> None:
        try:
            self._ask("DELETE", PODS, name)
        except CloudError as error:
            if error.status not in (403, 404):
                print(f"warning: can't delete the pod {name}, which ends by itself: {error}", file=sys.stderr)

    def wait_until_gone(self) -> None:
        deadline = time.monotonic() + STUCK_SECONDS
        with suppress(CloudError):
            while self._ask("GET", PODS, self.name) and time.monotonic() < deadline:
                time.sleep(0.1)

    def wait(self, timeout: float) -> None:
        began, stuck_since, told = time.monotonic(), None, False
        while (pod := self._ask("GET", PODS, self.name))["status"]["phase"] != "Running":
            now = time.monotonic()
            cause, for_good = self._obstacle(pod)
            stuck_since = (stuck_since or now) if cause else None
            if for_good or (stuck_since and now - stuck_since > STUCK_SECONDS) or now - began > timeout:
                cause = cause or f"it is still waiting for its node or its image after {timeout:.0f} s"
                raise self._failed(cause)
            if not told and now - began > STUCK_SECONDS:
                told = True
                print(f"Waiting for the pod {self.name} to start", file=sys.stderr)
            time.sleep(0.25)

    def _obstacle(self, pod: Manifest) -> tuple[str | None, bool]:
        """Returns what keeps it from starting, if anything does, and whether waiting is of no use."""
        status, image = pod["status"], pod["spec"]["containers"][0]["image"]
        for container in status.get("containerStatuses", []):
            state = container["state"].get("waiting") or container["state"].get("terminated") or {}
            if (reason := state.get("reason")) and reason not in _STILL_STARTING:
                what = f"its image {image} can't be pulled" if "Image" in reason else reason
                return f"{what}: {state.get('message', reason)}", True
        if over(pod):
            return status.get("message", "it has ended"), True
        events: dict[str, str] = {}
        with suppress(CloudError):
            found = self._ask("GET", EVENTS, field_selector=f"involvedObject.name={self.name}")
            events = {event["reason"]: event.get("message", "") for event in found["items"]}
        if not pod["spec"].get("nodeName"):
            unmet = conditions(pod, "False").get("PodScheduled", {})
            why = unmet.get("message", "no scheduler has placed it")
            return (None if "TriggeredScaleUp" in events else f"it can't be scheduled: {why}"), False
        failed = [message for reason, message in events.items() if reason.startswith("Failed")]
        failed = [message for message in failed if message != events.get("FailedScheduling")]
        return (failed[-1] if failed and not {"Pulling", "Pulled"} & events.keys() else None), False

    def execute(self) -> _Stream:
        command = ["python3", "-c", Path(agent.__file__).read_text("utf-8"), NFS]
        query = urlencode({"command": command, "container": ROLE, "stdin": 1, "stdout": 1, "stderr": 1}, True)
        websocket.setdefaulttimeout(SILENCE_SECONDS)
        try:
            return _Stream(open_stream(self.api, self.namespace, self.name, f"exec?{query}"))
        except websocket.WebSocketBadStatusException as error:
            raise self._refused(error.status_code, error.resp_body) from None
        except (websocket.WebSocketException, OSError) as error:
            raise self._failed(f"the connection to it failed: {error}") from None

    def _ask(self, method: str, resource: Resource, name: str = "", **options: Any) -> Any:
        try:
            return request(self.api, method, path_of(resource, self.namespace, name), **options)
        except client.ApiException as error:
            raise self._refused(error.status, error.body) from None
        except urllib3.exceptions.HTTPError:
            host = self.api.configuration.host
            raise CloudError(f"can't reach the cluster at {host}; check that it is up") from None

    def _refused(self, status: int, body: Any) -> CloudError:
        """Returns the error with the server's words, which alone tell a quota's 403 from a role's."""
        cause = f"the cluster at {self.api.configuration.host} answered {status}"
        with suppress(ValueError, TypeError, KeyError):
            cause += f" ({json.loads(body)['message']})"
        fix = "; check your credentials and roles" if status in (401, 403) else ""
        return self._failed(cause + fix, status)

    def _failed(self, cause: str, status: int | None = None) -> CloudError:
        cause = " ".join(cause.split())
        return CloudError(f"can't open the claim {self.claim} through a pod: {cause}", status)


class _Stream(io.RawIOBase):
    """An exec's standard output as a file, which ends when the connection does."""

    def __init__(self, socket: websocket.WebSocket) -> None:
        self._socket, self._unread = socket, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._unread:
            try:
                opcode, message = self._socket.recv_data()
            except (websocket.WebSocketException, OSError):
                return 0
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                return 0
            if message[:1] == _STDOUT:
                self._unread = memoryview(message)[1:]
            elif message[1:]:
                print(f"warning: the pod says: {message[1:].decode(errors='replace')}", file=sys.stderr)
        count = min(len(buffer), len(self._unread))
        buffer[:count], self._unread = self._unread[:count], self._unread[count:]
        return count

    def send(self, data: bytes) -> None:
        try:
            self._socket.send_binary(_STDIN + data)
        except (websocket.WebSocketException, OSError) as error:
            raise CloudError(f"the transfer to the pod on the claim broke off ({error}); try again") from None

    def close(self) -> None:
        self._socket.shutdown()  # type: ignore[no-untyped-call]
        super().close()
