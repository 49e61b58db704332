import shutil

import pytest
import torch
from peft.tuners.lora import Linear
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fixtures.training import chats, plain_loss, reworded, start, write_rows
from trainer.errors import BadInput
from trainer.spec import Recipe
from trainer.tokenize import prepare
from tunestack.commands.results import merge

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chats(4))
    train = {"max_steps": 4, "learning_rate": 5e-3, "precision": "fp32"}
    return {"model": str(quick_model), "data": {"train": rows, "eval": reworded(rows)}, "train": train}


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("workspace") / "runs/first/abc", recipe).succeeded()


def assert_has_the_runs_loss(folder, run, recipe, cache, tolerance=1e-4):
    rows = prepare(Recipe.model_validate(recipe), AutoTokenizer.from_pretrained(folder), cache).eval[:]
    loss = plain_loss(AutoModelForCausalLM.from_pretrained(folder), rows)
    assert not (folder / "adapter_config.json").exists()
    assert loss == pytest.approx(run.json("result.json")["eval_loss_after"], abs=tolerance)


def test_the_merged_model_has_the_adapters_loss(run, recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(run.folder.parents[2])
    merge("first/abc")
    assert capsys.readouterr().out.endswith("runs/first/abc/merged\n")
    assert_has_the_runs_loss(run.folder / "merged", run, recipe, tmp_path)
    with pytest.raises(BadInput, match="exists already"):
        merge("first/abc")


def test_standard_output_is_the_path_alone_whatever_the_libraries_print(run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("trainer.local.merge.set_up_generation", lambda *_: print("a library's warning"))
    merge(str(run.folder), tmp_path / "merged")
    assert capsys.readouterr().out == f"{tmp_path / 'merged'}\n"


def test_a_qlora_adapter_is_merged_into_the_weights_that_it_learnt_on(recipe, tmp_path):
    run = start(tmp_path / "run", recipe, method="qlora").succeeded()
    merge(str(run.folder))
    assert_has_the_runs_loss(run.folder / "merged", run, recipe, tmp_path)


def test_another_base_and_precision_can_be_named(run, recipe, quick_model, tmp_path):
    moved = shutil.copytree(run.folder, tmp_path / "moved")
    config = moved / "model/adapter_config.json"
    config.write_text(config.read_text().replace(str(quick_model), "/gone"))
    with pytest.raises(BadInput, match="--base"):
        merge(str(moved), tmp_path / "merged")
    merge(str(moved), tmp_path / "merged", base=str(quick_model), precision="bf16")
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "merged").dtype == torch.bfloat16
    assert_has_the_runs_loss(tmp_path / "merged", run, recipe, tmp_path, tolerance=0.05)


def test_a_merge_that_loses_the_adapter_writes_nothing(run, tmp_path, monkeypatch):
    monkeypatch.setattr(Linear, "get_delta_weight", lambda *_: 0)
    with pytest.raises(SystemExit, match="off the adapter's"):
        merge(str(run.folder), tmp_path / "merged")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("run.json", "there is no run"),
        ("result.json", "no finished"),
        ("model/adapter_config.json", "adapter_config.json: is missing"),
    ],
)
def test_what_is_no_finished_adapter_is_refused(run, tmp_path, removed, message):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    (folder / removed).unlink()
    with pytest.raises(BadInput, match=message):
        merge(str(folder), tmp_path / "merged")
