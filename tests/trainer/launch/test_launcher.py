"""The launcher as a pod runs it, with small scripts for programs."""

import ast
import json
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from stacks.workloads.mounted_source import LAUNCHER
from tests.fixtures.cluster import eventually
from tests.fixtures.launcher import BREAK, FAILING, Pod
from trainer.launch.attempt import AttemptFolder, StartRecorder
from trainer.launch.options import combined_exit_code
from trainer.runs.folder import write_json
from trainer.runs.record import RunRecord

pytestmark = pytest.mark.slow

WAIT = "import os, pathlib, time; pathlib.Path('pid').write_text(str(os.getpid())); time.sleep(600)"
HASTY = "import trainer.launch.pod as m; m.HEARTBEAT_SECONDS, m.HEARTBEAT_TIMEOUT_SECONDS = 0.1, 1"


@pytest.fixture
def pod(tmp_path):
    return Pod(tmp_path)


@pytest.mark.parametrize(
    ("codes", "expected"),
    [([0, 0], 0), ([0, 3], 1), ([1, 2], 2), ([75, 1], 75), ([1, 75], 1), ([-15], 75), ([-9, 75], 1)],
)
def test_the_first_failure_decides_unless_the_input_is_bad(codes, expected):
    assert combined_exit_code(codes) == expected


def test_a_finished_run_is_not_started_again_and_keeps_its_log(pod):
    assert [pod.run("print('hello', end='')") for _ in range(2)] == [0, 0]
    assert pod.starts == 1
    assert [log.read_text() for log in pod.output.glob("logs/*.log")] == ["hello\n"]


def test_a_scripts_finished_run_knows_its_data_and_its_model(pod):
    (rows := pod.root / "rows.txt").write_text("one")
    source = "import os; os.makedirs('output/model'); open('output/model/weights', 'w').write('1')"
    variables = {
        "TUNESTACK_RECIPE": json.dumps({"data": {"train": ["nfs://rows.txt"]}}),
        "TUNESTACK_PATHS": json.dumps({"nfs://rows.txt": str(rows)}),
    }
    assert pod.run(source, **variables) == 0
    rows.write_text("two")
    assert pod.run(source, **variables) == 2 and "'nfs://rows.txt' has changed" in pod.stderr
    (pod.output / "model/weights").write_text("2")
    assert pod.run(source, **variables) == 2 and "model/weights: has changed" in pod.stderr
    assert pod.starts == 1 and not (pod.output / "ended.json").exists()


def test_bad_input_ends_the_attempt_and_a_higher_attempt_starts_again(pod):
    assert [pod.run("print('error: row 3 is broken'); exit(2)") for _ in range(2)] == [2, 2]
    assert pod.starts == 1
    assert pod.ended == {"attempt": 1, "reason": "bad input", "message": "row 3 is broken"}
    assert "raise compute.attempt" in pod.stderr
    assert pod.run("pass", "--attempt=2") == 0
    assert not (pod.output / "ended.json").exists()


def test_a_closing_line_that_every_rank_prints_is_shown_once(pod):
    source = (
        "import os; os.write(1, b'working\\nstopped after step 7\\n'); open('said', 'a').write('x')\n"
        "while os.path.getsize('said') < 2: pass\n"
        "exit(75)"
    )
    assert pod.run(source, "--processes=2") == 75
    assert (pod.stderr.count("working"), pod.stderr.count("stopped after step 7")) == (2, 1)


def test_failures_use_up_the_restarts_and_interruptions_do_not(pod):
    codes = [pod.run(f"exit({code})", "--max-restarts=1") for code in (75, 75, 75, 3, 75, 3, 0)]
    assert codes == [75, 75, 75, 1, 75, 1, 2]
    assert pod.ended["reason"] == "failed"


@pytest.mark.parametrize(
    ("steps", "failures"), [([0, 5, 10, 15], 0), ([0, 0, 5, 5, 10], 0), ([0, 0, 0], 1), ([0, 5, 5, 5, 5], 2)]
)
def test_repeated_interruptions_that_gain_no_step_are_counted(tmp_path, steps, failures):
    for step in steps:
        write_json(tmp_path / f"checkpoints/step-{step}/complete.json", {})
        (tmp_path / "checkpoints/step-99").mkdir(exist_ok=True)  # a save that never ends is no progress
        recorder = StartRecorder(AttemptFolder(tmp_path, "x/1"))
        assert recorder.last_heartbeat() is None and recorder.begin()
        recorder.heartbeat(75)
    assert recorder.failures(expect_progress=True) == failures


def test_max_hours_counts_over_all_starts(pod):
    assert pod.run("exit(75)", "--max-hours=1") == 75
    record = pod.output / "logs/start-00001.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"seconds": 3599}))
    assert pod.run(WAIT, "--max-hours=1") == 2
    assert pod.ended["reason"] == "time"


def test_a_script_that_exits_zero_when_told_to_stop_is_not_finished(pod):
    process = pod.start(f"import signal; signal.signal(15, lambda *_: exit(0)); {WAIT}")
    pod.program()
    process.terminate()
    assert process.wait(60) == 75
    assert not (pod.output / "result.json").exists()


def test_a_killed_launcher_takes_its_program_along_and_blocks_nothing(pod):
    process = pod.start(WAIT)
    stat = Path(f"/proc/{pod.program()}/stat")
    process.send_signal(signal.SIGKILL)
    process.wait()
    eventually(lambda: not stat.exists() or ") Z" in stat.read_text())
    assert pod.run("pass") == 0
    assert "Waiting" not in pod.stderr


def test_a_second_start_is_refused_while_the_first_is_alive(pod):
    first = pod.start(WAIT, patch=HASTY)
    try:
        pod.program()
        assert pod.run("pass", TUNESTACK_BY_HAND="1") == 1
    finally:
        first.terminate()
    assert "another process is running x/1" in pod.stderr
    assert pod.starts == 1


def test_a_start_that_was_taken_for_dead_and_wakes_up_writes_nothing(pod):
    first = pod.start(WAIT, patch=HASTY)
    program = Path(f"/proc/{pod.program()}/stat")
    first.send_signal(signal.SIGSTOP)
    try:
        assert pod.run("exit(75)", patch=HASTY) == 75
        files = {path: path.read_bytes() for path in pod.output.rglob("*.json")}
    finally:
        first.send_signal(signal.SIGCONT)
    assert "a later start has taken over" in first.communicate(timeout=60)[1]
    assert first.returncode == 1
    eventually(lambda: not program.exists() or ") Z" in program.read_text())
    assert files == {path: path.read_bytes() for path in pod.output.rglob("*.json")}


def test_of_two_starts_that_find_the_folder_free_one_gets_it(tmp_path):
    recorders = [StartRecorder(AttemptFolder(tmp_path, "x/1")) for _ in range(2)]
    assert [recorder.last_heartbeat() for recorder in recorders] == [None, None]
    assert [recorder.begin() for recorder in recorders] == [True, False]


def test_a_record_caught_while_it_is_written_counts_as_alive(pod):
    assert pod.run("exit(75)") == 75
    (pod.output / "logs/start-00002.json").write_text('{"run": "x/1", "att')
    assert StartRecorder(AttemptFolder(pod.output, "x/1")).last_heartbeat()


def test_a_torn_result_does_not_count_unless_its_start_had_succeeded(pod):
    assert pod.run("pass") == 0
    (pod.output / "result.json").write_text('{"ru')
    assert (pod.run("pass"), pod.starts) == (2, 1) and "result.json: is cut off" in pod.stderr
    record = pod.output / "logs/start-00001.json"
    write_json(record, json.loads(record.read_text()) | {"exit_code": None})
    assert (pod.run("pass"), pod.starts) == (0, 2)
    assert json.loads((pod.output / "result.json").read_text()) == {"run": "x/1"}


@pytest.mark.parametrize(
    ("fault", "source", "code"),
    [
        ("ENOSPC", BREAK, 75),
        ("ENOTCONN", BREAK, 75),
        ("ENOTCONN", f"{BREAK}; exit(2)", 2),
    ],
)
def test_storage_that_fails_under_the_launcher_gives_an_exit_code(pod, fault, source, code):
    assert pod.run(source, patch=FAILING.format(fault)) == code
    assert "Traceback" not in pod.stderr
    assert pod.run("pass", patch=FAILING.format(fault)) == 1  # unrecorded, so the operator must count it
    assert "can't start x/1" in pod.stderr
    assert (pod.run("pass"), pod.starts) == (0, 2)
    assert "Waiting" not in pod.stderr


def test_a_rank_that_ran_out_of_memory_is_started_again_in_the_same_pod(pod):
    (pod.root / "sitecustomize.py").write_text(
        "import os, sys\n"
        "if sys.orig_argv[1:] == ['-m', 'trainer']:\n"
        "    told = [os.getenv(f'TUNESTACK_{name}', '0') for name in ('START', 'HALVINGS', 'RECOMPUTE')]\n"
        "    print(*told, flush=True)\n"
        "    os._exit(0 if told[2] == '1' else 77 if told[1] == '2' else 76)\n"
    )
    assert pod.run("", script=False, PYTHONPATH=str(pod.root)) == 0
    assert pod.stderr.splitlines() == ["1 0 0", "1 1 0", "1 2 0", "1 2 1"]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("thesis.tex", "", "holds something other than a run"),
        ("result.json", "{}", "holds something other than a run"),
        ("run.json", '{"name": "of another tool"}', "holds something other than a run"),
        ("run.json", '{"format": 1, "run": "x/2"}', "holds the run x/2"),
        ("run.json", '{"format": 99, "run": "x/1"}', "written by a newer tunestack"),
    ],
)
def test_a_folder_that_is_not_this_runs_is_left_untouched(pod, name, content, expected):
    pod.output.mkdir()
    (pod.output / name).write_text(content)
    assert pod.run("pass") == 2
    assert expected in pod.stderr
    assert [(path.name, path.read_text()) for path in pod.output.iterdir()] == [(name, content)]


def test_the_program_gets_secrets_the_driver_and_its_share_of_the_cores(pod, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (pod.root / "secrets/..data").mkdir(parents=True)
    (pod.root / "secrets/HF_TOKEN").write_text("hf_secret\n")
    given = {"TUNESTACK_SECRETS": str(pod.root / "secrets"), "TUNESTACK_GPUS": "1", "TUNESTACK_CPUS": "6.5"}
    assert pod.run("import json, os; json.dump(dict(os.environ), open('seen', 'w'))", **given) == 0
    seen = json.loads((pod.root / "seen").read_text())
    assert (seen["HF_TOKEN"], seen["OMP_NUM_THREADS"]) == ("hf_secret", "6")
    assert seen["LD_LIBRARY_PATH"].endswith("/usr/local/nvidia/lib64")


def test_the_other_nodes_wait_for_a_node_zero_that_starts_last(pod):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        master = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
        second = pod.start("pass", "--nodes=2", JOB_COMPLETION_INDEX="1", **master)
        listener.settimeout(200)
        listener.accept()[0].close()  # Its first try has come, and failed.
    assert pod.run("pass", "--nodes=2", JOB_COMPLETION_INDEX="0", **master) == 0
    assert (second.wait(200), pod.starts) == (0, 2)
    assert (pod.output / "result.json").exists()


def test_the_files_that_are_shipped_to_other_images_are_all_that_it_needs(tmp_path):
    for name, text in LAUNCHER.files().items():
        ast.parse(text if name.endswith(".py") else "", feature_version=(3, 10))
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    subprocess.run([sys.executable, "-I", "-S", tmp_path, "--help"], check=True, capture_output=True)


@pytest.mark.parametrize(("first", "awaited"), [(0, "node 1"), (1, "node 0")])
def test_a_pod_says_which_peer_it_waits_for_and_spends_no_hours_on_it(pod, first, awaited):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = {"JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{probe.getsockname()[1]}"}
    flags = ("--via=direct", "--nodes=2", "--max-hours=0.0002")  # which the wait outlasts
    patch = "import trainer.launch.pod as pod; pod.QUIET_SECONDS = 1"
    waiting = pod.start("pass", *flags, patch=patch, JAX_PROCESS_ID=str(first), **address)
    assert waiting.stderr.readline().startswith(f"Waiting for {awaited}: ")
    waiting.terminate()
    assert waiting.wait(60) == 75 and not list(pod.output.glob("logs/start-*"))

    both = [pod.start("pass", *flags[:2], JAX_PROCESS_ID=str(node), **address) for node in (first, 1 - first)]
    assert [each.wait(120) for each in both] == [0, 0] and (pod.output / "result.json").exists()
    assert json.loads((pod.output / "logs/start-00001.json").read_text())["waited"] > 0  # It is billed.


def test_a_start_records_the_price_and_the_node_that_it_is_given(pod):
    assert pod.run("exit(75)", "--via=direct", TUNESTACK_USD_PER_HOUR="1.5", TUNESTACK_NODE_NAME="a") == 75
    assert pod.run("pass", "--via=direct") == 0
    starts = RunRecord.at(pod.output).starts
    assert [(each.usd_per_hour, each.node) for each in starts] == [(1.5, "a"), (None, "")]
