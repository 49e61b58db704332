"""The judge's client against a scripted server, which fails as OpenAI's does."""

# ruff: noqa: F811

import socket
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

from tests.fixtures.judge import (  # noqa: F401
    KEY,
    OVERLOADED,
    SECRET,
    TOO_LONG,
    by_length,
    completion,
    error,
    impatient,
    judge,
    verdict,
)
from trainer import activity
from trainer.distributed import interruption
from trainer.inference.scoring.judge import cache, client
from trainer.inference.scoring.judge.client import JudgeClient, JudgeRefused, JudgeUnavailable
from trainer.inference.scoring.judge.prompts import JudgedRow
from trainer.spec.judge import Judge

pytestmark = pytest.mark.slow

LIMITED = error(429, "Rate limit reached for requests", "rate_limit_exceeded", kind="requests")
BROKEN = error(500, "The server had an error while processing your request.", kind="server_error")
NO_CREDIT = error(429, "You exceeded your current quota.", "insufficient_quota", kind="insufficient_quota")


def connect(judge, folder=None, **keys):
    return JudgeClient(Judge(**judge.block | keys), folder)


def rated(asker, *answers):
    return [each and each.value for each in asker.rate([JudgedRow("Go.")] * len(answers), answers)]


def test_as_many_requests_as_parallel_says_are_open_at_once_and_equal_ones_are_sent_once(judge):
    together, counts = threading.Barrier(3, timeout=60), []

    def script(material):
        counts.append(len(judge.asked))
        together.wait()
        return by_length(material)

    judge.script, answers = script, ["x" * n for n in (5, 0, 3, 5, 10, 1, 2)]
    assert rated(connect(judge, parallel=3), *answers) == [0.5, 0, 0.3, 0.5, 1, 0.1, 0.2]
    assert (max(counts[:3]), len(judge.asked)) == (3, 6)


@pytest.mark.parametrize(
    "reply",
    [
        completion("I'd say 7."),
        completion('{"reason": "It', "length"),
        completion(None, refusal="I can't help with that."),
        TOO_LONG,
        error(403, "Your input was flagged."),
        BROKEN,
    ],
)
def test_a_row_without_a_verdict_is_none_and_is_asked_again_later(judge, reply, tmp_path):
    judge.script = lambda material: reply if material["answer"] == "bad" else by_length(material)
    asker = connect(judge, tmp_path)
    assert rated(asker, "a", "bad", "") == [0.1, None, 0]
    judge.script = by_length
    assert rated(asker, "bad") == [0.3] and "max_completion_tokens" in judge.bodies[-1]


@pytest.mark.parametrize("failure", [LIMITED, OVERLOADED, BROKEN])
def test_rate_limits_and_outages_are_waited_out(judge, failure):
    judge.before_all = lambda _: failure if len(judge.bodies) <= 12 else None
    assert rated(connect(judge), "a", "bb") == [0.1, 0.2]


def test_a_dropped_connection_is_tried_again(judge):
    judge.script = lambda material: by_length(material) if len(judge.asked) > 4 else None
    assert rated(connect(judge), "a") == [0.1]


def test_the_pause_that_the_server_asks_for_is_kept(judge, monkeypatch):
    pauses = []

    class Unwaited(threading.Event):
        wait = pauses.append

    monkeypatch.setattr(client, "threading", SimpleNamespace(Event=Unwaited, Thread=threading.Thread))
    judge.before_all = lambda _: len(judge.bodies) == 1 and (*LIMITED[:2], {"Retry-After": "20"})
    assert rated(connect(judge), "a") == [0.1] and pauses == [pytest.approx(20, abs=0.01)]


def test_waiting_is_bounded_and_loses_no_verdict(judge, tmp_path, monkeypatch):
    judge.script = lambda material: OVERLOADED if material["answer"] == "late" else by_length(material)
    with monkeypatch.context() as patch, pytest.raises(JudgeUnavailable, match=r"answered 503 .*overloaded"):
        impatient(patch.setattr)
        rated(connect(judge, tmp_path, parallel=1), "a", "late")
    judge.script = by_length
    assert rated(connect(judge, tmp_path), "a", "late") == [0.1, 0.4]
    assert Counter(each["answer"] for each in judge.asked)["a"] == 1


def test_a_slow_judge_is_given_up_before_the_other_ranks_give_up(judge, monkeypatch):
    monkeypatch.setattr(client, "HOLD_UP_SECONDS", 0)
    assert rated(connect(judge), "a", "bb") == [0.1, 0.2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(JudgeUnavailable, match="all ranks waiting"):
        rated(connect(judge), "a", "bb")


def test_waiting_counts_as_work_for_the_watchdog(judge):
    pulses = []

    def script(material):
        for _ in range(2):
            activity.seen.clear()
            pulses.append(activity.seen.wait(30))
        return by_length(material)

    judge.script = script
    assert rated(connect(judge), "a") == [0.1] and pulses == [True, True]


def test_a_signal_does_not_wait_for_a_reply(judge, monkeypatch):
    monkeypatch.setattr(interruption, "requested", threading.Event())
    released = threading.Event()

    def script(_):
        interruption.requested.set()
        released.wait(60)

    judge.script = script
    with pytest.raises(interruption.Interrupted) as raised:
        rated(connect(judge), "a")
    released.set()
    assert raised.type is interruption.Interrupted and len(judge.asked) == 1


@pytest.mark.parametrize(
    ("keys", "reply", "expected"),
    [
        ({"model": "wise-2"}, None, r"judge.model: .*`wise-2` does not exist"),
        ({"secret": None}, None, "judge.secret: .*401; name the secret"),
        ({"secret": "WRONG"}, None, "judge.secret: .*401; correct the value of WRONG"),
        ({"url": "/v2"}, None, "judge.url: .*404.*base URL"),
        ({}, (200, {"hello": "world"}, {}), "judge.url: .*no chat completion"),
        ({}, (307, {}, {"Location": f"/v2?key={KEY}"}), "judge.url: .*redirects"),
        ({}, NO_CREDIT, "quota is used up"),
        ({}, error(400, f"API key {KEY} not valid.\x1b[2J"), r"400 \(API key ... not valid.\[2J\)"),
    ],
)
@pytest.mark.parametrize("ask", [JudgeClient.check, lambda asker: rated(asker, "a")], ids=["check", "rate"])
def test_a_mistake_is_named_at_once_and_without_the_key(judge, monkeypatch, keys, reply, expected, ask):
    monkeypatch.setenv("WRONG", "sk-wrong-9876543210wxyz")
    judge.before_all = lambda _: reply
    keys = keys | ({"url": judge.block["url"].replace("/v1", keys["url"])} if "url" in keys else {})
    with pytest.raises(JudgeRefused, match=expected) as raised:
        ask(connect(judge, **keys))
    assert len(judge.bodies) == 2 and "sk-" not in str(raised.value) and "wxyz" not in str(raised.value)


@pytest.mark.parametrize(("value", "fault"), [("", "has no value"), ("sk-a\nb", "holds spaces")])
def test_a_key_that_cannot_be_sent_is_refused_unquoted(judge, monkeypatch, value, fault):
    monkeypatch.setenv(SECRET, value)
    with pytest.raises(JudgeRefused, match=f"{SECRET} {fault}") as raised:
        connect(judge)
    assert "sk-a" not in str(raised.value)


def test_silence_is_a_mistake_unless_the_address_has_answered_before(judge, monkeypatch):
    impatient(monkeypatch.setattr)
    with socket.socket() as ours:  # bound, so that no other program has the port, and not listening
        ours.bind(("127.0.0.1", 0))
        asker = connect(judge, url=f"http://127.0.0.1:{ours.getsockname()[1]}/v1")
        with pytest.raises(JudgeRefused, match=r"judge.url: .*can't be reached"):
            asker.check()
        with pytest.raises(JudgeUnavailable):
            asker.check(has_answered=True)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [(completion("Fine!"), "no verdict that can be read"), (OVERLOADED, "answered 503")],
)
def test_the_check_wants_a_verdict(judge, monkeypatch, reply, expected):
    impatient(monkeypatch.setattr)
    judge.before_all = lambda _: reply
    with pytest.raises(JudgeRefused, match=expected):
        connect(judge).check()


def test_parameters_that_a_model_refuses_are_left_out(judge):
    def refuse(body):
        for name in {"temperature", "response_format"} & body.keys():
            return error(400, "This is not supported with this model.", "unsupported_parameter", name)

    judge.before_all = refuse
    assert rated(connect(judge), "a", "bb", "ccc") == [0.1, 0.2, 0.3]
    assert set(judge.bodies[-1]) == {"model", "messages", "max_completion_tokens"}


def test_the_cache_outlasts_a_process_and_damage_and_rewrites_no_file(judge, tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "FILE_VERDICTS", 2)
    rated(connect(judge, tmp_path), "a", "bb", "ccc")
    files = {file: file.read_text() for file in tmp_path.iterdir()}
    (tmp_path / "cut.json").write_text('{"a": [0.')
    (tmp_path / "odd.json").write_text('{"a": [7, ""], "b": null}')
    assert rated(connect(judge, tmp_path), "ccc", "dddd", "a", "bb") == [0.3, 0.4, 0.1, 0.2]
    assert (len(files), len(judge.asked)) == (2, 4) and all(f.read_text() == t for f, t in files.items())
    rated(connect(judge, tmp_path, rubric="Another."), "a")
    assert len(judge.asked) == 5


@pytest.mark.parametrize(
    ("winner", "shares"),
    [
        (lambda first, second: "first" if len(first) > len(second) else "second", [1, 0, 0.5]),
        (lambda first, second: "first", [0.5, 0.5, 0.5]),
        (lambda first, second: "tie" if first == "a" else "first", [0.75, 0.5, 0.5]),
        (lambda first, second: "both" if first == "a" else "first", [None, 0.5, 0.5]),
    ],
    ids=["the longer", "always the first", "a tie in one order", "unreadable in one order"],
)
def test_a_pair_is_asked_about_in_both_orders(judge, winner, shares):
    judge.script = lambda material: verdict(winner=winner(material["first"], material["second"]))
    found = connect(judge).prefer([JudgedRow("Go.")] * 3, ["a", "ccc", "same"], ["bb", "d", "same"])
    assert [each and each.value for each in found] == shares and len(judge.asked) == 4
