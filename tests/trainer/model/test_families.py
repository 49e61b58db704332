"""Each family trains, resumes and merges, and the plain libraries load the result on the base's own class."""

import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoTokenizer

from tests.fixtures.architectures import FAMILIES, PROCESSOR, TOWERS, plain_loader, save_family
from tests.fixtures.finished import finished_run
from tests.fixtures.training import chats, plain_loss, reworded, start, write_rows
from trainer.errors import BadInput
from trainer.model.loading import load_base
from trainer.model.origin import find_origin
from trainer.model.plan import shape_in_pod
from trainer.model.quantisation import quantisation
from trainer.spec import Recipe
from trainer.tokenize import prepare
from tunestack.commands.results import merge
from tunestack.plan.forecast.model_files import FolderModelFiles, measure

pytestmark = pytest.mark.models
IN_TEST_MODELS = "llama", "mistral", "qwen3", "gemma2", "phi3", "gpt2", "gpt_neox", "mixtral"
TOKENS = torch.tensor([[5, 6, 7]])


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chats(3))
    return {
        "data": {"train": rows, "eval": reworded(rows)},
        "train": {"max_steps": 3, "learning_rate": 2e-3, "precision": "fp32", "warmup_ratio": 0},
        "checkpoint": {"every_steps": 2},
        "eval": {"scores": ["exact_match"], "max_new_tokens": 2},
        "compute": {"micro_batch_size": 3},
    }


def plain(folder):
    model, loading = plain_loader(AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(loading.values())
    return model


def loss_alone(model, rows):
    """Takes one row at a time, so that no recurrent state comes from a neighbour or from padding."""
    counts = [sum(label != -100 for label in row["labels"][1:]) for row in rows]
    assert len(set(counts)) == len(rows)
    return sum(plain_loss(model, rows[n : n + 1]) * count for n, count in enumerate(counts)) / sum(counts)


def resumed(run, recipe, **changes):
    """Trains the last step again, from the checkpoint before it."""
    folder = shutil.copytree(run.folder, run.folder.with_name("resumed"))
    shutil.rmtree(folder / "model")
    (folder / "result.json").unlink()
    again = start(folder, recipe, **changes).succeeded()
    assert "resuming after step 2" in again.output
    return again


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", [family for family in FAMILIES if family not in IN_TEST_MODELS])
def test_a_family_trains_resumes_and_merges(small_tokenizer, recipe, tmp_path, family, method):
    base = save_family(tmp_path / "base", small_tokenizer, family)
    recipe = recipe | {"model": str(base), "method": method}
    run = start(tmp_path / "run", recipe).succeeded()
    data = prepare(Recipe.model_validate(recipe), AutoTokenizer.from_pretrained(base), tmp_path)
    rows = data.eval
    result, before = run.json("result.json"), load_file(base / "model.safetensors")
    assert loss_alone(plain(base), rows) == pytest.approx(result["eval_loss_before"], abs=1e-4)
    assert run.column("loss")[0] == pytest.approx(loss_alone(plain(base), data.train), abs=1e-4)
    assert result["eval_loss_after"] < result["eval_loss_before"] - 0.1
    if method == "lora" or family == "gemma4":  # whose frozen tower is in no checkpoint
        torch.testing.assert_close(resumed(run, recipe).weights, run.weights, atol=1e-5, rtol=0)

    whole = run.folder / "model"
    if method == "lora":
        adapted = PeftModel.from_pretrained(plain(base), whole, strict_adapter_check="error")
        assert loss_alone(adapted, rows) == pytest.approx(result["eval_loss_after"], abs=1e-4)
        merge(str(run.folder))
        whole = run.folder / "merged"
    assert loss_alone(plain(whole), rows) == pytest.approx(result["eval_loss_after"], abs=1e-4)
    assert AutoConfig.from_pretrained(whole).architectures == AutoConfig.from_pretrained(base).architectures
    after = {key: value for file in whole.glob("*.safetensors") for key, value in load_file(file).items()}
    assert after.keys() == before.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert not [key for key in changed if re.search(TOWERS, key)]
    assert any(".experts." in key for key in changed) == any(".experts." in key for key in before)
    for name in PROCESSOR if FAMILIES[family][1] else ():
        assert {(folder / name).read_text() for folder in (base, whole, run.folder / "model")} == {
            json.dumps({"from": name})
        }


def test_a_whole_model_keeps_its_bases_keys_under_zero3(small_tokenizer, recipe, tmp_path):
    base = save_family(tmp_path / "base", small_tokenizer, "gemma4")
    run = start(tmp_path / "run", recipe, model=str(base), method="full", compute={"sharding": "zero3"})
    assert run.succeeded().weights.keys() == load_file(base / "model.safetensors").keys()


def test_an_untied_head_is_saved_under_the_familys_own_key(small_tokenizer, tmp_path):
    base = save_family(tmp_path / "base", small_tokenizer, "gemma3")
    adapted = finished_run(tmp_path, base, target_modules=["embed_tokens"])
    merge(str(tmp_path))
    keys = {key for file in tmp_path.glob("merged/*.safetensors") for key in load_file(file)}
    assert keys == {*load_file(base / "model.safetensors"), "language_model.lm_head.weight"}
    torch.testing.assert_close(
        plain(tmp_path / "merged")(TOKENS).logits, adapted(TOKENS).logits, atol=1e-3, rtol=0
    )


def under_the_first_rules():
    """Makes a rank load as releases did before run.json had `loading`."""
    from trainer.train import start

    start.LOADING = 1


@pytest.mark.parametrize(
    ("family", "key", "merged_class"),
    [
        ("qwen3_5", r"model\.model\.layers\.0\.mlp", "Qwen3_5ForCausalLM"),
        ("gemma3", "vision_tower", "Gemma3ForConditionalGeneration"),
    ],
)
def test_an_earlier_run_keeps_its_class_and_its_layers(
    small_tokenizer, recipe, tmp_path, family, key, merged_class
):
    recipe = recipe | {"model": str(save_family(tmp_path / "base", small_tokenizer, family))}
    first = start(tmp_path / "run", recipe, fault=under_the_first_rules).succeeded()
    again = resumed(first, recipe)
    assert any(re.search(key, name) for name in again.weights)
    torch.testing.assert_close(again.weights, first.weights, atol=1e-5, rtol=0)
    merge(str(again.folder))
    assert AutoConfig.from_pretrained(again.folder / "merged").architectures == [merged_class]


def test_mxfp4_experts_are_unpacked_and_counted(small_tokenizer, tmp_path):
    """Each packed value is 1.0, and each scale doubles it."""
    base = save_family(tmp_path, small_tokenizer, "gpt_oss")
    weights = {key: value.clone() for key, value in load_file(base / "model.safetensors").items()}
    count = sum(weight.numel() for weight in weights.values())
    for key in [key for key in weights if re.search(r"experts.*_proj$", key)]:
        experts, inputs, outputs = weights.pop(key).shape
        weights[f"{key}_blocks"] = torch.full((experts, outputs, inputs // 32, 16), 0x22, dtype=torch.uint8)
        weights[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 128, dtype=torch.uint8)
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text()) | {
        "quantization_config": {"quant_method": "mxfp4"}
    }
    (base / "config.json").write_text(json.dumps(config))
    origin = find_origin(str(base), False)
    experts = load_base(origin, False, dtype=torch.float32).model.layers[0].mlp.experts
    assert experts.gate_up_proj.dtype == torch.float32 and experts.gate_up_proj.unique().tolist() == [2.0]
    assert (
        measure(config, FolderModelFiles(base))[0].parameters
        == count
        == shape_in_pod(origin.config, False).parameters
    )
    with pytest.raises(BadInput, match="qlora can't start from the mxfp4 weights"):
        load_base(origin, False, quantization_config=quantisation(torch.float32))
