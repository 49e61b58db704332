import pytest

from stacks.workspace import Workspace
from trainer.errors import BadInput


@pytest.mark.parametrize(
    "override",
    [
        "model=org/other",
        "method=full",
        "lora.rank=8",
        "train.learning_rate=1e-4",
        "train.seed=1",
        "train.learning_rate=2e-4",
        "train.epochs=1",
        "train.global_batch_size=16",
        "train.max_length=1024",
        "data.eval_fraction=0.1",
        "trl.weight_decay=0.1",
        "compute.runtime=deepspeed",
    ],
)
def test_a_key_that_decides_the_result_starts_a_new_run(workspace, override):
    workspace.experiment()
    assert workspace.load(override).id != workspace.load().id


@pytest.mark.parametrize(
    "override",
    [
        "compute={nodes: 2, kind: mpijob, sharding: zero3, max_hours: 1, attempt: 2}",
        "checkpoint.every_steps=5",
        "env_vars.A=b",
        "environments=[dev]",
        "lora={rank: 16, alpha: 32.0}",
        "train={seed: 0, schedule: cosine, epochs: null}",
        "data.train=[data/rows.jsonl]",
    ],
)
def test_any_other_key_or_a_default_written_out_continues_the_run(workspace, override):
    workspace.experiment()
    assert workspace.load(override).id == workspace.load().id


def test_local_files_count_by_content(workspace):
    workspace.experiment()
    first = workspace.load().id
    workspace.write("data/copy.jsonl", (workspace.root / "data/rows.jsonl").read_text())
    assert workspace.load("data.train=data/copy.jsonl").id == first
    workspace.write("data/rows.jsonl", '{"text": "other"}\n')
    assert workspace.load().id != first


def test_a_folder_counts_by_its_files_less_the_hidden_ones(workspace):
    workspace.experiment(data={"train": "data"})
    first = workspace.load().id
    workspace.write("data/.DS_Store", "x")
    assert workspace.load().id == first
    workspace.write("data/more/rows.jsonl", "{}")
    assert workspace.load().id != first


def test_a_script_counts_with_its_arguments_and_its_image(workspace):
    workspace.script("print(1)")
    ids = {workspace.load(*sets).id for sets in ((), ("args=[a]",), ("image=python:3",))}
    workspace.script("print(2)")
    assert len(ids | {workspace.load().id}) == 4


def test_a_reward_counts_by_its_file_and_its_function(workspace):
    workspace.write("rewards.py", "def a(**_): ...\ndef b(**_): ...\n")
    workspace.experiment(task="grpo", rewards=["rewards.py:a"])
    ids = {workspace.load().id, workspace.load("rewards=[rewards.py:b]").id}
    workspace.write("rewards.py", "def a(**_): return 1\n")
    assert len(ids | {workspace.load().id}) == 3


def sweep_ids(workspace, sweep):
    workspace.experiment(sweep=sweep)
    return [run.id for run in Workspace(workspace.root).experiment("x")]


def test_adding_a_value_to_a_sweep_leaves_the_other_runs_alone(workspace):
    four = sweep_ids(workspace, {"train.learning_rate": ["1e-4", "3e-4"], "lora.rank": [4, 8]})
    six = sweep_ids(workspace, {"lora.rank": [2, 4, 8], "train.learning_rate": ["1e-4", "3e-4"]})
    assert (len(set(four)), len(set(six))) == (4, 6)
    assert set(four) < set(six)
    assert workspace.load("lora.rank=4", "train.learning_rate=1e-4").id == four[0]


@pytest.mark.parametrize(
    ("sweep", "expected"),
    [
        ({"compute.nodes": [1, 2]}, "sweep.compute.nodes: doesn't change the result"),
        ({"train.seed": []}, "has no values"),
        ({"train.seed": [1, "x"]}, "sweep.train.seed: must be a whole number"),
        ({"train.sead": [1, 2]}, "did you mean 'seed'?"),
        ({"train.learning_rate": ["1e-4", 0.0001]}, "=1e-4 and train.learning_rate=0.0001 are one run"),
        ({"trl.run_name": ["a", "b"]}, "are one run: the values are equal, or don't change the result"),
        ({"train.seed": list(range(65))}, "makes 65 runs, and the limit is 64"),
        ({"data.train": ["data/rows.jsonl", "gone.jsonl"]}, "'gone.jsonl' doesn't exist"),
    ],
)
def test_a_faulty_sweep_is_refused(workspace, sweep, expected):
    workspace.experiment(sweep=sweep)
    (problem,) = workspace.problems()
    assert expected in problem


HELD_OUT, OWN = "data.eval_fraction=0.5", "eval.scores=[number, scores.py:mine]"


def test_scores_alone_continue_the_run(workspace):
    workspace.experiment()
    workspace.write("scores.py", "def mine(**_): ...\n")
    assert (
        workspace.load(HELD_OUT, OWN, "eval.max_rows=5", "eval.every_steps=2").id
        == workspace.load(HELD_OUT).id
    )


@pytest.mark.parametrize(
    ("chooses", "change", "counts"),
    [
        ("eval.best=loss", "eval.best=null", True),
        ("eval.best=loss", "eval.every_steps=2", True),
        ("eval.best=loss", "eval.patience=2", True),
        ("eval.best=loss", "eval.max_rows=5", False),
        ("eval.patience=1", "eval.patience=2", True),
        ("eval.patience=1", "eval.every_steps=2", True),
        ("eval.patience=1", "eval.scores=[json]", False),
        ("eval.best=mine", "eval.max_rows=5", True),
        ("eval.best=mine", "eval.max_new_tokens=5", True),
        ("eval.best=mine", "eval.best=number", True),
        ("eval.best=mine", "eval={best: 'scores.py:mine', scores: [json]}", False),
    ],
)
def test_what_decides_the_kept_step_counts_in_the_id(workspace, chooses, change, counts):
    workspace.experiment()
    workspace.write("scores.py", "def mine(**_): ...\n")
    first = workspace.load(HELD_OUT, OWN, chooses).id
    assert (workspace.load(HELD_OUT, OWN, chooses, change).id != first) == counts


@pytest.mark.parametrize(("best", "counts"), [("mine", True), ("number", False)])
def test_only_the_deciding_scores_code_counts_with_its_neighbours(workspace, best, counts):
    workspace.experiment()
    workspace.write("scores.py", "from rules import mine\n")
    ids = set()
    for body in "1", "2":
        workspace.write("rules.py", f"def mine(**_): return {body}\n")
        ids.add(workspace.load(HELD_OUT, OWN, f"eval.best={best}").id)
    assert (len(ids) == 2) == counts


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([HELD_OUT, "eval.scores=[exact-match]"], "did you mean 'exact_match'"),
        ([HELD_OUT, "eval.best=acuracy"], "there is no score 'acuracy'"),
        ([HELD_OUT, "eval.best=reward"], "use loss or a score"),
        ([HELD_OUT, "eval.scores=[json, a.py:json]"], "two scores are named 'json'"),
        ([HELD_OUT, "eval.scores=[a.py:after]"], "can't be named 'after'"),
        ([HELD_OUT, "eval.scores=[absent.py:mine]"], "'absent.py' doesn't exist"),
        ([HELD_OUT, "eval.max_rows=5"], "has no effect without eval.scores"),
        (["eval.scores=[json]"], "there is nothing to evaluate"),
        (["eval.patience=2"], "there is nothing to evaluate"),
        (["data.system=Hi", "data.chat_template=none"], "system needs a chat template"),
    ],
)
def test_settings_of_the_evaluation_that_cannot_work_are_refused(workspace, overrides, message):
    workspace.experiment()
    with pytest.raises(BadInput, match=message):
        workspace.load(*overrides)
