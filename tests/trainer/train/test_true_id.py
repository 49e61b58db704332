"""A run trains on what its id was made from."""

import pytest

from tests.fixtures.rows import chat, json_lines
from tests.fixtures.training import start
from tests.fixtures.workspace import pod_specs
from trainer import variables

pytestmark = pytest.mark.slow

ROW = chat(
    "user: Describe thing 1.", "assistant: red green blue", "user: Describe thing 2.", "assistant: flat"
)


@pytest.fixture
def recipe(workspace, quick_model):
    rows = str(workspace.write("data/rows.jsonl", json_lines([ROW])))
    keys = {
        "model": str(quick_model),
        "data": {"train": rows},
        "train": {"max_steps": 3, "precision": "fp32"},
    }
    workspace.experiment(**keys, compute={"pool": "l4"})
    return keys | {"checkpoint": {"every_steps": 1, "keep": 3}}


def test_a_file_that_was_replaced_after_the_id_was_made_is_refused(workspace, recipe, tmp_path):
    ((container,),) = (spec["containers"] for spec in pod_specs(workspace.render()))
    digests = {
        entry["name"]: entry["value"] for entry in container["env"] if entry["name"] == variables.DIGESTS
    }
    run = start(tmp_path / "first", recipe, environment=digests).succeeded()
    assert "rows.jsonl: 1 row" in run.output
    workspace.write("data/rows.jsonl", json_lines([ROW, ROW]))
    said = start(tmp_path / "second", recipe, environment=digests).refused()
    assert "rows.jsonl' has changed since the run's id was made" in said


def test_grpo_samples_from_each_rows_own_template_arguments(quick_model, tmp_path):
    (tmp_path / "rewards.py").write_text("def none(completions, **_): return [0] * len(completions)")
    row = chat("user: Describe thing 1.")
    (tmp_path / "rows.jsonl").write_text(json_lines([row, row | {"chat_template_kwargs": {"times": 7}}]))
    template = (
        "{{ eos_token * times | default(0) }}{% for m in messages %}{{ m.content ~ eos_token }}{% endfor %}"
    )
    recipe = {
        "model": str(quick_model),
        "task": "grpo",
        "rewards": [f"{tmp_path}/rewards.py:none"],
        "data": {"train": str(tmp_path / "rows.jsonl"), "chat_template": template},
        "train": {"global_batch_size": 1, "shuffle": False, "precision": "fp32"},
        "trl": {"num_generations": 2, "max_completion_length": 1},
    }
    run = start(tmp_path / "run", recipe).succeeded()
    plain, longer = run.column("tokens")
    assert longer - plain == 2 * 7 and "model_init_kwargs" not in run.output
