"""`tunestack run`, under the real torchrun, Open MPI and Intel MPI."""

import json
import os
import signal
import sys

import pytest

from tests.fixtures.cluster import eventually
from tests.fixtures.workspace import DEV, KINDS

pytestmark = pytest.mark.slow

STARTERS = {name: KINDS[name] for name in ("jobset", "open-mpi", "intel-mpi")}
TEXT = "${x} %{x} $(X) $(TUNESTACK_RUN) $$ `id` 'a' \"b\" \\n é\nsecond line"
RECORD = """
import json, os, sys
os.chdir(os.environ["NOTES"])
seen = {"environ": dict(os.environ), "args": sys.argv[1:], "uid": os.getuid()}
json.dump(seen, open(f"rank-{os.environ['RANK']}.json", "w"))
print("hello from", os.environ["RANK"])
"""
WAIT = """
import os, signal, sys, time
os.chdir(os.environ["NOTES"])
def save(*_):
    time.sleep(float(os.environ.get("SAVING", 0)))
    open(f"saved-{os.environ['RANK']}", "w")
    sys.exit(75)
signal.signal(signal.SIGTERM, save)
open(f"up-{os.environ['RANK']}", "w")
while not (os.environ["RANK"] == "1" and "CODE" in os.environ and os.path.exists("up-0")):
    time.sleep(0.1)
sys.exit(int(os.environ["CODE"]))
"""


@pytest.fixture(autouse=True)
def notes(workspace, monkeypatch):
    """The scripts leave their notes in the workspace, which isn't their working directory."""
    monkeypatch.setenv("NOTES", str(workspace.root))


def seen(workspace):
    return [json.loads(path.read_text()) for path in sorted(workspace.root.glob("rank-*.json"))]


@pytest.mark.parametrize("keys", STARTERS.values(), ids=STARTERS)
def test_ranks_are_numbered_and_get_the_users_text_unchanged(workspace, keys):
    arguments = [TEXT, "--", ":", "", "--arg=x"]
    compute = keys | {"pool": "l4" if "mpi" not in keys else "cpu", "nodes": 2, "processes_per_node": 2}
    data = {"train": "data/rows.jsonl"}
    workspace.script(RECORD, compute=compute, args=arguments, env_vars={"X": TEXT}, data=data)
    done = workspace.tunestack("run", "x", "--as-env", "dev")
    ranks = seen(workspace)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    numbers = ["".join(rank["environ"][name] for name in names) for rank in ranks]
    assert numbers == ["0042", "1142", "2042", "3142"]
    for rank in ranks:
        assert (rank["environ"]["X"], rank["args"]) == (TEXT, arguments)
        assert rank["environ"]["TUNESTACK_DATA"] == str(workspace.root / "data/rows.jsonl")
    scratch = [rank["environ"]["TUNESTACK_SCRATCH"] for rank in ranks]
    assert scratch[0] == scratch[1] != scratch[2] == scratch[3]
    assert all(
        line.startswith("x-") and " | " in line for line in done.stderr.splitlines() if "hello" in line
    )
    assert done.stdout == f"{workspace.root}/runs/{workspace.load().id}\n"
    assert (workspace.root / "runs" / workspace.load().id / "result.json").exists()


@pytest.mark.parametrize("keys", STARTERS.values(), ids=STARTERS)
@pytest.mark.parametrize(("code", "expected"), [(2, 2), (75, 75), (3, 1)])
def test_one_ranks_exit_ends_the_others_and_is_the_runs(workspace, keys, code, expected):
    workspace.script(WAIT, compute=keys | {"nodes": 2}, env_vars={"CODE": code})
    done = workspace.tunestack("run", "x", "--output", "out", code=expected)
    assert "Traceback" not in done.stderr
    assert (workspace.root / "saved-0").exists()
    assert not (workspace.root / "out/result.json").exists()


@pytest.mark.parametrize("keys", STARTERS.values(), ids=STARTERS)
def test_ctrl_c_gives_every_rank_time_to_save(workspace, keys):
    workspace.script(WAIT, compute=keys | {"nodes": 2}, env_vars={"SAVING": 4})  # mpirun would allow 3
    process = workspace.start("run", "x")
    eventually(lambda: len(list(workspace.root.glob("up-*"))) == 2)
    process.send_signal(signal.SIGINT)
    stderr = process.communicate(timeout=200)[1]
    assert process.returncode == 75, stderr
    assert len(list(workspace.root.glob("saved-*"))) == 2


def test_a_launcher_that_is_killed_is_named(workspace):
    workspace.script("import os, psutil, time; psutil.Process(os.getppid()).parent().kill(); time.sleep(60)")
    stderr = workspace.tunestack("run", "x", code=1).stderr
    assert "error: the launcher of x-" in stderr and "was killed by SIGKILL" in stderr


def test_open_mpis_daemons_share_no_folder(workspace):
    workspace.script(RECORD, compute={"kind": "mpijob", "nodes": 3})
    workspace.tunestack("run", "x")
    assert len({rank["environ"]["PMIX_SERVER_TMPDIR"] for rank in seen(workspace)}) == 3


def test_a_daemon_that_dies_as_it_starts_fails_the_run_instead_of_holding_its_nodes(workspace):
    unwritable = {"OMPI_MCA_orte_top_session_dir": "/dev/null/session"}  # reaches the workers alone
    workspace.script(RECORD, compute={"kind": "mpijob", "nodes": 2, "max_hours": 0.01}, env_vars=unwritable)
    assert "/dev/null" in workspace.tunestack("run", "x", code=1).stderr


def test_a_script_is_unfinished_if_one_node_fails_after_another_succeeded(workspace):
    source = "import os, time; rank = int(os.environ['RANK']); time.sleep(rank); exit(rank)"
    workspace.script(source, compute={"runtime": "jax", "nodes": 2})
    workspace.tunestack("run", "x", "--output", "out", code=1)
    assert not (workspace.root / "out/result.json").exists()


def test_the_launcher_from_the_config_map_needs_no_installed_package(workspace):
    bare = workspace.write("python", f'#!/bin/sh\nexec {os.path.realpath(sys.executable)} -S "$@"\n')
    bare.chmod(0o755)
    workspace.script(RECORD, image="example.com/mine:1")
    workspace.tunestack("run", "x", "--python", bare)
    assert len(seen(workspace)) == 1


def as_ordinary_user(workspace):
    """Under root, a user namespace with a user of its own. It can still read root's Python."""
    if os.geteuid():
        return []
    passwd = workspace.write("passwd", f"trainer:x:1000:1000::{workspace.root}:/bin/sh\n")
    enter = 'mount --bind "$0" /etc/passwd && exec unshare --user --map-user=1000 --map-group=1000 "$@"'
    return ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", enter, passwd]


@pytest.mark.parametrize("mpi", ["openmpi", "intel"])
def test_mpi_starts_its_ranks_through_a_real_sshd_that_is_not_roots(workspace, mpi):
    commands = "seen['commands'] = os.popen('cat /proc/[0-9]*/cmdline').read().split(chr(0))\n"
    source = RECORD.replace("json.dump", f"{commands}json.dump")
    workspace.script(source, compute={"kind": "mpijob", "mpi": mpi, "nodes": 2}, env_vars={"X": TEXT})
    workspace.tunestack("run", "x", "--ssh", prefix=as_ordinary_user(workspace), HF_TOKEN="hf_planted")
    second = seen(workspace)[1]
    assert second["uid"] != 0
    assert second["environ"]["SSH_CONNECTION"].split()[2] == "127.0.2.2"
    assert (second["environ"]["X"], second["environ"]["HF_TOKEN"]) == (TEXT, "hf_planted")
    assert any("trainer/launch/sshd_config" in command for command in second["commands"])
    assert not any("hf_planted" in command for command in second["commands"])


def test_it_tells_no_webhook_and_records_no_price(workspace, webhook):
    workspace.write("environments/dev.yaml", DEV | {"secrets": ["HOOK"], "notify": "HOOK"})
    workspace.script("pass", compute={"pool": "cpu", "runtime": "jax"})
    workspace.tunestack("run", "x", "--as-env", "dev", HOOK=webhook.url, **webhook.variables)
    [start] = workspace.root.glob("runs/x/*/logs/start-*.json")
    assert json.loads(start.read_text())["usd_per_hour"] is None and not webhook.requests
