import json

import pytest
import yaml

from tests.fixtures.configs import LLAMA_8B
from tests.fixtures.workspace import ROOT, Folder

pytestmark = pytest.mark.slow


def test_check_lists_the_runs_and_its_warnings(workspace):
    workspace.experiment(
        environments=["dev"], compute={"pool": "l4", "kind": "mpijob"}, train={"epochs": 250}
    )
    report = json.loads(workspace.tunestack("check", "--json").stdout)
    (run,) = report["runs"]
    assert (run["run"], run["kind"], run["processes_per_node"]) == (workspace.load().id, "mpijob", 2)
    assert any("250 epochs" in warning["message"] for warning in report["warnings"])


@pytest.mark.parametrize("environments", [[], ["dev"]], ids=["local only", "unknown model"])
def test_check_finds_a_broken_row_of_a_run_that_gets_no_forecast(workspace, tunestack, environments):
    workspace.write("data/rows.jsonl", '{"text": "a"}\n{"q": 1}\n')
    workspace.experiment(environments=environments, compute={"pool": "l4"}, sweep={"train.seed": [1, 2]})
    (error,) = json.loads(tunestack("check", "--offline", "--json", code=2).out)["errors"]
    assert (error["file"], error["line"]) == ("data/rows.jsonl", 2)


def test_the_examples_pass_check():
    assert "demo/" in Folder(ROOT).tunestack("check").stdout


@pytest.mark.parametrize("command", [["check"], ["render", "x", "--env", "dev"], ["run", "x"], ["data", "x"]])
def test_bad_input_exits_two_without_a_traceback_and_writes_nothing(workspace, command):
    workspace.experiment(modle="x", train={"epochs": "x"}, compute={"pool": "l4"})
    before = sorted(workspace.root.rglob("*"))
    done = workspace.tunestack(*command, code=2)
    assert [line.split(": ")[2] for line in done.stderr.splitlines()] == ["train.epochs", "modle"]
    assert (done.stdout, sorted(workspace.root.rglob("*"))) == ("", before)


def test_render_prints_the_manifests_and_quotes_what_kubernetes_would_take_for_a_number(workspace):
    workspace.experiment(compute={"pool": "l4"}, env_vars={"A": "1e-4", "B": "y", "C": "two\nlines "})
    printed = workspace.tunestack("render", "x", "--env", "dev", "--set", "compute.nodes=2").stdout
    assert list(yaml.safe_load_all(printed)) == workspace.render("compute.nodes=2")
    assert "value: '1e-4'" in printed and "value: 'y'" in printed


@pytest.mark.parametrize("command", ["--help", "render x --env dev"])
def test_a_quick_command_imports_neither_torch_nor_cdktf(workspace, command):
    workspace.experiment(compute={"pool": "l4"})
    timings = workspace.tunestack(*command.split(), PYTHONPROFILEIMPORTTIME="1").stderr
    imported = {line.rpartition("|")[2].strip() for line in timings.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "transformers", "cdktf", "jsii"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"lora": {"targets": ["all-linear", "embed_tokens"]}}, "all-linear can't be combined"),
        ({"lora": {"targets": ["lm_head"]}}, "the output layer, lm_head, can't be adapted"),
        (
            {"lora": {"targets": ["self_attn.q_proj", "qproj"]}},
            "no layer 'qproj' to adapt; did you mean 'q_proj'",
        ),
        ({"data": {"train": "data/rows.jsonl", "columns": {"system": "Be kind"}}}, "takes a column's name"),
    ],
)
def test_check_finds_what_run_would_refuse(workspace, tunestack, keys, message):
    workspace.write("model/config.json", json.dumps(LLAMA_8B))
    workspace.experiment(model="model", **keys)
    (error,) = json.loads(tunestack("check", "--offline", "--json", code=2).out)["errors"]
    assert message in error["message"]


def test_check_warns_of_held_out_rows_that_are_trained_on(workspace, tunestack):
    workspace.write("data/held.csv", "prompt,completion\nSay hello.,Hello.\nSay bye.,Bye.\n")
    workspace.experiment(data={"train": "data/rows.jsonl", "eval": "data/held.csv"})
    (warning,) = json.loads(tunestack("check", "--offline", "--json").out)["warnings"]
    assert warning["message"].startswith("1 of 2 held-out rows are also trained on")
