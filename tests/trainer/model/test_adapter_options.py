"""DoRA, rsLoRA, whole layers and new tokens are trained, saved and merged; and what an adapter leaves out."""

import json
import re
from contextlib import chdir

import pytest
import torch
from peft import AutoPeftModelForCausalLM, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fixtures.architectures import family_config, plain_loader, save_family
from tests.fixtures.finished import finished_run
from tests.fixtures.training import (
    assert_same_run,
    chats,
    plain_loss,
    preferences,
    reworded,
    start,
    write_rows,
)
from trainer.errors import BadInput
from trainer.model.adapters import new_adapter
from trainer.spec import Lora, Recipe
from trainer.tokenize import prepare
from tunestack.commands.results import merge

pytestmark = pytest.mark.models
TOKENS = ["<answer>", "</answer>"]
BRIEF = {"scores": ["exact_match"], "max_new_tokens": 2}
TABLES = ["embed_tokens", "lm_head"]


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    rows = chats(3)
    for row in rows:
        row["messages"][-1]["content"] = row["messages"][-1]["content"].join(TOKENS)
    file = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)
    train = {"max_steps": 3, "learning_rate": 5e-3, "precision": "fp32", "warmup_ratio": 0}
    return {"data": {"train": file, "eval": reworded(file)}, "train": train, "eval": BRIEF}


def trained(recipe, base, folder, **keys):
    """Checks that plain PEFT and the merged model give the run's own loss. Returns the whole model too."""
    recipe = recipe | {"model": str(base), **keys}
    run = start(folder, recipe).succeeded()
    result, whole = run.json("result.json"), folder / "model"
    rows = prepare(
        Recipe.model_validate(recipe), AutoTokenizer.from_pretrained(whole), folder / "cache"
    ).eval[:]
    models = []
    if keys.get("method") != "full":
        models.append(AutoPeftModelForCausalLM.from_pretrained(whole))
        merge(str(folder))
        whole = folder / "merged"
    models.append(AutoModelForCausalLM.from_pretrained(whole))
    for model in models:
        assert plain_loss(model, rows) == pytest.approx(result["eval_loss_after"], abs=1e-4)
    assert result["eval_loss_after"] < result["eval_loss_before"] - 0.1
    return run, models[-1]


@pytest.mark.parametrize("tied", [True, False])
def test_dora_rslora_and_whole_layers_are_trained_and_the_same_under_zero3(
    recipe, make_model, tmp_path, tied
):
    base = make_model("llama", tie_word_embeddings=tied)
    lora = {"dora": True, "rslora": True, "modules_to_save": [*TABLES, "norm", "o_proj"]}
    keys = {"lora": lora, "special_tokens": TOKENS}
    run, model = trained(recipe, base, tmp_path / "run", **keys)
    config = run.json("model/adapter_config.json")
    assert config["use_dora"] and config["use_rslora"]
    assert any("magnitude" in key for key in run.weights) and not any(
        "o_proj.lora" in key for key in run.weights
    )
    assert model.config.tie_word_embeddings == tied
    before = AutoModelForCausalLM.from_pretrained(base)
    assert not torch.equal(model.model.norm.weight, before.model.norm.weight)
    assert not torch.equal(model.lm_head.weight[:400], before.lm_head.weight[:400])
    if tied:
        two = start(tmp_path / "two", recipe, 2, model=str(base), compute={"sharding": "zero3"}, **keys)
        assert_same_run(two.succeeded(), run)


@pytest.mark.parametrize(("method", "tied"), [("lora", True), ("lora", False), ("full", True)])
def test_new_tokens_get_rows_that_are_trained(recipe, make_model, tmp_path, method, tied):
    base, keys = make_model("llama", tie_word_embeddings=tied), {"method": method, "special_tokens": TOKENS}
    run, model = trained(recipe, base, tmp_path / "run", **keys)
    before, old = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    tokenizer = AutoTokenizer.from_pretrained(run.folder / "model")
    assert tokenizer.encode("".join(TOKENS)) == [len(old), len(old) + 1]
    assert tokenizer.decode([len(old)], skip_special_tokens=True) == TOKENS[0]
    assert model.config.tie_word_embeddings == tied
    for name in "model.embed_tokens.weight", "lm_head.weight":
        rows, first = model.get_parameter(name), before.get_parameter(name)
        moved = rows[len(old)] - first[old.encode(TOKENS[0])].mean(dim=0)
        assert 1e-3 < moved.abs().max() < 3 * 5e-3  # from the mean of its pieces, by at most three steps
        assert torch.equal(rows[: len(old)], first) == (method == "lora")
    if tied and method == "lora":
        two = start(tmp_path / "two", recipe, 2, model=str(base), compute={"sharding": "zero2"}, **keys)
        assert_same_run(two.succeeded(), run)


def test_an_adapter_with_new_tokens_is_the_reference_of_its_child(recipe, quick_model, tmp_path):
    first = start(tmp_path / "first", recipe, model=str(quick_model), special_tokens=TOKENS).succeeded()
    pairs = [row | {"rejected": [{"role": "assistant", "content": TOKENS[0]}]} for row in preferences(3)]
    data = {"train": write_rows(tmp_path / "pairs.jsonl", pairs), "eval": []}
    child = recipe | {"model": str(first.folder / "model"), "task": "dpo", "data": data, "eval": {}}
    assert start(tmp_path / "child", child).succeeded().column("loss")[0] == pytest.approx(0.6931, abs=1e-4)
    assert "can't take new tokens" in start(tmp_path / "more", child, special_tokens=["<more>"]).refused()


def test_the_card_of_a_vision_model_with_new_tokens_runs(recipe, small_tokenizer, tmp_path):
    base = save_family(tmp_path / "base", small_tokenizer, "gemma4")
    run = start(tmp_path / "run", recipe, model=str(base), special_tokens=TOKENS).succeeded()
    assert len([key for key in run.weights if "trainable_tokens" in key and "embed_tokens" in key]) == 2
    names = {}
    with chdir(run.folder / "model"):
        card = (run.folder / "model/README.md").read_text().replace("max_new_tokens=512", "max_new_tokens=2")
        exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names)
    rows = prepare(Recipe.model_validate(recipe | {"model": str(base)}), names["tokenizer"], tmp_path).eval[:]
    assert plain_loss(names["model"], rows) == pytest.approx(
        run.json("result.json")["eval_loss_after"], abs=1e-4
    )


def test_an_adapted_tied_embedding_merges_in_memory_too(quick_model, tmp_path):
    adapted = finished_run(tmp_path, quick_model, target_modules=["embed_tokens", "q_proj"], use_dora=True)
    merge(str(tmp_path))
    whole, tokens = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(whole(tokens).logits, adapted(tokens).logits, atol=1e-3, rtol=0)
    assert not json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"]


def adapted_layers(family, rows=(), **lora):
    config = family_config(family, 401)
    with torch.device("meta"):
        model = plain_loader(config).from_config(config)
    adapter = new_adapter(Lora(**lora), model, rows=rows)
    tuner = get_peft_model(model, adapter).base_model
    names = [*tuner.targeted_module_names, *tuner.targeted_parameter_names]
    return {".".join(name.split(".")[-2:]) for name in names}


@pytest.mark.parametrize(
    ("family", "lora", "layers", "left_out"),
    [
        ("gpt_oss", {"targets": "q_proj,gate_up_proj"}, "self_attn.q_proj experts.gate_up_proj", None),
        ("qwen3_moe", {"targets": "up_proj,down_proj"}, "experts.gate_up_proj experts.down_proj", None),
        (
            "qwen3_moe",
            {"targets": "q_proj,down_proj", "dropout": 0.1},
            "self_attn.q_proj",
            r"down_proj .*dropout",
        ),
        (
            "nemotron_h",
            {"targets": "up_proj", "dora": True},
            "mixer.up_proj shared_experts.up_proj",
            "experts.up_proj .*dora",
        ),
        ("falcon_h1", {"targets": "in_proj,out_proj"}, "mamba.in_proj", r"mamba.out_proj \(Mamba"),
        ("gemma3", {"targets": "q_proj"}, "self_attn.q_proj", "vision_tower, model.multi_modal_projector"),
    ],
)
def test_named_targets_reach_experts_and_the_log_says_what_is_left_out(
    capsys, family, lora, layers, left_out
):
    assert adapted_layers(family, **lora) == set(layers.split())
    said = re.search("the adapter leaves out (.*)", "".join(capsys.readouterr()))
    assert re.search(left_out, said[1]) if left_out else not said


@pytest.mark.parametrize(
    ("family", "lora", "message"),
    [
        ("gemma3", {"targets": "fc1"}, "no layer 'fc1' to adapt"),
        (
            "gpt_oss",
            {"targets": "down_proj", "dora": True},
            "nothing is left to adapt without experts.down_proj",
        ),
        ("gpt_oss", {"modules_to_save": "lm_heat"}, "did you mean 'lm_head'"),
        (
            "gpt_oss",
            {"targets": "q_proj", "modules_to_save": "self_attn"},
            "q_proj can't also be in lora.targets",
        ),
        ("gpt_oss", {"targets": "embed_tokens", "rows": [3]}, "can't be adapted beside special_tokens"),
    ],
)
def test_layers_that_cannot_be_had_are_refused(family, lora, message):
    with pytest.raises(BadInput, match=message):
        adapted_layers(family, **lora)
