"""Adapters beside the experts' weights, against PEFT's folding."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import ParamWrapper
from transformers import AutoConfig, AutoModelForCausalLM

from tests.fixtures.architectures import TEXT, family_config, plain_loader, save_family
from trainer.fast import experts
from trainer.fast.experts import unfold_experts
from trainer.inference.sampling.weights import cast_once
from trainer.model.adapters import new_adapter
from trainer.model.loading import load_base
from trainer.model.origin import find_origin
from trainer.model.quantisation import quantisation
from trainer.model.trained import load_to_generate
from trainer.spec import Lora, Settings

pytestmark = pytest.mark.slow
TOKENS = torch.randint(1, 50, (2, 12), generator=torch.Generator().manual_seed(0))
GEMMA_4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
OTHERS = "qwen3_moe", "gpt_oss", "nemotron_h", "qwen3_5_moe", "gemma4"


def adapted(family="mixtral", dtype=torch.float32, base=None, **lora):
    """Its rank is no multiple of a grouped product's alignment, and neither updates nor biases are zero."""
    torch.manual_seed(0)
    config = family_config(family, 50, **GEMMA_4 if family == "gemma4" else {})
    base = base or plain_loader(config).from_config(config, dtype=dtype)
    model = get_peft_model(base, new_adapter(Lora(**{"rank": 3, "alpha": 5} | lora), base))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or name.endswith("_proj_bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model


def unfolded(model, monkeypatch):
    """From here on, folding an expert's weight fails the test."""
    fold = ParamWrapper._activate_lora

    def only_routers(layer, adapters):
        assert layer.num_experts == 1
        return fold(layer, adapters)

    monkeypatch.setattr(ParamWrapper, "_activate_lora", only_routers)
    unfold_experts(model)
    return model


def loss_and_gradients(model):
    model.zero_grad()
    loss = model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss
    loss.backward()
    return {"loss": loss} | {name: each.grad for name, each in model.named_parameters() if each.requires_grad}


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS).logits


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["mixtral", *(pytest.param(f, marks=pytest.mark.models) for f in OTHERS)])
def test_loss_gradients_and_names_are_pefts(family, monkeypatch):
    model = adapted(family)
    expected = loss_and_gradients(model)
    assert any("experts.lora_A" in name and each.any() for name, each in expected.items())
    assert_close(loss_and_gradients(unfolded(model, monkeypatch)), expected)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_fp16_weights_under_autocast_give_the_gradients_of_fp32(family):
    """As a T4 trains: the adapters are in fp32, and the loss is scaled."""
    model = adapted(family, torch.float16)
    layer = model.get_base_model().model.layers[0].mlp.experts
    x = torch.randn(64, TEXT["hidden_size"]).half()
    shares, chosen = torch.randn(len(x), 4).softmax(dim=-1).half().topk(2)

    def outcome(dtype):
        given = [each.to(dtype, copy=True).requires_grad_() for each in (x, shares)]
        with torch.autocast("cpu", torch.float16, enabled=dtype == torch.float16):
            output = layer(given[0], chosen, given[1])
        trained = [each for each in layer.parameters() if each.requires_grad]
        return output, *torch.autograd.grad(output.float().square().mean() * 128, [*given, *trained])

    layer.get_base_layer().float()
    expected = outcome(torch.float32)
    layer.get_base_layer().half()
    unfold_experts(model)
    for ours, exact in zip(outcome(torch.float16), expected, strict=True):
        assert (ours - exact).norm() / exact.norm() < 4e-3


@pytest.mark.parametrize("target", ["gate_up_proj", "down_proj"])
@pytest.mark.parametrize("recomputes", [False, True])
def test_one_weight_alone_can_be_adapted(target, recomputes, monkeypatch):
    model = adapted(targets=(target,), rank=8).train()
    expected = loss_and_gradients(model)
    if recomputes:
        model.activation_checkpointing_enable()
    assert_close(loss_and_gradients(unfolded(model, monkeypatch)), expected)


def test_a_device_without_grouped_products_takes_transformers_loop(monkeypatch):
    model = adapted()
    expected = loss_and_gradients(model)
    monkeypatch.setattr("transformers.integrations.moe._can_use_grouped_mm", lambda *_: False)
    assert_close(loss_and_gradients(unfolded(model, monkeypatch)), expected)


def test_a_reference_is_the_base_or_another_adapter(monkeypatch):
    model = adapted()
    model.add_adapter("ref", model.peft_config["default"])
    for name, parameter in model.named_parameters():
        if "lora_B.ref" in name:
            torch.nn.init.normal_(parameter, std=0.1)

    def references():
        with model.disable_adapter():
            base = logits(model)
        model.set_adapter("ref")
        other = logits(model)
        model.set_adapter("default")
        return base, other, logits(model)

    expected = references()
    unfolded(model, monkeypatch)
    assert_close(references(), expected)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_sampling_arranges_the_adapters_once(family, is_batched, monkeypatch):
    model = adapted(family)
    expected = logits(model)
    monkeypatch.setattr(experts, "prefers_batched_experts", lambda *_: is_batched)  # as a GPU may
    with torch.no_grad(), cast_once(unfolded(model, monkeypatch), torch.float32):
        monkeypatch.delattr(ParamWrapper, "get_delta_factors")
        assert_close(logits(model), expected)


def test_a_merged_adapter_counts_once():
    model = adapted()
    expected = logits(model)
    unfold_experts(model)
    model.merge_adapter()
    assert_close(logits(model), expected)
    assert_close(logits(model.merge_and_unload()), expected)


@pytest.mark.parametrize("method", ["lora", pytest.param("qlora", marks=pytest.mark.models)])
def test_a_saved_model_answers_without_folding(method, small_tokenizer, tmp_path, monkeypatch):
    folder = save_family(tmp_path / "base", small_tokenizer, "mixtral")
    options = {"quantization_config": quantisation(torch.float32, True)} if method == "qlora" else {}
    base = load_base(find_origin(str(folder), False), False, device_map={"": "cpu"}, **options)
    model = adapted(base=base, targets=("gate_up_proj", "down_proj"))
    model.save_pretrained(tmp_path / "adapter")
    if method == "qlora":  # whose packed experts PEFT can't fold
        unfold_experts(model)
    expected = logits(model)
    loaded = load_to_generate(find_origin(str(tmp_path / "adapter"), False), Settings(method=method), "fp32")
    monkeypatch.delattr(ParamWrapper, "_activate_lora")
    assert_close(logits(loaded.cpu()), expected)


@pytest.mark.models
def test_experts_of_another_layout_stay_folded():
    config = AutoConfig.for_model("llama4_text", **TEXT, vocab_size=50, intermediate_size_mlp=64)
    lora = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_config(config), lora)
    expected = logits(model)
    unfold_experts(model)
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("target", ["gate_up_proj", "down_proj"])
@torch.no_grad()
def test_in_bf16_an_update_of_a_ten_thousandth_keeps_its_effect(family, target):
    """The effect that is kept is the change of the output, projected on the change in fp32."""
    model = adapted(family, torch.bfloat16, targets=(target,), rank=8)
    layer = model.get_base_model().model.layers[0].mlp.experts
    size = layer.get_delta_weight("default").float().norm() / layer.get_param().float().norm()
    layer.lora_B["default"].weight *= 1e-4 / size
    x = torch.randn(4096, TEXT["hidden_size"]).bfloat16()
    shares, chosen = torch.randn(len(x), 4).softmax(dim=-1).bfloat16().topk(2)

    def effect(dtype):
        layer.get_base_layer().to(dtype)
        inputs = x.to(dtype), chosen, shares.to(dtype)
        with model.disable_adapter():
            before = layer(*inputs)
        return (layer(*inputs).float() - before.float()).flatten()

    exact, folded = effect(torch.float32), effect(torch.bfloat16)
    unfold_experts(model)
    assert folded @ exact / (exact @ exact) < 0.2
    assert effect(torch.bfloat16) @ exact / (exact @ exact) == pytest.approx(1, abs=0.1)
