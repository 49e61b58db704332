"""What the real launcher tells a webhook."""

import json
import socket

import pytest

from tests.fixtures.launcher import BREAK, FAILING, Pod
from tests.fixtures.webhook import TOKEN
from tests.fixtures.workspace import ROOT
from trainer.launch import notify
from trainer.launch.attempt import AttemptFolder
from trainer.runs.notification import LOG_PREFIX

pytestmark = pytest.mark.slow

DIRECT = "--via=direct"  # which spares the seconds that torchrun takes to start
VERDICT = {"outcome": "worse", "evidence": "<!channel> fell from 0.9 to 0.1", "cause": "it says 'a row'"}
RESULT = json.dumps({"verdict": VERDICT, "samples": [{"prompt": "a row"}]})


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path)


def test_a_finished_run_is_told_once_with_its_verdict(pod, webhook):
    (pod.root / "sitecustomize.py").write_text(
        "import os, pathlib, sys\n"
        "if sys.orig_argv[1:] == ['-m', 'trainer']:\n"
        "    pathlib.Path('output/run.json').write_text('{\"format\": 2}')\n"
        f"    pathlib.Path('output/result.json').write_text({RESULT!r})\n"
        "    os._exit(0)\n"
    )
    for _ in range(2):
        assert pod.run("", DIRECT, script=False, PYTHONPATH=f"{pod.root}:{ROOT}", **webhook.variables) == 0
    [body] = webhook.bodies
    assert body["text"].startswith(
        "x/1 finished in dev: worse than its start: &lt;!channel&gt; fell from 0.9"
    )
    assert body["verdict"] == "worse" and "a row" not in json.dumps(body)


@pytest.mark.parametrize(
    ("source", "code", "reason"),
    [
        (f"open('output/result.json', 'w').write({RESULT!r})", 0, "finished"),
        ("print('error: a row is broken'); exit(2)", 2, "bad input"),
    ],
    ids=["finished", "bad input"],
)
def test_a_script_on_two_nodes_is_told_once_and_in_our_words(pod, webhook, source, code, reason):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        given = webhook.variables | {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}"}
    meet = "import os, time\nwhile os.path.getsize('starts') < 2: time.sleep(0.01)\n"
    both = [pod.start(meet + source, DIRECT, "--nodes=2", JAX_PROCESS_ID=node, **given) for node in "01"]
    last_lines = [each.communicate(timeout=120)[1].splitlines()[-1] for each in both]
    assert [each.returncode for each in both] == [code, code]
    assert all(line.startswith(LOG_PREFIX) for line in last_lines)  # which the supervisor looks for
    [body] = webhook.bodies
    assert (body["reason"], body["verdict"]) == (reason, None) and "a row" not in json.dumps(body)


def test_only_the_failure_that_uses_up_the_restarts_is_told_and_each_attempts(pod, webhook):
    def start(code, *flags):
        return pod.run(f"exit({code})", DIRECT, "--max-restarts=1", *flags, **webhook.variables)

    assert [start(75), start(3)] == [75, 1] and not webhook.bodies and LOG_PREFIX not in pod.stderr
    assert [start(3), start(0)] == [1, 2] and LOG_PREFIX in pod.stderr
    assert start(0, "--attempt=2", "--max-hours=0") == 2
    assert [(body["attempt"], body["reason"]) for body in webhook.bodies] == [(1, "failed"), (2, "time")]


def test_an_ending_that_cannot_be_written_down_is_told(pod, webhook):
    assert pod.run(f"{BREAK}; exit(2)", DIRECT, patch=FAILING.format("ENOTCONN"), **webhook.variables) == 2
    assert webhook.reasons == ["bad input"]


@pytest.mark.parametrize("value", [None, b"\xff" + TOKEN.encode()], ids=["trickling", "no text"])
def test_a_broken_webhook_costs_a_line_in_the_log(pod, webhook, value):
    webhook.answer = "trickle"
    webhook.store(value or webhook.url)
    hasty = "import trainer.runs.webhook as module; module.TIMEOUT_SECONDS = 0.5"
    assert pod.run("pass", DIRECT, patch=hasty, **webhook.variables) == 0
    [log] = pod.output.glob("logs/*.log")
    [line] = log.read_text().splitlines()
    assert "can't tell the webhook" in line and TOKEN not in pod.stderr


@pytest.mark.parametrize(
    ("reason", "more", "told"),
    [("time", {}, ["time"]), ("time", {"TUNESTACK_BY_HAND": "1"}, []), ("stopped", {}, [])],
)
def test_what_a_person_started_or_stopped_is_not_told(tmp_path, monkeypatch, webhook, reason, more, told):
    for name, value in (webhook.variables | more).items():
        monkeypatch.setenv(name, value)
    folder = AttemptFolder(tmp_path, "x/1")
    folder.end(reason, "")
    notify.if_over(folder, None, print, leads=True)
    assert webhook.reasons == told
