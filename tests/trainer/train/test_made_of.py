"""A run knows its model, its base and its remote data, and whatever uses it refuses others."""

import json
import os
import shutil
import signal
from unittest.mock import Mock

import pytest
from safetensors.torch import load_file, save_file

from tests.fixtures.hub import hub_file
from tests.fixtures.training import WORDS, as_if_killed, assert_same_run, start, write_rows
from trainer import variables
from trainer.errors import BadInput
from trainer.launch.finished import require_current
from trainer.runs.folder import RunFolder, read_json, write_json
from trainer.sources import remote_inputs
from trainer.spec import Recipe

pytestmark = pytest.mark.slow

RECIPE = {
    "model": "nfs://base",
    "data": {"train": "nfs://train.jsonl", "eval": "nfs://eval.jsonl"},
    "train": {"max_steps": 3, "learning_rate": 5e-3, "precision": "fp32"},
    "eval": {"scores": ["rouge_l"], "max_new_tokens": 2},
    "checkpoint": {"every_steps": 2},
}
COMMANDS = {
    "chat": ["--prompt", "Hello", "--max-new-tokens", "1"],
    "merge": [],
    "export": [],
    "score": [],
    "push": ["someone/model"],
}
ADAPTER = "model/adapter_model.safetensors"


def rows(numbers, shift=0):
    return [{"question": f"Describe thing {n}.", "answer": WORDS[(n + shift) % 2]} for n in numbers]


def mounts(root):
    names = "base", "train.jsonl", "eval.jsonl"
    return {variables.PATHS: json.dumps({f"nfs://{name}": str(root / "nfs" / name) for name in names})}


@pytest.fixture(scope="module")
def trained(quick_model, tmp_path_factory):
    root = tmp_path_factory.mktemp("workspace")
    shutil.copytree(quick_model, root / "nfs/base")
    write_rows(root / "nfs/train.jsonl", rows(range(4)))
    write_rows(root / "nfs/eval.jsonl", rows(range(4, 6)))
    return start(root / "run", RECIPE, environment=mounts(root)).succeeded()


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    """A copy of the workspace, whose adapter has been told where its base is now."""
    monkeypatch.setattr("os.environ", os.environ | mounts(tmp_path) | {variables.RECIPE: json.dumps(RECIPE)})
    for name in "nfs", "run":
        shutil.copytree(trained.folder.with_name(name), tmp_path / name, copy_function=shutil.copyfile)
    edit(tmp_path / "run/model/adapter_config.json", base_model_name_or_path=str(tmp_path / "nfs/base"))
    return tmp_path / "run"


def edit(file, **keys):
    write_json(file, read_json(file) | keys)


def swap_base(run):
    """Another fine-tune of it, which differs in one projection."""
    file, name = run.parent / "nfs/base/model.safetensors", "model.layers.1.self_attn.v_proj.weight"
    weights = {key: value.clone() for key, value in load_file(file).items()}
    save_file(weights | {name: weights[name] * 1.01}, file, {"format": "pt"})


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def started_again(run):
    require_current(RunFolder(run, "x/1"), dict(os.environ))


def halve(file, rest=b""):
    content = file.read_bytes()
    file.write_bytes(content[: len(content) // 2] + rest * (len(content) - len(content) // 2))


def test_a_copy_with_an_edited_card_and_a_stray_file_is_still_the_run(run, tunestack):
    (run / "model/README.md").write_text("---\nlicense: mit\n---\n# Mine\n")
    (run / "model/notes.txt").touch()
    for command in "score", "merge", "chat":
        tunestack(command, run, *COMMANDS[command])
    tunestack("chat", run, "--base", *COMMANDS["chat"])
    started_again(run)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-2"]


def test_score_brings_the_verdict_up_to_date_in_both_cards(run, tunestack):
    tunestack("merge", run)
    tunestack("score", run, "--score", "contains")
    assert read_json(run / "result.json")["verdict"]["by"] == "contains"
    for folder in "model", "merged":
        results = (run / folder / "README.md").read_text().partition("## Use")[0]
        assert "no better than its start:** `contains` stayed" in results and "rouge_l" not in results


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model", shutil.rmtree),
        (ADAPTER, lambda file: halve(file, b"\0")),
        ("model/chat_template.jinja", os.remove),
        ("model/adapter_config.json", lambda file: edit(file, lora_alpha=1)),
        ("model/chat_template.json", lambda file: file.write_text("{}")),
        ("result.json", lambda file: edit(file, best=3)),
        ("result.json", halve),
        ("run.json", lambda file: edit(file, precision=16)),
        ("run.json", lambda file: edit(file, recipe="sft")),
        ("run.json", halve),
    ],
)
def test_damage_is_refused_by_the_files_name(run, tunestack, name, damage):
    damage(run / name)
    before = contents(run)
    for command, options in COMMANDS.items():
        assert f"run/{name}: " in tunestack(command, run, *options, code=2).err
    with pytest.raises(BadInput, match=f"run/{name}: "):
        started_again(run)
    assert contents(run) == before


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model/README.md", lambda file: file.write_text("---\ntags: [one\n---\n")),
        ("model/README.md", lambda file: file.write_text("---\n- a list\n---\n")),
        ("model/README.md", lambda file: file.write_text("Größe", "utf-16")),
        ("rows/questions.json", halve),
        ("run.json", lambda file: edit(file, recipe=RECIPE | {"train": {"epochs": "many"}})),
    ],
)
def test_score_refuses_damage_to_what_it_reads_before_it_writes(run, tunestack, name, damage):
    damage(run / name)
    before = contents(run)
    assert f"run/{name}: " in tunestack("score", run, code=2).err
    assert contents(run) == before


@pytest.mark.parametrize("lost", ["model", ADAPTER, "model/chat_template.jinja"])
def test_a_folder_without_checksums_opens_until_it_loses_a_file(run, lost):
    records = "model_files", "weights", "inputs"
    write_json(run / "run.json", {k: v for k, v in read_json(run / "run.json").items() if k not in records})
    started_again(run)
    (run / lost).rename(run / "elsewhere")
    with pytest.raises(BadInput, match=f"{lost}: is missing"):
        started_again(run)


def test_other_weights_are_refused_wherever_the_base_is_used(run, tunestack, quick_model):
    swap_base(run)
    before, swapped = contents(run), run.parent / "nfs/base"
    for command, *options in ["chat"], ["merge"], ["score"], ["chat", "--base", "--base-model", swapped]:
        said = tunestack(command, run, *COMMANDS[command], *options, code=2).err
        assert "aren't those that the run began with" in said
    with pytest.raises(BadInput, match="model: 'nfs://base' has changed"):
        started_again(run)
    assert contents(run) == before
    tunestack("merge", run, "--base", quick_model)


def test_a_run_does_not_resume_on_other_weights_unless_it_has_nothing_to_lose(run):
    swap_base(run)
    (run / "result.json").unlink()
    before = contents(run)
    assert "aren't those that the run began with" in start(run, RECIPE, 1, mounts(run.parent)).refused()
    assert contents(run) == before
    shutil.rmtree(run / "checkpoints")
    recorded = read_json(run / "run.json")["weights"]
    assert start(run, RECIPE, 1, mounts(run.parent)).succeeded().json("run.json")["weights"] != recorded


def test_a_child_refuses_a_parent_that_is_damaged_or_has_another_base(run, tmp_path):
    def child():
        return start(tmp_path / "child", RECIPE, 1, mounts(tmp_path), model=str(run / "model")).refused()

    halve(run / ADAPTER, b"\0")
    assert f"{ADAPTER}: has changed" in child()
    swap_base(run)
    assert "aren't those that the run began with" in child()


def test_changed_data_is_told_and_an_interrupted_run_keeps_its_rows(run, trained, tmp_path):
    write_rows(tmp_path / "nfs/train.jsonl", rows(range(4), shift=1))
    resumed = start(as_if_killed(trained, tmp_path / "killed", 2), RECIPE, 1, mounts(tmp_path)).succeeded()
    assert "'nfs://train.jsonl' has changed, and this run goes on with the rows" in resumed.output
    assert_same_run(resumed, trained, 1e-6)
    for folder in run, resumed.folder:
        with pytest.raises(BadInput, match=r"data.train: 'nfs://train.jsonl' has changed .* to train again"):
            started_again(folder)


def test_data_on_the_hub_counts_by_its_content_and_not_by_its_commit(run, server, tmp_path, capsys):
    def publish(commit, text):
        info = {"id": "org/rows", "sha": commit, "siblings": [{"rfilename": "train.jsonl"}]}
        server.answers["/api/datasets/org/rows"] = 200, {}, json.dumps(info)
        server.answers[f"/datasets/org/rows/resolve/{commit}/train.jsonl"] = hub_file(text, commit)

    os.environ |= {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": str(tmp_path / "hf")}
    os.environ.pop("HF_HUB_OFFLINE", None)
    publish("a" * 40, '{"text": "one"}')
    edit(run / "run.json", inputs=remote_inputs.record_of(Recipe(model="m", data={"train": "hf://org/rows"})))
    publish("b" * 40, '{"text": "one"}')
    started_again(run)
    assert not capsys.readouterr().err
    publish("c" * 40, '{"text": "two"}')
    with pytest.raises(BadInput, match="'hf://org/rows' has changed"):
        started_again(run)


def killed_while_scoring():
    from trainer.train.evaluation import Evaluator

    Evaluator._score = lambda *_: os.kill(os.getpid(), signal.SIGKILL)


def with_a_card_that_fails():
    from trainer.model import export

    export.card_for = Mock(side_effect=ValueError)


@pytest.mark.parametrize("fault", [killed_while_scoring, with_a_card_that_fails])
def test_a_failure_after_training_costs_no_step(trained, tmp_path, fault):
    environment, never = mounts(trained.folder.parent), {"every_steps": None}
    failed = start(tmp_path / "run", RECIPE, 1, environment, fault=fault, checkpoint=never).wait()
    assert failed.codes != [0]
    again = start(failed.folder, RECIPE, 1, environment, checkpoint=never).succeeded()
    assert "resuming after step 3" in again.output
    assert_same_run(again, trained, 1e-6)


def with_a_best_step_that_rots():
    from trainer.train import checkpointer

    restore_best = checkpointer.Checkpointer.restore_best

    def rot_first(self):
        halve(self.store.storage.folder.path / "checkpoints/step-2/weights-0.safetensors")
        return restore_best(self)

    checkpointer.Checkpointer.restore_best, checkpointer.best_step = rot_first, lambda *_: 2


def test_a_best_step_that_cannot_be_restored_is_an_error_that_keeps_the_last(trained, tmp_path):
    environment, best = mounts(trained.folder.parent), {"best": "loss", "every_steps": 1}
    failed = start(tmp_path / "run", RECIPE, 1, environment, fault=with_a_best_step_that_rots, eval=best)
    assert "step-2: eval.best: the best step, 2, can't be restored: weights-0" in failed.refused()
    assert not (failed.folder / "result.json").exists()
    assert all(weight.allclose(trained.weights[name]) for name, weight in failed.weights.items())
