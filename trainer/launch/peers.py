"""Makes a run's pods wait for each other, before any of them counts a start or its time.

Node 0 listens on the port that the ranks then take over. It speaks first, so that a pod which reaches the
ranks of an earlier start there tells them nothing.
"""

import os
import select
import socket
import time
from contextlib import suppress

GREETING, GO = b"tunestack\n", b"go\n"
PAUSE_SECONDS = 0.2


def address() -> tuple[str, int]:
    """Returns node 0's host and port, from whichever operator's variables are set."""
    environ = os.environ
    if "JAX_COORDINATOR_ADDRESS" in environ:
        host, _, port = environ["JAX_COORDINATOR_ADDRESS"].rpartition(":")
        return host, int(port)
    host = environ.get("PET_MASTER_ADDR") or environ.get("MASTER_ADDR", "127.0.0.1")
    return host, int(environ.get("PET_MASTER_PORT") or environ.get("MASTER_PORT", "29500"))


class BarrierLeader:
    """Node 0's side of the barrier at which a run's pods wait for each other."""

    def __init__(self, nodes: int) -> None:
        host, port = address()
        local = host == "127.0.0.1"
        both = not local and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._server = socket.create_server(
            (host if local else "", port), family=family, backlog=nodes, dualstack_ipv6=both
        )
        self._expected = set(range(1, nodes))
        self._present: dict[socket.socket, int | None] = {}

    def missing(self) -> dict[str, str]:
        """Waits a moment, and returns the missing nodes. Once there is none, all are told to go."""
        for ready in select.select([self._server, *self._present], [], [], PAUSE_SECONDS)[0]:
            try:
                if ready is self._server:
                    ready = self._server.accept()[0]
                    self._present[ready] = None
                    ready.sendall(GREETING)
                else:
                    self._present[ready] = int(ready.recv(16))
            except (OSError, ValueError):  # It has left, or is no pod of ours.
                if ready is not self._server:
                    del self._present[ready]
                    ready.close()
        absent = sorted(self._expected - set(self._present.values()))
        if not absent:
            self._server.close()
            for peer in self._present:
                with suppress(OSError):
                    peer.sendall(GO)
        return {f"node {node}": "its pod hasn't started, or can't reach this one" for node in absent}

    def close(self) -> None:
        for each in (self._server, *self._present):
            each.close()


class BarrierFollower:
    """Another node's side of the barrier at which a run's pods wait for each other."""

    def __init__(self, node: int) -> None:
        self._node = node
        self._leader: socket.socket | None = None

    def missing(self) -> dict[str, str]:
        """Waits a moment, and returns who is still missing, and why."""
        try:
            if not self._leader:
                self._leader = socket.create_connection(address(), timeout=2)
                # A leader whose node is lost closes nothing.
                self._leader.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
                for option in ("TCP_KEEPIDLE", "TCP_KEEPINTVL", "TCP_KEEPCNT"):
                    if hasattr(socket, option):
                        self._leader.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), 5)
                self._expect(GREETING)
                self._leader.sendall(b"%d" % self._node)
            if not select.select([self._leader], [], [], PAUSE_SECONDS)[0]:
                return {"the other nodes": "node 0 is there, and its log says which are missing"}
            self._expect(GO)
            return {}
        except OSError as error:
            self.close()
            time.sleep(PAUSE_SECONDS)
            return {"node 0": f"{address()[0]}: {error.strerror or error}"}

    def _expect(self, text: bytes) -> None:
        if not self._leader or self._leader.recv(len(text)) != text:
            raise ConnectionError("its pod has left")

    def close(self) -> None:
        if self._leader:
            self._leader.close()
        self._leader = None
