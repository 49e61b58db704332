"""QLoRA's packed experts, against a plain model whose weights bitsandbytes has rounded."""

import json
import weakref
from operator import attrgetter

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.fixtures.architectures import plain_loader, save_family
from tests.fixtures.finished import finished_run
from tests.trainer.fast.test_experts import GEMMA_4, TOKENS, adapted, assert_close, logits, loss_and_gradients
from trainer.errors import BadInput
from trainer.fast import experts, quantised_experts
from trainer.fast.experts import unfold_experts
from trainer.fast.quantised_experts import quantise
from trainer.inference.sampling.weights import cast_once
from trainer.local.merge import WholeMerge, merge
from trainer.local.merge_streamed import StreamedMerge
from trainer.model import quantisation as quantising
from trainer.model.adapters import new_adapter
from trainer.model.loading import load_base
from trainer.model.origin import find_origin
from trainer.model.plan import shape_in_pod
from trainer.model.quantisation import quantisation
from trainer.model.trained import load_to_generate
from trainer.sizing.parameters import frozen_bytes, under_earlier_rules
from trainer.spec import Lora, Settings

pytestmark = pytest.mark.slow
OTHERS = "qwen3_moe", "nemotron_h", "qwen3_5_moe", "gemma4"
FAMILIES = ["mixtral", "gpt_oss", *(pytest.param(each, marks=pytest.mark.models) for each in OTHERS)]
QLORA = Settings(method="qlora")


@pytest.fixture
def saved(small_tokenizer, tmp_path):
    def save(family="mixtral", **settings):
        return save_family(
            tmp_path / "base", small_tokenizer, family, **settings | (GEMMA_4 if family == "gemma4" else {})
        )

    return save


def loaded(folder, packs=True, dtype=torch.float32):
    options = {"dtype": dtype, "device_map": {"": "cpu"}}
    origin = find_origin(str(folder), False)
    return load_base(origin, False, quantization_config=quantisation(dtype, packs), **options)


def rounded(weight):
    each = (quantize_4bit(matrix, compress_statistics=True, quant_type="nf4") for matrix in weight)
    return torch.stack([dequantize_4bit(*packed) for packed in each])


def reference(folder):
    """Its dense layers are transformers' own in four bits, and its experts are plain but rounded."""
    model = loaded(folder, packs=False)
    for name, weight in model.named_parameters():
        if ".experts." in name and weight.dim() == 3:
            weight.data = rounded(weight.data)
    return model


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", [(3, 8, 24), (5, 200, 96)])
def test_each_expert_is_rounded_as_a_dense_layer(shape, dtype, monkeypatch):
    quantisation(dtype)
    weight = (torch.randn(shape) * torch.arange(1, shape[0] + 1)[:, None, None]).to(dtype)
    (packed, state), some = quantise(weight), torch.tensor([2, 0, 2])
    assert packed.nbytes == weight.numel() // 2
    assert torch.equal(state.unpack(packed), rounded(weight))
    monkeypatch.setattr(quantised_experts, "MOST_AT_ONCE", 2 * weight[0].numel())
    assert torch.equal(state.unpack(packed, some), rounded(weight)[some])


@pytest.mark.parametrize("targets", [("all-linear",), ("q_proj",)], ids=["adapted", "bare"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loss_and_gradients_are_those_on_rounded_weights(family, targets, saved):
    folder = saved(family)
    plain, model = (adapted(base=base, targets=targets) for base in (reference(folder), loaded(folder)))
    stacked = [each for name, each in model.named_parameters() if name.endswith("down_proj")]
    assert stacked and all(each.dtype == torch.uint8 for each in stacked)
    unfold_experts(model)
    assert_close(loss_and_gradients(model), loss_and_gradients(plain))
    with model.disable_adapter(), plain.disable_adapter():
        assert_close(logits(model), logits(plain))


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_gpus_ways_to_sample_agree(family, is_batched, saved, monkeypatch):
    model = adapted(base=loaded(saved(family)))
    unfold_experts(model)
    expected = logits(model)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(experts, "prefers_batched_experts", lambda *_: is_batched)
    with torch.no_grad(), cast_once(model, torch.float32):
        assert_close(logits(model), expected)


def test_the_parameter_may_be_replaced_between_the_passes(saved):
    """As FSDP has it. Nothing of the weight is kept from the forward pass to the backward pass."""
    folder = saved()
    plain, model = adapted(base=reference(folder)), adapted(base=loaded(folder))
    unfold_experts(model)
    expected = loss_and_gradients(plain)
    loss = model(input_ids=TOKENS, labels=TOKENS, use_cache=False).loss
    for layer in filter(quantised_experts.is_quantised, model.modules()):
        for name, old in list(layer.named_parameters()):
            assert old.dtype == torch.uint8 and not old.requires_grad
            setattr(layer, name, torch.nn.Parameter(old.clone(), requires_grad=False))
            old.zero_()
    loss.backward()
    trained = {name: each.grad for name, each in model.named_parameters() if each.requires_grad}
    assert_close({"loss": loss} | trained, expected)
    with pytest.raises(BadInput, match="4-bit weights"):
        new_adapter(Lora(modules_to_save=["experts"]), loaded(folder))


def test_loading_holds_one_fused_weight_unquantised_at_a_time(saved, monkeypatch):
    from transformers import core_model_loading

    folder, seen, peaks, read = saved(num_hidden_layers=4), [], [], core_model_loading._materialize_copy

    def note(tensor):
        seen.append(weakref.ref(tensor))
        peaks.append(sum(each().nbytes for each in seen if each() is not None))
        return tensor

    monkeypatch.setattr(core_model_loading, "_materialize_copy", lambda *given: note(read(*given)))
    monkeypatch.setattr(quantising, "quantise", lambda weight: quantise(note(weight)))
    model = loaded(folder)
    unquantised = sum(each.nbytes for each in model.parameters() if each.is_floating_point())
    assert len(seen) > 4 * 4 * 3 and max(peaks) - unquantised <= 4 * 3 * 64 * 64 * 4  # one layer's experts


def test_experts_of_another_shape_than_the_configs_are_refused(saved):
    folder = saved("gpt_oss")
    weights = {key: each.clone() for key, each in load_file(folder / "model.safetensors").items()}
    weights["model.layers.0.mlp.experts.down_proj"] = torch.zeros(4, 32, 128)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(RuntimeError, match="conversion of the weights"):
        loaded(folder)


@pytest.mark.parametrize("packs", [True, False])
def test_the_forecast_counts_the_bytes_that_are_held_and_one_unpacked_weight(packs, saved):
    model = loaded(saved(hidden_size=128, intermediate_size=128), packs, torch.bfloat16)
    states = [state for layer in model.modules() for state in vars(layer).get("quant_states", {}).values()]
    held = sum(each.nbytes for each in model.parameters()) + sum(each.scales.nbytes for each in states)
    unpacked = 2 * (4 * 256 * 128 if packs else 64 * 128)
    shape = shape_in_pod(AutoConfig.from_pretrained(model.name_or_path), False)
    shape = shape if packs else under_earlier_rules(QLORA, shape)
    assert frozen_bytes(QLORA, shape, 2) == pytest.approx(held + unpacked, rel=0.01)


@pytest.mark.parametrize("loading", [None, 2, 4])
@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_run_is_loaded_and_merged_as_it_was_trained(
    family, is_streamed, loading, saved, tmp_path, capsys, monkeypatch
):
    if not is_streamed:
        monkeypatch.setattr("trainer.local.merge_streamed.BEYOND_LORA", ["target_parameters"])
    folder, run = saved(family), tmp_path / "run"
    finished_run(run, folder, "qlora", target_modules=["lm_head"])
    description = json.loads((run / "run.json").read_text()) | {
        "loading": loading,
        "format": 2 if loading else 1,
    }
    (run / "run.json").write_text(json.dumps({k: v for k, v in description.items() if v is not None}))
    trained = adapted(base=reference(folder) if loading == 4 else loaded(folder, packs=False))
    for name, bias in trained.named_parameters():
        if name.endswith("_proj_bias"):  # as they are in the files
            bias.data.zero_()
    trained.save_pretrained(run / "model")
    expected = logits(trained)
    assert_close(logits(load_to_generate(find_origin(str(run / "model"), False), QLORA, "fp32")), expected)
    merge(run / "model", QLORA, "fp32", tmp_path / "merged")
    assert ("loading the whole model" not in capsys.readouterr().err) == is_streamed
    merged = plain_loader(trained.config).from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(logits(merged), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("merger", [StreamedMerge, WholeMerge])
def test_a_merge_quantises_from_the_precision_that_the_run_loaded(merger, saved, tmp_path):
    """The files are in fp32, and from that some weights would round to a neighbouring value of NF4."""
    folder = saved()
    finished_run(tmp_path, folder, "qlora", target_modules=["lm_head"])
    described = json.loads((tmp_path / "run.json").read_text()) | {"loading": 4, "precision": "bf16"}
    (tmp_path / "run.json").write_text(json.dumps(described))
    merged = merger(find_origin(str(tmp_path / "model"), False), QLORA).merge().model.layers[0]
    trained = loaded(folder, dtype=torch.bfloat16).dequantize().model.layers[0]
    for weight in map(attrgetter, ("mlp.experts.down_proj", "self_attn.q_proj.weight")):
        assert torch.equal(weight(merged), weight(trained).float())


def test_plain_peft_loads_the_adapter_with_its_divided_rank(saved, tmp_path):
    """The dense layer's `gate_proj` and `up_proj` have PEFT add a pattern of its own."""
    folder = saved("qwen3_moe", mlp_only_layers=[0])
    model = adapted(base=loaded(folder), rank=8)
    unfold_experts(model)
    model.save_pretrained(tmp_path / "adapter")
    plain = PeftModel.from_pretrained(reference(folder), tmp_path / "adapter", strict_adapter_check="error")
    assert_close(logits(plain), logits(model))
    dense, sparse = (layer.mlp for layer in plain.get_base_model().model.layers)
    layers = dense.up_proj, sparse.experts, sparse.experts.base_layer
    assert [(each.r["default"], each.lora_alpha["default"]) for each in layers] == [(8, 5), (4, 5), (4, 5)]
