"""The fast path against plain transformers and PEFT, in one process."""

import re
from dataclasses import replace
from functools import cache, partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch._subclasses import FakeTensorMode
from transformers import AutoConfig
from trl.trainer.utils import add_fused_lm_head

from tests.fixtures.architectures import GEMMA_4, TOWERS, WINDOWED, family_config, plain_loader
from trainer.fast import head, linear, native
from trainer.fast.forward import ROW_MULTIPLE, pack_for, speed_up
from trainer.model.kernels import FUSED
from trainer.model.loading import load_base
from trainer.model.origin import find_origin
from trainer.spec.families import FAMILIES

pytestmark = pytest.mark.slow

VOCABULARY = 97
WINDOW = {"sliding_window": 21}
CAPS = {"attn_logit_softcapping": 0.7, "final_logit_softcapping": 3.0}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
GEMMA_4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 2,
    "moe_intermediate_size": 16,
}
MINISTRAL_ROPE = {"rope_type": "default", "rope_theta": 1e4, "llama_4_scaling_beta": 0.5}
MINISTRAL_ROPE |= {"original_max_position_embeddings": 16}
# What sets each family apart is switched on.
SETTINGS = {
    "gemma": {"head_dim": 16, "num_key_value_heads": 1},
    "gemma2": {"head_dim": 8, **WINDOW, **CAPS},
    "gemma3_text": {"head_dim": 8, **WINDOW, "layer_types": ["sliding_attention", "full_attention"]},
    "gemma3": {"head_dim": 8, **WINDOW},
    "gemma4": {
        **WINDOW,
        "head_dim": 8,
        "global_head_dim": 16,
        "num_hidden_layers": 3,
        "num_kv_shared_layers": 1,
        "layer_types": [*WINDOWED["layer_types"], "full_attention"],
    },
    "gemma4_text": {
        **GEMMA_4,
        **GEMMA_4_EXPERTS,
        "head_dim": 8,
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "final_logit_softcapping": 3.0,
    },
    "gpt_oss": WINDOW,
    "ministral3": {"head_dim": 8, "rope_parameters": MINISTRAL_ROPE},
    "gpt2": {"attn_pdrop": 0, "resid_pdrop": 0, "embd_pdrop": 0, "scale_attn_by_inverse_layer_idx": True},
    "granite": {"logits_scaling": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    "llama": {"tie_word_embeddings": True, "mlp_bias": True},
    "mistral": WINDOW,
    "mixtral": EXPERTS | WINDOW,
    "phi3": {"sliding_window": 5},
    "qwen2": {**WINDOW, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3": {"head_dim": 16},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "smollm3": {"no_rope_layer_interval": 2},
}
NEWER = (
    "gemma3",
    "gemma4",
    "gpt_oss",
    "idefics3",
    "mistral3",
    "qwen3_vl",
)  # built as in the tests of each family
WHOLE_TILES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32}
LLAMA_8B_LAYERS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32}
LLAMA_8B_LAYERS |= {"num_key_value_heads": 8, "vocab_size": 32000}
DEVICES = [
    "cpu",
    pytest.param(
        "cuda",
        marks=[pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")],
    ),
]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that these short rows take several chunks."""
    monkeypatch.setattr(head, "HEAD_TOKENS", 48)


@pytest.fixture(params=["oneDNN's", "ours"])
def products(request, monkeypatch):
    """Whose kernel multiplies by the weights. Runs take ours only in bf16, on some CPUs."""
    monkeypatch.setattr(linear, "beats_onednn", lambda _: request.param == "ours")


def build(family, method, fast=None, device="cpu", dropout=0.0, rank=4, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "vocab_size": VOCABULARY, "pad_token_id": None}
    sizes |= SETTINGS.get(family, {}) | settings
    if family in NEWER:
        config = family_config(family, **sizes | {"pad_token_id": 0, "initializer_range": 0.02})
    else:
        config = AutoConfig.for_model(family, **sizes)
    torch.manual_seed(0)
    with torch.device(device):
        model = plain_loader(config).from_config(config, attn_implementation="eager")
    add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    if method == "lora":
        adapter = LoraConfig(
            r=rank,
            lora_alpha=12,
            lora_dropout=dropout,
            target_modules="all-linear",
            fan_in_fan_out=family == "gpt2",
            exclude_modules=f".*({TOWERS}).*",
        )
        model = get_peft_model(model, adapter)
    for parameter in model.parameters():  # norms, biases and adapters start at values that hide mistakes
        parameter.data.add_(torch.randn_like(parameter) * 0.15 * 32 / sizes["hidden_size"])
    if fast == "native" and (missing := native.why_missing()):
        pytest.skip(missing)
    if fast:
        proven = FUSED if device == "cuda" else ()
        speed_up(
            model, fast, native=fast == "native", own_head=fast == "native" or bool(proven), proven=proven
        )
    return model.to(device).train()


def batch(device="cpu"):
    """Rows that begin alike, repeat each other, end unlabelled, have no label, or are padded in front."""
    ids = torch.randint(VOCABULARY, (7, 70), generator=torch.Generator().manual_seed(1))
    ids[1, :40], ids[2], ids[3, :9] = ids[0, :40], ids[0], ids[0, :9]
    mask, labels = torch.zeros_like(ids), torch.full_like(ids, -100)
    spans = (0, 5, 70, 70), (0, 30, 55, 55), (0, 3, 33, 33), (0, 12, 20, 41), (0, 1, 2, 2), (6, 9, 50, 50)
    for row, (start, first, last, end) in enumerate([*spans, (0, 0, 0, 8)]):
        mask[row, start:end], labels[row, first:last] = 1, ids[row, first:last]
    return {"input_ids": ids.to(device), "attention_mask": mask.to(device), "labels": labels.to(device)}


def plain_scores(model, inputs):
    """From the full logits, with none of TRL's code or ours."""
    logits = (
        model(input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits[:, :-1].float()
    )
    targets, log_probs = inputs["labels"][:, 1:], logits.log_softmax(dim=-1)
    scores = {
        "log_probs": log_probs.gather(2, targets.clamp(min=0)[..., None])[..., 0],
        "entropy": -(log_probs.exp() * log_probs).sum(dim=-1),
        "is_top1": logits.argmax(dim=-1) == targets,
    }
    return {name: values * (targets != -100) for name, values in scores.items()}


def gradients(model, log_probs):
    """Of a loss that weighs each token differently."""
    weights = torch.linspace(0.5, 1.5, log_probs.numel(), device=log_probs.device).view_as(log_probs)
    (log_probs * weights).mean().backward()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {name: parameter.grad for name, parameter in trained.items() if not re.search(TOWERS, name)}


def assert_same(plain, fast, inputs):
    expected, found = plain_scores(plain, inputs), fast(**inputs, fused_lm_head=True)
    for name, values in expected.items():
        torch.testing.assert_close(found[name], values, atol=2e-5, rtol=1e-5, check_dtype=False)
    expected = gradients(plain, expected["log_probs"])
    assert max(gradient.abs().max() for gradient in expected.values()) > 1e-3
    found = gradients(fast, found.log_probs)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        # An entry whose terms cancel keeps their rounding, which differs between CPUs. So its tolerance
        # follows the largest entry, and not its own size.
        assert (found[name] - gradient).abs().max() <= 2e-6 + 1e-4 * gradient.abs().max(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.fast])
def test_loss_and_gradients_equal_the_plain_paths(family, method, device):
    kernel = "native" if device == "cpu" else "efficient"
    assert_same(
        build(family, method, device=device), build(family, method, kernel, device=device), batch(device)
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "granite", "qwen2", "gpt2", "gpt_oss"])
@pytest.mark.parametrize(("kernel", "method"), [("sdpa", "lora"), ("eager", "full")])
def test_so_do_those_of_pytorchs_kernels_and_trls_head(family, kernel, method, monkeypatch):
    monkeypatch.setitem(ROW_MULTIPLE, "cpu", ROW_MULTIPLE["cuda"])
    assert_same(build(family, method), build(family, method, kernel), batch())


@pytest.mark.parametrize(("rank", "heads"), [(4, 1), (16, 2), (20, 4), (40, 2)])
def test_so_do_those_of_layers_that_fill_the_kernels_tiles(rank, heads, products):
    sizes = {"hidden_size": 128, "intermediate_size": 192, "head_dim": 64 // heads}
    sizes |= {"num_attention_heads": 2 * heads, "num_key_value_heads": heads, "rank": rank}
    assert_same(build("llama", "lora", **sizes), build("llama", "lora", "native", **sizes), batch())


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_none_of_the_plain_steps_is_left_in_a_model_as_the_trainer_loads_it(family, tmp_path):
    build(family, "full", **WHOLE_TILES).save_pretrained(tmp_path)
    build(family, "full", "native")  # skips without a compiler
    model = load_base(find_origin(str(tmp_path), trust_remote_code=False), trust_remote_code=False)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear"))
    speed_up(model, "native", native=True, own_head=True)
    with torch.profiler.profile() as profile:
        model.train()(**batch(), fused_lm_head=True).loss.backward()
    steps = {event.key.removeprefix("aten::") for event in profile.key_averages()}
    assert "mm" in steps and not steps & {"pow", "silu", "gelu", "softmax", "exp", "bmm", "addmm_"}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_attention_takes_dropout(family):
    assert_same(build(family, "full"), build(family, "full", "native", attention_dropout=1e-12), batch())
    model = build(family, "full", "native", attention_dropout=0.5)
    assert model(**batch(), fused_lm_head=True).loss != model(**batch(), fused_lm_head=True).loss


@pytest.mark.parametrize(("sizes", "kernel"), [({}, "native"), (WHOLE_TILES, "native"), ({}, "sdpa")])
def test_an_adapters_dropout_draws_what_pefts_does(sizes, kernel, products):
    """Rows that aren't packed have the same shape on both paths, and so the same draws."""
    found, inputs = [], {name: values[:, :64] for name, values in batch().items()}
    for fast in None, kernel:
        model = build("llama", "lora", fast, dropout=0.3, **sizes)
        found.append(gradients(model, plain_scores(model, inputs)["log_probs"]))
    torch.testing.assert_close(*found, atol=2e-6, rtol=1e-4)


@pytest.mark.parametrize("threads", [1, 3, 40])
@pytest.mark.parametrize("method", ["lora", "full"])
def test_any_number_of_threads_gives_the_same(threads, method, products, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    plain, fast = (build("mistral", method, kernel, **WHOLE_TILES) for kernel in (None, "native"))
    torch.set_num_threads(threads)
    assert_same(plain, fast, batch())


def test_the_kernels_work_without_this_cpus_instructions(monkeypatch):
    monkeypatch.setattr(native, "FLAGS", tuple(flag for flag in native.FLAGS if flag != "-march=native"))
    monkeypatch.setattr(native, "_library", cache(native._library.__wrapped__))
    monkeypatch.setattr(linear, "beats_onednn", lambda dtype: dtype == torch.float32)
    for method in "lora", "full":
        models = (build("gemma2", method, kernel, **WHOLE_TILES) for kernel in (None, "native"))
        assert_same(*models, batch())
        test_bf16_is_no_further_from_fp32_than_on_the_plain_path("cpu", "native", WHOLE_TILES, method)


def test_a_weight_that_is_not_a_number_reaches_the_loss():
    for name, _ in build("llama", "full").named_parameters():
        model = build("llama", "full", "native")
        model.get_parameter(name).data[-1] = torch.nan
        with torch.autocast("cpu", torch.bfloat16):
            assert model(**batch(), fused_lm_head=True).loss.isnan(), name


def test_a_trained_layers_gradient_is_summed_over_many_tokens(products):
    plain, fast = (build("llama", "full", kernel, **WHOLE_TILES) for kernel in (None, "native"))
    ids = torch.randint(VOCABULARY, (4, 300), generator=torch.Generator().manual_seed(2))
    assert_same(plain, fast, {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids})


def test_a_micro_batch_packed_on_the_host_never_waits_for_the_device():
    """Reading a value of a fake tensor raises. Only shapes are worked out: the kernels need a GPU."""
    model, packed = build("mistral", "lora"), pack_for("flash", None, batch())
    speed_up(model, "flash", native=False, own_head=True)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        tensors = {
            name: fake.from_tensor(each) for name, each in vars(packed).items() if torch.is_tensor(each)
        }
        scores = model(packed=replace(packed, **tensors), fused_lm_head=True)
        scores.loss.backward()
    assert len(scores.log_probs) == (batch()["labels"][:, 1:] != -100).sum()


def test_recomputing_gives_the_same():
    fast = build("qwen3", "lora", "native")
    fast.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": False})
    assert_same(build("qwen3", "lora"), fast, batch())


@pytest.mark.parametrize("kernel", ["native", "sdpa"])
def test_changing_one_row_leaves_its_neighbours_losses_as_they_are(kernel):
    model, inputs = build("llama", "lora", kernel), batch()
    before = model(**inputs, fused_lm_head=True).log_probs
    for row in range(6):
        changed = {name: values.clone() for name, values in inputs.items()}
        changed["input_ids"][row] = (changed["input_ids"][row] + 1) % VOCABULARY
        moved = (model(**changed, fused_lm_head=True).log_probs - before).abs().amax(dim=1) > 1e-5
        assert moved.nonzero().tolist() == [[row]]


def test_a_batch_without_a_label_has_no_gradient():
    model, inputs = build("llama", "full", "native"), batch()
    log_probs = model(**inputs | {"labels": inputs["labels"] * 0 - 100}, fused_lm_head=True).log_probs
    assert not any(gradient.any() for gradient in gradients(model, log_probs).values())


@pytest.mark.parametrize("method", ["lora", "full"])
@pytest.mark.parametrize(
    ("device", "kernel", "sizes"),
    [
        ("cpu", "native", WHOLE_TILES),
        ("cpu", "sdpa", WHOLE_TILES),
        *(pytest.param("cuda", name, LLAMA_8B_LAYERS, marks=DEVICES[1].marks) for name in ("sdpa", "flash")),
    ],
)
def test_bf16_is_no_further_from_fp32_than_on_the_plain_path(device, kernel, sizes, method):
    def flat(fast, bf16):
        model, inputs = build("mistral", method, fast, device=device, **sizes), batch(device)
        for parameter in model.parameters():
            if bf16 and not parameter.requires_grad:
                parameter.data = parameter.data.bfloat16()
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            scores = model(**inputs, fused_lm_head=True) if fast else plain_scores(model, inputs)
        return torch.cat([gradient.flatten() for gradient in gradients(model, scores["log_probs"]).values()])

    exact = flat(None, False)
    assert 0 < (flat(kernel, True) - exact).norm() < 1.25 * (flat(None, True) - exact).norm()
