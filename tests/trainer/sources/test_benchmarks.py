"""Which of lm-eval's tasks `eval.benchmarks` names, and those that are refused."""

import os
from pathlib import Path

import pytest

from tests.fixtures.benchmarks import CHOICE, write_tasks
from trainer.errors import BadInput
from trainer.sources import benchmarks
from trainer.spec import Eval

pytestmark = pytest.mark.slow


@pytest.fixture
def find(monkeypatch, tmp_path):
    monkeypatch.setattr("os.environ", dict(os.environ))
    monkeypatch.chdir(tmp_path)

    def limits(*entries, rows=500, **tasks):
        write_tasks(tmp_path / "own", **tasks)
        found = benchmarks.find_benchmarks(Eval(benchmarks=entries, benchmark_rows=rows), Path)
        return {each.name: each.limit for each in found}

    return limits


def test_the_tasks_of_a_group_or_a_tag_share_its_rows(find):
    group = {"group": "mixed", "task": ["held", {"task": "piqa", "num_fewshot": 5}]}
    found = find("ai2_arc", "gsm8k", "./own", mixed=group, held=CHOICE, alone=CHOICE)
    assert found == {"ai2_arc": 250, "gsm8k": 500, "alone": 500, "mixed": 250}
    with pytest.raises(BadInput, match=r"eval\.benchmark_rows: must be at least 2"):
        find("ai2_arc", rows=1)


@pytest.mark.parametrize(
    ("entries", "tasks", "message"),
    [
        (["helaswag"], {}, "lm-eval has no task 'helaswag'; did you mean 'hellaswag'"),
        (["own"], {}, r"has no task 'own'; .* A folder is written as \./own"),
        (["humaneval"], {}, "'humaneval' would run the model's answers as code"),
        (["./own"], {"a": {"group": "a", "task": ["mbpp"]}}, "'a' would run the model's answers as code"),
        (["./own"], {"a": CHOICE | {"doc_to_image": "image"}}, "'a' has images or audio"),
        (["./own"], {"a": {"group": "a", "task": ["piqqa"]}}, "lm-eval has no task 'piqqa'"),
        (["./own"], {"a": {"group": "a", "task": ["a"]}}, "hold each other"),
        (["ai2_arc", "arc_easy"], {}, "names the task 'arc_easy' twice"),
        (["./own"], {}, "has no .yaml file"),
        (["./own/rows.jsonl"], {}, "is a file; name the folder"),
        (["./own"], {"a": CHOICE, "b": "task: [b"}, "'./own/b.yaml' isn't YAML"),
        (["./own"], {"a": CHOICE, "b": {"include": "absent"}}, "lm-eval can't read './own/b.yaml'"),
        (
            ["./own"],
            {"a": CHOICE | {"dataset_kwargs": {"data_files": "own/rows.jsonl"}}},
            "reads 'own/rows.jsonl', which isn't there; its paths start at './own'",
        ),
    ],
)
def test_what_cannot_be_run_is_refused(find, entries, tasks, message):
    with pytest.raises(BadInput, match=rf"eval\.benchmarks: .*{message}"):
        find(*entries, **tasks)


def test_finding_a_task_runs_none_of_its_code(find, tmp_path):
    (write_tasks(tmp_path / "own") / "trap.py").write_text("raise SystemExit")
    assert find("./own", a="task: a\ndoc_to_text: !function trap.text") == {"a": 500}


def test_without_lm_eval_the_extra_is_named(find, monkeypatch):
    monkeypatch.setattr(benchmarks, "find_spec", lambda _: None)
    with pytest.raises(BadInput, match=r"needs lm-eval; .* tunestack\[train,benchmarks\]"):
        find("piqa")
