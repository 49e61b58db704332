"""`eval.benchmarks` in real runs, against lm-eval's own command."""

import json
import os
import shutil
import subprocess
import sys
from functools import partial

import pytest
import torch

from tests.fixtures import benchmarks
from tests.fixtures.benchmarks import CHOICE, TEXT, WRITING, write_tasks
from tests.fixtures.scoring import no_room_to_gather
from tests.fixtures.training import WORDS, as_if_killed, start, write_rows
from trainer.runs import schema

pytestmark = pytest.mark.slow

LIMIT = 20
GROUP = {"group": "both", "task": ["first", "second"], "aggregate_metric_list": [{"metric": "acc"}]}
SECOND = CHOICE | {"doc_to_text": "So {{question}}"}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    keys = {
        "choice": CHOICE,
        "writing": WRITING,
        "text": TEXT,
        "both": GROUP,
        "first": CHOICE,
        "second": SECOND,
    }
    return write_tasks(tmp_path_factory.mktemp("tasks"), **keys)


@pytest.fixture(scope="module")
def start_with(quick_model, tasks, tmp_path_factory):
    """The model learns to say one word, and so forgets how to continue any text."""
    folder = tmp_path_factory.mktemp("data")
    rows = [{"question": f"Name colour {row}.", "answer": WORDS[0]} for row in range(9)]
    recipe = {
        "model": str(quick_model),
        "data": {
            "train": write_rows(folder / "rows.jsonl", rows[:2]),
            "eval": write_rows(folder / "held.jsonl", rows[2:]),
        },
        "method": "full",
        "train": {"max_steps": 12, "global_batch_size": 2, "learning_rate": 2e-2, "precision": "fp32"},
        "eval": {
            **{"scores": ["exact_match"], "max_new_tokens": 8, "every_steps": 12},
            **{"benchmarks": [str(tasks)], "benchmark_rows": LIMIT},
        },
        "checkpoint": {"every_steps": 11},
    }
    cache = {"HF_DATASETS_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1"}
    return lambda run, ranks=1, **keys: start(run, recipe, ranks, cache, **keys)


@pytest.fixture(scope="module")
def benchmarked(start_with, tmp_path_factory):
    return start_with(tmp_path_factory.mktemp("benchmarked") / "run").succeeded()


def figures(run, when):
    found = run.json("result.json")["benchmarks"]
    return {f"{name} {key}": each[when] for name in found for key, each in found[name]["figures"].items()}


def test_a_drop_makes_a_run_worse_that_has_learnt_its_task(benchmarked, tasks, tunestack, tmp_path):
    result = benchmarked.json("result.json")
    assert not schema.misfit(result, schema.RESULT) and not list(tasks.rglob("*.pyc"))
    assert {name: each["test"]["rows"] for name, each in result["benchmarks"].items()} == dict.fromkeys(
        ("both", "choice", "text", "writing"), LIMIT
    )
    verdict = result["verdict"]
    assert (verdict["outcome"], verdict["by"]) == ("worse", "text") and "overwritten" in verdict["cause"]
    assert "though exact_match rose from 0.0000 to 1.0000" in verdict["evidence"]
    assert "benchmark: text word_perplexity rose from " in benchmarked.output
    assert "requests: " not in benchmarked.output and "already-initialized" not in benchmarked.output
    card = (benchmarked.folder / "model/README.md").read_text()
    assert "| `text` | `word_perplexity` | " in card and str(tasks) not in card
    tunestack("report", benchmarked.folder, "--output", tmp_path / "report.html")
    assert "<td>text</td><td>word_perplexity</td>" in (tmp_path / "report.html").read_text()


def test_the_verdict_stays_when_the_run_is_scored_again(benchmarked, tunestack, tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", dict(os.environ))
    folder = shutil.copytree(benchmarked.folder, tmp_path / "run")
    assert "verdict: worse than its start: text " in tunestack("score", folder, "--score", "contains").out
    result = json.loads((folder / "result.json").read_text())
    assert (list(result["scores"]), result["verdict"]["outcome"]) == (["contains"], "worse")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (CHOICE | {"test_split": "absent"}, "lm-eval can't run 'mine': KeyError: 'absent'"),
        (CHOICE | {"metric_list": [{"metric": "f1"}]}, "no metric of mine is a mean over rows"),
    ],
)
@pytest.mark.models
def test_one_that_cannot_work_is_named_before_the_weights_are_loaded(start_with, tmp_path, keys, message):
    settings = {"benchmarks": [str(write_tasks(tmp_path / "tasks", mine=keys))]}
    assert message in start_with(tmp_path / "run", eval=settings).refused()
    assert not (tmp_path / "run/run.json").exists()


def test_weights_that_stay_sharded_are_refused_before_they_are_loaded(start_with, tmp_path):
    run = start_with(tmp_path / "run", 2, compute={"sharding": "zero3"}, fault=no_room_to_gather)
    assert "eval.benchmarks: run on one device, and none has room" in run.refused()
    assert not (run.folder / "run.json").exists()


# Runs lm-eval's command once for each set of arguments. Imports, and the index of its own tasks, are slow.
COMMANDS = """
import functools, json, runpy, sys
from lm_eval.tasks import TaskManager
TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["lm_eval", *arguments]
    runpy.run_module("lm_eval", run_name="__main__")
"""


@pytest.mark.models
def test_the_figures_are_those_of_lm_evals_own_command(benchmarked, start_with, quick_model, tasks, tmp_path):
    adapted = start_with(tmp_path / "run", 2, method="lora", compute={"sharding": "fsdp"}).succeeded()
    models = {
        "start": f"pretrained={quick_model}",
        "full": f"pretrained={benchmarked.folder}/model",
        "adapter": f"pretrained={quick_model},peft={adapted.folder}/model",
    }
    commands = [
        [
            *("--model_args", f"{model},dtype=float32", "--device", "cpu", "--limit", str(limit)),
            *("--include_path", str(tasks), "--tasks", names, "--output_path", str(tmp_path / name)),
        ]
        for name, model in models.items()
        for names, limit in (("choice,writing,text", LIMIT), ("both", LIMIT // 2))
    ]
    variables = os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
    subprocess.run(
        [sys.executable, "-B", "-c", COMMANDS, json.dumps(commands)], cwd=tasks, env=variables, check=True
    )
    expected = {}
    for name in models:
        expected[name] = {
            f"{task} {key}": value
            for file in (tmp_path / name).rglob("results_*.json")
            for task, own in json.loads(file.read_text())["results"].items()
            for key, value in own.items()
            if "," in key and "stderr" not in key and task not in GROUP["task"]
        }
    assert len({each["writing characters,none"] for each in expected.values()}) == 3
    for run, name in (benchmarked, "full"), (adapted, "adapter"):
        for when, theirs in ("before", expected["start"]), ("after", expected[name]):
            assert figures(run, when) == pytest.approx(theirs, rel=1e-4), (name, when)


@pytest.mark.models
def test_a_signal_in_the_second_pass_loses_neither_the_model_nor_the_first(benchmarked, start_with, tmp_path):
    fault, sharded = benchmarks.last_rank_is_signalled_in_second_pass, {"sharding": "zero3"}
    run = start_with(tmp_path / "run", 2, compute=sharded, fault=fault).wait()
    assert run.codes == [75, 75] and "stopped after step 12" in run.output and run.weights
    run = start_with(run.folder, 2, compute=sharded).succeeded()
    assert "resuming after step 12" in run.output and "benchmark text before" not in run.output
    assert figures(run, "before") == pytest.approx(figures(benchmarked, "before"), rel=1e-4)
    assert figures(run, "after") == pytest.approx(figures(benchmarked, "after"), rel=0.02)


@pytest.mark.models
def test_a_failure_in_the_second_pass_keeps_the_model_and_withholds_the_verdict(
    benchmarked, start_with, tmp_path
):
    fault = partial(benchmarks.in_second_pass, benchmarks.run_out_of_memory)
    run = start_with(as_if_killed(benchmarked, tmp_path / "run", 11), fault=fault).succeeded()
    result = run.json("result.json")
    assert (
        "going on with half as many" in run.output and "out of memory" in result["benchmark_errors"]["text"]
    )
    assert result["verdict"]["outcome"] == "not measured"
    torch.testing.assert_close(run.weights, benchmarked.weights)


@pytest.mark.models
def test_they_change_nothing_in_training_and_can_be_added_to_a_run_that_has_begun(
    benchmarked, start_with, tmp_path
):
    plain = start_with(tmp_path / "plain", eval={"benchmarks": [], "benchmark_rows": 500}).succeeded()
    torch.testing.assert_close(plain.weights, benchmarked.weights, atol=0, rtol=0)
    for name in "tokenizer.json", "config.json", "generation_config.json":
        assert plain.json(f"model/{name}") == benchmarked.json(f"model/{name}")
    folder = as_if_killed(plain, tmp_path / "run", 11)
    stale = benchmarked.json("benchmarks.json")
    stale["text"]["fingerprint"], stale["text"]["before"]["text"]["values"] = "of other weights", [0] * LIMIT
    (folder / "benchmarks.json").write_text(json.dumps({"text": stale["text"]}))
    run = start_with(folder).succeeded()
    assert run.json("result.json")["benchmarks"] == benchmarked.json("result.json")["benchmarks"]
