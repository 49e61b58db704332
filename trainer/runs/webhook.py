"""Posts a notification to the environment's webhook, within a few seconds and whatever goes wrong.

The URL is a secret, and errors quote URLs. So nothing is said of an error but its type or its status.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from urllib import request
from urllib.error import HTTPError, URLError

from trainer import variables
from trainer.runs.notification import LOG_PREFIX, Notification
from trainer.runs.time_limit import within

T = TypeVar("T")

TIMEOUT_SECONDS = 5


class NoUrl(Exception):
    """The error of a secret that gives no URL. Its message is ours, and may be shown."""


def promptly(work: Callable[[], T]) -> T:
    return within(TIMEOUT_SECONDS, work)


def opener(*, proxies: bool = True) -> request.OpenerDirector:
    """Returns a client that speaks only HTTP and HTTPS, and takes a redirect for an error."""
    client = request.OpenerDirector()
    for handler in (
        request.ProxyHandler(None if proxies else {}),
        request.HTTPHandler(),
        request.HTTPSHandler(),
        request.UnknownHandler(),
        request.HTTPErrorProcessor(),
        request.HTTPDefaultErrorHandler(),
    ):
        client.add_handler(handler)
    return client


def cause_of(error: Exception) -> str:
    if isinstance(error, NoUrl):
        return str(error)
    if isinstance(error, HTTPError):
        return f"status {error.code}"
    inner = error.reason if isinstance(error, URLError) and isinstance(error.reason, Exception) else error
    return f"no answer in {TIMEOUT_SECONDS} s" if isinstance(inner, TimeoutError) else type(inner).__name__


def mounted_url() -> str:
    try:
        return Path(os.environ[variables.SECRETS], os.environ[variables.NOTIFY]).read_text("utf-8", "replace")
    except FileNotFoundError:
        raise NoUrl("its secret has no value") from None


def tell(notification: Notification, read_url: Callable[[], str] = mounted_url) -> str:
    """Tries once, and returns the line for the log. It never raises."""

    def post() -> None:
        url = read_url().strip()
        if not url.lower().startswith(("https://", "http://")):
            raise NoUrl("its secret holds no http:// or https:// URL")
        body = json.dumps(notification.body(os.environ[variables.ENVIRONMENT])).encode()
        headers = {"Content-Type": "application/json", "User-Agent": "tunestack"}
        opener().open(request.Request(url, body, headers), timeout=TIMEOUT_SECONDS).close()

    try:
        promptly(post)
    except Exception as error:
        return f"{LOG_PREFIX}can't tell the webhook that {notification.run} has ended: {cause_of(error)}"
    return f"{LOG_PREFIX}told the webhook that {notification.run} has ended"
