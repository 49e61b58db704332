"""Keeps vLLM from answering with an adapter's untuned base. It runs in vLLM's image, on its own.

vLLM gives the base to a request that names no model, and lists it first.
"""

import json
import os
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

Event = dict[str, Any]
Receive = Callable[[], Awaitable[Event]]

NAME = "TUNESTACK_ADAPTER"  # the variable that has the adapter's name
ALIAS = "-default"  # after that name: the base's


class AdapterOnly:
    """ASGI middleware that names the adapter in each request that would get the base."""

    def __init__(self, app: Callable[..., Awaitable[None]]) -> None:
        self.app, self.name = app, os.environ[NAME]

    async def __call__(self, scope: Event, receive: Receive, send: object) -> None:
        if scope.get("method") != "POST" or not scope["path"].startswith("/v1/"):
            return await self.app(scope, receive, send)
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        body = self._named(b"".join(part.get("body", b"") for part in parts))
        unread = [{"type": "http.request", "body": body}]

        async def again() -> Event:
            return unread.pop() if unread else await receive()

        headers = [(key, value) for key, value in scope["headers"] if key != b"content-length"]
        headers.append((b"content-length", b"%d" % len(body)))
        return await self.app(scope | {"headers": headers}, again, send)

    def _named(self, body: bytes) -> bytes:
        with suppress(ValueError):  # vLLM says what is wrong with it.
            request = json.loads(body)
            if isinstance(request, dict) and request.get("model") in (None, "", self.name + ALIAS):
                return json.dumps(request | {"model": self.name}).encode()
        return body
