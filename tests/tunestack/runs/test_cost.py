"""`tunestack cost`, on records in the stand-in's bucket and behind the claim's real agent."""

import contextlib
import json
import subprocess
import sys
import time
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from stacks.cloud.claim import agent, pod
from stacks.cloud.claim.session import ClaimSession
from stacks.workloads.workload import Workload
from tests.fixtures.run_folders import BEGAN, save
from tests.fixtures.workspace import DEV, pod_specs
from trainer.runs.folder import StartRecord
from trainer.runs.replicas import ReplicaRecord
from tunestack.runs.cost import Month, add_up
from tunestack.runs.cost_records import CostRecords

FIRST, SECOND = "logs/start-00001.json", "logs/start-00002.json"
NFS = {"nfs": {"size_gb": 1024}}


def start(since, until, usd_per_hour=2, **more):
    """The times are hours from the start of 2026."""
    return StartRecord(
        "x/1", 1, 0, BEGAN + since * 3600, "", 1, (until - since) * 3600, 0, usd_per_hour=usd_per_hour, **more
    )


def text(record, **changes):
    return json.dumps(asdict(record) | changes)


def replica(since, until, usd_per_hour):
    record = ReplicaRecord("chat", "digest", BEGAN + since * 3600)
    record.count(BEGAN + until * 3600, usd_per_hour)
    return record


def january(env):
    return json.loads(env.tunestack("cost", "--month", "2026-01", "--json").out)


@pytest.fixture
def claim(tmp_path, monkeypatch):
    """The claim's folder. Its agent runs here, since the tests' cluster starts no pod."""

    @contextlib.contextmanager
    def opened(*_):
        command = [sys.executable, "-S", "-c", Path(agent.__file__).read_text(), tmp_path / "claim"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield ClaimSession(
                "results", process.stdout, lambda data: (process.stdin.write(data), process.stdin.flush())
            )

    monkeypatch.setattr(pod, "opened", opened)
    return tmp_path / "claim"


@pytest.mark.parametrize(
    ("month", "hours"), [("2025-11", 0), ("2025-12", 1.5), ("2026-01", 744), ("2026-02", 3)]
)
def test_a_start_is_split_at_a_months_end_and_its_wait_counts(month, hours):
    cost = add_up(CostRecords({"x/1": [start(-1, 747, waited=1800)]}), Month.parse(month))
    assert ([item.hours for item in cost.runs], cost.usd) == ([hours] if hours else [], 2 * hours)


@pytest.mark.parametrize(
    ("others", "usd"),
    [
        pytest.param([start(1, 3, node="a")], 6, id="overlapping"),
        pytest.param([start(0, 2, node="a")] * 2, 4, id="three at once"),
        pytest.param([start(2, 4, node="a")], 8, id="one after the other"),
        pytest.param([start(0, 2, node="b")], 8, id="on another node"),
        pytest.param([start(0, 2, 4, node="a", nodes=2)], 8, id="with a second node"),
        pytest.param([start(0, 1, 3, node="a")], 5, id="at a higher price"),
        pytest.param([start(0, 2), start(0, 2)], 12, id="on unknown nodes"),
    ],
)
def test_a_node_counts_once_in_the_total_and_whole_for_each_run(others, usd):
    starts = {"a/1": [start(0, 2, node="a")]} | {f"b/{n}": [each] for n, each in enumerate(others)}
    cost = add_up(CostRecords(starts), Month.parse("2026-01"))
    assert (cost.usd, cost.runs[0].usd) == (usd, 4)


def test_a_node_counts_once_for_two_replicas_and_a_run():
    replicas = [replace(replica(-5, 10, 2), node="a") for _ in range(2)]
    cost = add_up(CostRecords({"x/1": [start(8, 12, node="a")]}, replicas), Month.parse("2026-01"))
    assert (cost.servers[0].usd, cost.runs[0].usd, cost.usd) == (40, 8, 24)


@pytest.mark.parametrize("month", ["", "2026", "2026-1", "2026-13", "0000-01", "2026-01-01", "January"])
def test_a_month_that_is_none_is_refused(workspace, tunestack, month):
    assert "write it as YYYY-MM" in tunestack("cost", "--env", "dev", "--month", month, code=2).err


def test_the_manifest_has_the_price_which_replaces_no_run(workspace):
    def rendered(price):
        pool = DEV["pools"]["cpu"] | {"usd_per_hour": price}
        workspace.write("environments/dev.yaml", DEV | {"pools": {"cpu": pool}})
        [spec] = pod_specs(workspace.render())
        return {each["name"]: each for each in spec["containers"][0]["env"]}, Workload(
            workspace.target(), workspace.load()
        ).revision

    workspace.experiment(compute={"nodes": 3})
    (cheap, revision), (dear, same) = rendered(1.1), rendered(2)
    assert [each["TUNESTACK_USD_PER_HOUR"]["value"] for each in (cheap, dear)] == ["3.3", "6.0"]
    assert cheap["TUNESTACK_NODE_NAME"]["valueFrom"]["fieldRef"]["fieldPath"] == "spec.nodeName"
    assert revision == same


@pytest.mark.slow
def test_it_adds_up_the_bucket_after_down_and_agrees_with_status(gke):
    run = gke.experiment()
    old = {"run": "old/1", "attempt": 1, "step": 0, "began": BEGAN, "machine": "", "pid": 1, "seconds": 7200}
    gke.upload(run, {FIRST: text(start(0, 1, node="a")), SECOND: text(start(2, 3, 4, waited=900))})
    gke.upload("removed/1", {FIRST: text(start(0, 2, node="a")), SECOND: '{"run": "rem'})
    gke.upload("old/1", {FIRST: json.dumps(old), SECOND: text(start(0, 1, float("nan")))})
    records = {
        "a": text(replica(-5, 10, 1)),
        "b": text(replica(0, 3, None)),
        "c": "",
        "d": text(replica(0, 1, -1)),
    }
    for name, content in records.items():
        gke.bucket.blob(f"servers/chat/replicas/{name}.json").upload_from_string(content)
    gke.bucket.blob("servers/chat/served/1-digest").upload_from_string("")
    gke.take_down()

    found = january(gke)
    assert found["runs"] == [
        {"name": "old/1", "hours": 2, "unpriced_hours": 2, "usd": 0},
        {"name": "removed/1", "hours": 2, "unpriced_hours": 0, "usd": 4},
        {"name": run, "hours": 2.25, "unpriced_hours": 0, "usd": 7},
    ]
    assert found["servers"] == [{"name": "chat", "hours": 13, "unpriced_hours": 3, "usd": 10}]
    assert (found["usd"], found["shared_usd"], found["unpriced_hours"]) == (19, 2, 5)
    damaged = [
        f"runs/old/1/{SECOND}",
        f"runs/removed/1/{SECOND}",
        *(f"servers/chat/replicas/{n}.json" for n in "cd"),
    ]
    assert found["unreadable"] == [f"gs://{gke.bucket.name}/{name}" for name in damaged]
    statuses = json.loads(gke.tunestack("status", "--json").out)
    assert {each["run"]: each["usd"] for each in statuses} == {"old/1": None, "removed/1": 4, run: 7}

    shown = gke.tunestack("cost", "--month", "2026-01").out
    rows = {" ".join(line.split()) for line in shown.splitlines()}
    assert rows >= {
        "run old/1 2.00 - 2.00",
        "shared nodes -$2.00",
        "total $19.00 5.00",
        *found["unreadable"],
    }
    assert "Left out: the cluster itself and idle nodes" in shown


@pytest.mark.slow
def test_a_run_on_nfs_counts_once_and_a_share_that_is_out_of_reach_is_named(gke, claim):
    gke.workspace.write(f"environments/{gke.name}.yaml", DEV | NFS)
    gke.upload("copied/1", {FIRST: text(start(0, 1))})
    save(claim / "runs", {f"copied/1/{FIRST}": text(start(0, 1.5)), f"failed/1/{FIRST}": text(start(0, 4))})
    assert [(found := january(gke))["usd"], found["unreadable"]] == [11, []]
    gke.take_down()
    assert [(found := january(gke))["usd"], found["unreadable"]] == [2, ["nfs://runs/"]]


@pytest.mark.slow
def test_an_existing_cluster_is_read_through_its_claim_for_this_month(existing, claim, monkeypatch):
    monkeypatch.setattr(time, "gmtime", lambda seconds=BEGAN, real=time.gmtime: real(seconds))
    assert existing.tunestack("cost").out.startswith("dev has no record of a run or a server in 2026-01")
    save(
        claim,
        {f"runs/x/1/{FIRST}": text(start(-1, 1)), "servers/chat/replicas/a.json": text(replica(0, 3, 1))},
    )
    assert json.loads(existing.tunestack("cost", "--json").out)["usd"] == 5
