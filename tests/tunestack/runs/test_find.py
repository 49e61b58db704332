"""What RUN stands for, and what is said when a run, the cluster or the bucket can't be had."""

import json

import pytest

from stacks.cloud import google_api
from tests.fixtures.run_folders import run_files, save
from tunestack.local.rehearsal import free_ports

OLD = "x/0123456789"


@pytest.fixture
def current(workspace):
    """The experiment x has a current run and an older one, and a sweep was written to out/."""
    workspace.experiment()
    workspace.experiment("unrun")
    run = workspace.load().id
    for id in run, OLD:
        save(workspace.root / "runs" / id, run_files(id))
    for hash in "a", "b":
        save(workspace.root / "out" / hash, run_files(f"y/{hash}"))
    return run


def test_each_form_of_a_name(current, tunestack, tmp_path):
    def found(*names):
        return sorted(each["run"] for each in json.loads(tunestack("status", *names, "--json").out))

    for name in "x", "experiments/x.yaml", current, f"runs/{current}/", tmp_path / "runs" / current:
        assert found(name) == [current]
    assert found(OLD) == [OLD]
    assert found() == found("runs/x") == found("x", OLD, current, f"runs/{OLD}") == sorted([current, OLD])
    assert found("out") == ["y/a", "y/b"]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unrn", "there is no run 'unrn' on this machine; did you mean 'unrun'?"),
        ("unrun", "`tunestack run` it first"),
        ("x/012", OLD),
        ("data", "there is no run 'data'"),
        ("data/rows.jsonl", "there is no run 'data/rows.jsonl'"),
        ("", "there is no run ''"),
        ("n" * 300, "there is no run"),
        ("out", "has 2 runs; name one: y/a, y/b"),
    ],
)
def test_an_unknown_or_ambiguous_run_gets_one_line(current, tunestack, name, message):
    [line] = tunestack("logs", name, code=2).err.splitlines()
    assert message in line


def test_a_sweeps_runs_are_told_apart_by_their_values(workspace, tunestack):
    workspace.experiment(sweep={"train.seed": [1, 2]})
    run = workspace.load("sweep={}", "train.seed=2").id
    save(workspace.root / "runs" / run, run_files(run))
    assert [line.split()[-1] for line in tunestack("status", "x").out.splitlines()] == [
        "SWEEP",
        "train.seed=2",
    ]


def test_an_edited_experiment_points_to_its_earlier_runs(current, workspace, tunestack):
    workspace.experiment(train={"seed": 1})
    error = tunestack("status", "x", code=2).err
    assert "with its present settings" in error and current in error


def test_files_that_were_cut_off_or_written_by_a_script_are_read_as_far_as_they_go(tunestack, tmp_path):
    metrics = '{"step": 3, "loss": 2}\n[1]\n{"step": "four"}\n{"step": NaN}\n{"step": 5, "lo'
    damaged = {"run.json": '{"form', "result.json": "", "logs/start-00002.json": "", "metrics.jsonl": metrics}
    save(tmp_path / "run", run_files("x/1") | damaged)
    assert tunestack("status", "run").out.split()[7:] == [
        "x/1",
        "interrupted",
        "3/?",
        "2.0000",
        "-",
        "-",
        "0",
    ]


def test_a_folder_of_a_later_format_is_refused_and_an_earlier_one_opens(tunestack, tmp_path, monkeypatch):
    save(tmp_path / "run", {"run.json": '{"format": 3, "run": "x/1"}'})
    assert "written by a newer tunestack" in tunestack("status", "run", code=2).err
    monkeypatch.setattr("trainer.runs.folder.FORMAT", 4)
    assert "x/1" in tunestack("status", "run").out


def test_a_run_that_is_not_here_gets_advice_that_the_command_can_take(current, tunestack):
    assert "with --env" in tunestack("status", "unrun", code=2).err
    assert "`tunestack fetch` it" in tunestack("merge", "unrun", code=2).err


@pytest.mark.slow
def test_a_deployed_run_keeps_its_name_after_the_file_is_edited(gke):
    gke.deploy(kind="jobset")
    gke.workspace.experiment(environments=[gke.name], compute={"pool": "cpu"}, train={"seed": 1})
    states = {each["run"]: each["state"] for each in json.loads(gke.tunestack("status", "x", "--json").out)}
    assert states == {gke.run: "waiting", gke.workspace.load().id: "not deployed"}


@pytest.mark.slow
@pytest.mark.parametrize("command", ["status", "logs", "stop"])
@pytest.mark.parametrize(
    ("fault", "code", "message"),
    [
        ("port", 1, "can't reach the cluster"),
        ("token", 1, "check your credentials"),
        ("file", 2, "set KUBECONFIG"),
    ],
)
def test_a_cluster_that_cant_be_had_gets_one_line(
    existing, monkeypatch, tmp_path, command, fault, code, message
):
    existing.experiment()
    cluster = existing.controllers.cluster
    old, new = (
        (cluster.token, "expired") if fault == "token" else (f":{cluster.port}", f":{free_ports(1)[0]}")
    )
    if fault != "file":
        (tmp_path / "kubeconfig").write_text(cluster.kubeconfig.read_text().replace(old, new))
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    [line] = existing.tunestack(command, "x", code=code).err.splitlines()
    assert message in line


@pytest.mark.slow
def test_a_bucket_that_cant_be_had_gets_one_line(gke, monkeypatch, tmp_path):
    gke.experiment()
    monkeypatch.setenv("GOOGLE_STORAGE_CUSTOM_ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}/storage/v1/")
    [line] = gke.tunestack("fetch", "x", code=1).err.splitlines()
    assert line.endswith("; check the network")

    monkeypatch.delenv("GOOGLE_OAUTH_ACCESS_TOKEN")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "missing.json"))
    google_api.credentials.cache_clear()
    for command in "status", "fetch":
        [line] = gke.tunestack(command, "x", code=2).err.splitlines()
        assert "gcloud auth application-default login" in line
