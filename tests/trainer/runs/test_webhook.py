"""The notification's text, and its delivery to a real server."""

import html
import socket
import time

import pytest

from tests.fixtures.webhook import TOKEN
from trainer.runs import webhook as module
from trainer.runs.notification import Notification, inert

NEWS = Notification("x/1", 2, "finished", "better than its start: <!channel> rose", "better")


@pytest.fixture(autouse=True)
def in_a_pod(webhook, monkeypatch):
    for name, value in webhook.variables.items():
        monkeypatch.setenv(name, value)


def test_the_body_has_slacks_form_and_plain_fields(webhook):
    assert module.tell(NEWS) == "tunestack notify: told the webhook that x/1 has ended"
    assert webhook.bodies == [
        {
            "text": "x/1 finished in dev: better than its start: &lt;!channel&gt; rose\n"
            "See: tunestack status --env dev",
            **{"mrkdwn": False, "parse": "none", "unfurl_links": False, "unfurl_media": False},
            **{"environment": "dev", "run": "x/1", "attempt": 2, "reason": "finished", "verdict": "better"},
        }
    ]


@pytest.mark.parametrize(
    ("text", "active"),
    [
        ("<!channel>", "<"),
        ("<https://example.com|click>", ">"),
        ("&lt;!here&gt;", "&lt;"),
        ("@here", "@here"),
        ("#general", "#general"),
        ("https://example", "://"),
        ("example.com", "example.com"),
        (":tada:", ":tada:"),
    ],
)
def test_a_users_text_reads_the_same_and_does_nothing(text, active):
    assert active not in inert(text)
    assert html.unescape(inert(text)).replace("\u200b", "") == text


def test_figures_are_left_whole_and_a_name_cannot_add_a_line():
    assert inert("a\nb\x1b rose from 0.25 to 0.5") == "a b rose from 0.25 to 0.5"


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        *((status, f"status {status}") for status in (302, 307, 404, 500)),
        ("silence", "no answer in 0.5 s"),
        ("trickle", "no answer in 0.5 s"),
        ("garbage", "BadStatusLine"),
        ("drop", "RemoteDisconnected"),
    ],
)
def test_a_failing_webhook_gets_one_request_and_gives_one_line(webhook, monkeypatch, answer, cause):
    if cause.startswith("no answer"):
        monkeypatch.setattr(module, "TIMEOUT_SECONDS", 0.5)
    webhook.answer, began = answer, time.monotonic()
    assert module.tell(NEWS) == f"tunestack notify: can't tell the webhook that x/1 has ended: {cause}"
    assert webhook.requests == [f"POST /{TOKEN}"] and time.monotonic() - began < 10


def test_a_dead_webhook_gives_one_line(webhook):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        webhook.store(f"http://127.0.0.1:{unheard.getsockname()[1]}/{TOKEN}")
        assert module.tell(NEWS).endswith("has ended: ConnectionRefusedError")


@pytest.mark.parametrize(
    "value", ["", TOKEN, "file://{secrets}/HOOK", "{url} and more", "{url}/é", f"http://[{TOKEN}", "https://"]
)
def test_a_value_that_is_no_url_is_not_shown(webhook, value):
    webhook.store(value.format(url=webhook.url, secrets=webhook.secrets))
    line = module.tell(NEWS)
    assert "can't tell" in line and TOKEN not in line and not webhook.requests


def test_a_secret_without_a_value_is_said_to_have_none(webhook):
    (webhook.secrets / "HOOK").unlink()
    assert module.tell(NEWS).endswith("its secret has no value")
