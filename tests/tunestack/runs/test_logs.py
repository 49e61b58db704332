import re
import time
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from tests.fixtures.controllers import SUCCESS, terminated
from tests.fixtures.run_folders import run_files, save
from trainer.supervisor.objects import RUN_LABEL
from tunestack.runs import logs, pod_logs
from tunestack.runs.find import find
from tunestack.runs.site import RunSite

SAVED = {
    "logs/attempt-1-20200101T000000Z-node-10-7.000.log": "ten\n",
    "logs/attempt-1-20200101T000000Z-node-2-7.000.log": "two\n",
    "logs/attempt-1-20200101T000000Z-node-2-7.001.log": "cut off",
    "logs/attempt-1-29990101T000000Z-node-0-7.000.log": "now\n",
}
EARLIER = ["[node-2] two", "[node-2] cut off", "[node-10] ten"]


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(logs, "POLL_SECONDS", 0.05)
    monkeypatch.setattr(pod_logs, "POLL_SECONDS", 0.05)


def follow(env):
    [found] = find(RunSite(Path.cwd(), env), ["x"])
    return (line.decode().rstrip() for line in logs.logs(found, follow=True))


def label(workload, pod):
    return f"[{pod['metadata']['name'].removeprefix(workload['metadata']['name'] + '-')}]"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["job", "jobset", "mpijob", "trainjob"])
def test_all_pods_are_followed_until_the_run_is_over(existing, kind):
    play, (workload, pods) = existing.controllers, existing.running(kind=kind, nodes=2)
    lines = follow("dev")
    for text in "first", "second ü":
        for pod in pods:
            play.say(pod, text)
        assert {next(lines) for _ in pods} == {f"{label(workload, pod)} {text}" for pod in pods}
    play.say(pods[0], "last")
    for pod in pods:
        play.set_container(pod, terminated(0))
    if kind != "job":
        play.end(workload, SUCCESS)
    assert list(lines) == [f"{label(workload, pods[0])} last"]
    assert len(existing.tunestack("logs", "x").out.splitlines()) == 2 * len(pods) + 1


@pytest.mark.slow
def test_following_survives_a_broken_stream_and_a_restart_with_no_line_twice(existing):
    play, (workload, [old]) = existing.controllers, existing.running(kind="job")
    play.logs[old["metadata"]["name"]].breaks = 1
    play.say(old, "one")
    lines = follow("dev")
    assert next(lines).endswith("] one")
    play.say(old, "two")
    assert next(lines).endswith("] two")
    play.set_container(old, terminated(75))
    [new] = play.pods(workload, 1)
    play.start(new, "resumed")
    assert next(lines) == f"{label(workload, new)} resumed"
    play.set_container(new, terminated(0))
    assert list(lines) == []


@pytest.mark.slow
def test_the_folder_gives_earlier_starts_and_everything_once_the_pods_are_gone(gke):
    workload, [pod] = gke.running(kind="job")
    gke.controllers.say(pod, "now")
    gke.upload(gke.run, run_files(gke.run) | SAVED)
    assert gke.tunestack("logs", "x").out.splitlines() == [*EARLIER, f"{label(workload, pod)} now"]
    gke.take_down()
    assert gke.tunestack("logs", "x", "--follow").out.splitlines() == [*EARLIER, "[node-0] now"]


@pytest.mark.slow
@pytest.mark.parametrize("lingering", ["failed", "terminating"])
def test_starts_that_came_after_a_lingering_pods_are_shown_in_their_place(gke, lingering):
    play, (workload, [first]) = gke.controllers, gke.running(kind="job")
    play.say(first, "first")
    created = re.sub("[-:]", "", first["metadata"]["creationTimestamp"])
    if lingering == "failed":
        play.set_container(first, terminated(75, finishedAt=first["metadata"]["creationTimestamp"]))
    else:
        play.call("DELETE", play.path(first))
    template = {"labels": {RUN_LABEL: workload["metadata"]["name"]}}
    time.sleep(2)  # Times are told in seconds.
    last = play.create(
        "v1", "Pod", f"{workload['metadata']['name']}-{lingering}", None, template, spec=first["spec"]
    )
    play.start(last, "last")
    between = f"{datetime.fromisoformat(created) + timedelta(seconds=1):%Y%m%dT%H%M%SZ}"
    saved = {
        f"logs/attempt-1-{at}-node-0-7.000.log": text
        for at, text in {created: "first\n", between: "lost\n"}.items()
    }
    gke.upload(gke.run, run_files(gke.run) | saved)
    assert [line.split()[-1] for line in gke.tunestack("logs", "x").out.splitlines()] == [
        "first",
        "lost",
        "last",
    ]


@pytest.mark.slow
def test_without_output_the_cause_is_given(existing):
    existing.controllers.pods(existing.deploy(kind="job"), 1)
    shown = existing.tunestack("logs", "x")
    assert not shown.out and "it is waiting" in shown.err
    existing.experiment("gone")
    assert "has no claim results" in existing.tunestack("logs", "gone", code=1).err


def test_a_local_run_is_followed_by_whole_lines(workspace, tunestack):
    workspace.experiment()
    run, name = workspace.load().id, "logs/attempt-1-20200101T000000Z-node-0-7.000.log"
    folder = save(workspace.root / "runs" / run, run_files(run) | {name: "one\ntw"})
    lines = follow(None)
    assert next(lines) == "[node-0] one"
    save(folder, run_files(run, starts=[(1, 75), (1, 0)]) | {name: "one\ntwo\nthree"})
    assert list(lines) == ["[node-0] two", "[node-0] three"]
