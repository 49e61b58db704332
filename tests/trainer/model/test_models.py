"""The models that a run can start from: each family, an earlier run's result, and what is refused."""

import functools
import json
import shutil

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fixtures import faults, training
from tests.fixtures.training import (
    assert_same_run,
    chats,
    plain_loss,
    preferences,
    reworded,
    write_rows,
)
from trainer import variables
from trainer.errors import BadInput
from trainer.model.loading import load_base
from trainer.model.origin import find_origin
from trainer.model.quantisation import quantisation
from trainer.spec import Recipe
from trainer.tokenize import prepare

pytestmark = pytest.mark.slow
start = functools.partial(training.start, short_samples=True)

FAMILIES = {
    "qwen3": {"head_dim": 8},
    "gemma2": {"head_dim": 8, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0},
    "mistral": {"sliding_window": 16},
    "phi3": {},
    "gpt2": {"n_positions": 80},
    "mixtral": {"num_local_experts": 4},
    "gpt_neox": {},
}


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", chats(4))
    return {
        "model": str(quick_model),
        "data": {"train": rows, "eval": reworded(rows)},
        "train": {"max_steps": 4, "learning_rate": 5e-3, "precision": "fp32", "max_length": 80},
        "eval": {"every_steps": 100},
    }


@pytest.fixture(scope="module")
def trained(make_model, recipe, tmp_path_factory):
    """Gives a family's model, and the run of one process on it."""

    def train(family, method):
        folder = make_model(family, **FAMILIES[family])
        run = start(tmp_path_factory.mktemp(family) / "run", recipe, model=str(folder), method=method)
        return folder, run.succeeded()

    return functools.cache(train)


def held_out_loss(model, folder, recipe, cache):
    return plain_loss(
        model, prepare(Recipe.model_validate(recipe), AutoTokenizer.from_pretrained(folder), cache).eval[:]
    )


@pytest.mark.parametrize(("family", "method"), [*((name, "lora") for name in FAMILIES), ("mixtral", "full")])
def test_a_family_trains_and_plain_libraries_agree(trained, recipe, tmp_path, family, method):
    folder, run = trained(family, method)
    result = run.json("result.json")
    loader = AutoPeftModelForCausalLM if method == "lora" else AutoModelForCausalLM
    before = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    after = loader.from_pretrained(run.folder / "model", attn_implementation="eager")
    for model, key in (before, "eval_loss_before"), (after, "eval_loss_after"):
        assert held_out_loss(model, folder, recipe, tmp_path) == pytest.approx(result[key], abs=1e-4)
    assert result["eval_loss_after"] < result["eval_loss_before"] - 0.1
    known = family != "gpt_neox"
    assert run.json("run.json")["fast_path"] == known
    assert (f"the fast path doesn't know {family} models" not in run.output) == known


def without_folding():
    """Fails a rank that folds an adapter into experts, and has it gather each weight for every use."""
    from peft.tuners.lora import ParamWrapper

    def only_routers(layer, adapters, fold=ParamWrapper._activate_lora):
        assert layer.num_experts == 1
        return fold(layer, adapters)

    ParamWrapper._activate_lora = only_routers
    faults.keep_nothing_gathered()


def test_a_mixture_of_experts_gives_the_same_under_zero3(trained, recipe, tmp_path):
    folder, alone = trained("mixtral", "lora")
    recipe = recipe | {"model": str(folder)}
    two = start(tmp_path / "two", recipe, 2, fault=without_folding, compute={"sharding": "zero3"})
    assert_same_run(two.succeeded(), alone)


def test_qlora_trains_on_four_bit_weights(recipe, make_model, tmp_path):
    folder = make_model("llama", hidden_size=64)
    run = start(tmp_path / "run", recipe, model=str(folder), method="qlora").succeeded()
    result, model = run.json("result.json"), AutoModelForCausalLM.from_pretrained(folder)
    assert abs(result["eval_loss_before"] - held_out_loss(model, folder, recipe, tmp_path)) > 1e-3
    for weight in (weight for weight in model.model.layers.parameters() if weight.ndim == 2):
        weight.data = dequantize_4bit(*quantize_4bit(weight.data, quant_type="nf4", compress_statistics=True))
    assert result["eval_loss_before"] == pytest.approx(
        held_out_loss(model, folder, recipe, tmp_path), abs=1e-4
    )
    assert "warning" not in run.output
    assert result["eval_loss_after"] < result["eval_loss_before"] - 0.5
    assert all(weight.dtype == torch.float32 for weight in run.weights.values())


def test_four_bit_weights_of_any_width_unpack_to_within_their_rounding(make_model):
    folder = make_model("llama", hidden_size=96, head_dim=40)
    plain, origin = AutoModelForCausalLM.from_pretrained(folder), find_origin(str(folder), False)
    model = load_base(origin, False, quantization_config=quantisation(torch.float32), device_map={"": "cpu"})
    for name in "model.layers.0.self_attn.q_proj", "model.layers.0.self_attn.o_proj":  # 96 and 160 wide
        weight = plain.get_submodule(name).weight
        unpacked = model.get_submodule(name)(torch.eye(weight.shape[1])).T
        assert (unpacked - weight).norm() / weight.norm() < 0.1


def test_evaluating_leaves_four_bit_weights_as_they_are_on_a_cpu_with_bf16(quick_model, monkeypatch):
    monkeypatch.setattr("bitsandbytes.nn.modules.has_avx512bf16", lambda: True)
    origin = find_origin(str(quick_model), trust_remote_code=False)
    model = load_base(origin, False, quantization_config=quantisation(torch.float32), device_map={"": "cpu"})
    before = [weight.clone() for weight in model.parameters()]
    with torch.no_grad():
        model.eval()(torch.tensor([[1, 2, 3]]))
    torch.testing.assert_close([weight.clone() for weight in model.parameters()], before)


@pytest.fixture(scope="module")
def earlier(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("earlier") / "run", recipe, lora={"rank": 4}).succeeded()


def start_from(earlier, folder, recipe, *ranks, **changes):
    paths = {variables.PATHS: json.dumps({"run://first/abc": str(earlier.folder / "model")})}
    return start(folder, recipe, *ranks, model="run://first/abc", environment=paths, **changes)


@pytest.mark.parametrize(("method", "sharding"), [("lora", "zero3"), ("full", "zero3")])
def test_a_run_starts_where_an_earlier_adapter_ended(
    earlier, recipe, quick_model, tmp_path, method, sharding
):
    changes = {"method": method, "compute": {"sharding": sharding}}
    run = start_from(earlier, tmp_path / "run", recipe, **changes).succeeded()
    result = run.json("result.json")
    assert result["eval_loss_before"] == pytest.approx(
        earlier.json("result.json")["eval_loss_after"], abs=1e-4
    )
    loader = AutoPeftModelForCausalLM if method == "lora" else AutoModelForCausalLM
    loss = held_out_loss(loader.from_pretrained(run.folder / "model"), quick_model, recipe, tmp_path)
    assert loss == pytest.approx(result["eval_loss_after"], abs=1e-4)
    assert loss < result["eval_loss_before"]


def test_dpo_takes_an_earlier_adapter_as_its_reference(earlier, recipe, tmp_path):
    data = {"train": write_rows(tmp_path / "pairs.jsonl", preferences(4)), "eval": []}
    run = start_from(
        earlier, tmp_path / "run", recipe, task="dpo", data=data, eval={"every_steps": None}
    ).succeeded()
    assert run.column("loss")[0] == pytest.approx(0.6931, abs=1e-4)
    assert run.column("loss")[-1] < 0.6
    assert run.weights.keys() == earlier.weights.keys()


def test_an_earlier_adapter_cannot_change_its_rank(earlier, recipe, tmp_path):
    assert "adapter of rank 4" in start_from(earlier, tmp_path / "run", recipe, lora={"rank": 8}).refused()


def test_remote_code_runs_only_when_asked_for(recipe, quick_model, tmp_path):
    folder = shutil.copytree(quick_model, tmp_path / "model")
    (folder / "own.py").write_text(
        "import pathlib, transformers\n"
        f"pathlib.Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    config = json.loads((folder / "config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"},
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "generation_config.json").write_text('{"temperature": 0.6}')  # which transformers won't save
    recipe = recipe | {"model": str(folder), "method": "full"}
    assert "set trust_remote_code: true" in start(tmp_path / "refused", recipe).refused()
    assert not (tmp_path / "ran").exists()
    start(tmp_path / "run", recipe, trust_remote_code=True).succeeded()
    assert (tmp_path / "ran").exists()


def test_rows_longer_than_a_models_positions_are_refused(make_model, recipe, tmp_path):
    run = start(tmp_path / "run", recipe, model=str(make_model("gpt2", n_positions=64)))
    assert "train.max_length: the model has only 64 positions" in run.refused()


def test_a_model_that_is_no_causal_language_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(BadInput, match="is a t5, not a causal language model"):
        find_origin(str(tmp_path), trust_remote_code=False)


@pytest.mark.parametrize("damage", ["missing", "cut short", "incomplete"])
def test_weights_that_are_not_all_there_are_bad_input(recipe, quick_model, tmp_path, damage):
    weights = shutil.copytree(quick_model, tmp_path / "model") / "model.safetensors"
    if damage == "missing":
        weights.unlink()
    elif damage == "cut short":
        weights.write_bytes(weights.read_bytes()[:5000])
    else:
        save_file(
            {name: value for name, value in load_file(weights).items() if "1.mlp" not in name},
            tmp_path / "part",
        )
        (tmp_path / "part").replace(weights)
    assert "error: model: " in start(tmp_path / "run", recipe, model=str(weights.parent)).refused()
