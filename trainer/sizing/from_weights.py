"""Works out any model's sizes from the names and shapes of its weights, in its files or its class."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from trainer.sizing.model_shape import Matrix, ModelShape, UnknownShape, stored_bits
from trainer.spec.families import Family
from trainer.spec.training import EXPERTS

Weights = Mapping[str, Sequence[int]]

TABLE = re.compile(r"(^|\.)(embed_tokens\w*|(word_|tok_)?embeddings?|embed_in|wte|wpe)\.weight$")
HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.\w+$")
# What files hold beside parameters: buffers, quantisation's scales, and layers for speculative decoding.
NO_PARAMETER = re.compile(
    r"^mtp\.|\.(attn\.bias|attention\.bias|masked_bias|inv_freq|position_ids|e_score_correction_bias|layer_scalar"
    r"|(in|out)put_(min|max|scale)|std_(bias|scale)|weight_(scale\w*|shape|format|zero_point)|activation_scale"
    r"|\w*scales|\w*_scale_inv|qzeros|g_idx|SCB|weight\..+)$"
)
NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(\w+)\.weight")
FUSED_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
ROUTED = "num_experts_per_tok", "top_k_experts", "num_experts_per_token", "moe_topk", "moe_k"
USUAL_HEAD, USUAL_CHUNK = 128, 64
# Fitted to the tensors that autograd saves in Qwen 3.5, Falcon-H1 and Nemotron-H, in bf16.
SCAN_SCORES, SCAN_WIDTHS = 18, 24


def shape_from_weights(config: Mapping[str, Any], weights: Weights) -> ModelShape:
    """`config` may lack any key that is at its default, so it gives only what the weights can't."""
    text = _of_text(config)
    weights = _parameters(
        weights, text, tied=config.get("tie_word_embeddings", text.get("tie_word_embeddings"))
    )
    tables = {name: sizes for name, sizes in weights.items() if TABLE.search(name) and len(sizes) == 2}
    if not tables:
        raise UnknownShape("its weights have no embeddings under a usual name")
    main = max(tables, key=lambda name: ("per_layer" not in name, tables[name][0]))
    (vocabulary, hidden), home = tables[main], "".join(f"{part}." for part in main.split(".")[:-2])
    alone = not any(key.endswith(("vision_config", "audio_config")) for key in config)
    own = {n: sizes for n, sizes in weights.items() if alone or n.startswith(home) or HEAD.search(n)}
    outer = {name for name in own if name in tables or HEAD.search(name)}
    matrices = _matrices({name: own[name] for name in own if name not in outer}, hidden)
    if not matrices:
        raise UnknownShape("its weights have no layers")
    layers = len({found[0] for name in own if (found := NUMBER.search(name))}) or 1
    experts = max((each.experts for each in matrices), default=0)
    routed = experts_per_token(config)
    share = min(1, (routed or experts) / experts) if experts else 1
    # As in a Llama, a layer keeps about twice what its matrices put out.
    outputs = sum(each.outputs * each.copies * (share if each.experts else 1) for each in matrices)
    return ModelShape(
        family=Family.of(config.get("model_type")),
        parameters=_total(weights),
        embedding_parameters=_total({name: own[name] for name in outer}),
        vocabulary=vocabulary,
        layers=layers,
        hidden=hidden,
        heads=_count(text, "num_attention_heads") or -(-hidden // USUAL_HEAD),
        linears=tuple(dict.fromkeys((m.name.rpartition(".")[2], m.inputs, m.outputs) for m in matrices)),
        kept=round((2 * outputs + _scanned(own, text)) / layers) + 2 * hidden,
        spared=0,
        attention_dropout=bool(text.get("attention_dropout")),
        capped_scores=bool(text.get("attn_logit_softcapping")),
        expert_parameters=_total({name: sizes for name, sizes in own.items() if ".experts." in name}),
        routed_share=share,
        experts_per_token=routed,
        tower_parameters=_total(weights) - _total(own),
        matrices=matrices,
        tied=not any(map(HEAD.search, own)),
        stored_bits=stored_bits(config),
    )


def experts_per_token(config: Mapping[str, Any]) -> int:
    """Returns 0 if the config doesn't say."""
    return next((count for key in ROUTED if (count := _count(_of_text(config), key))), 0)


def _of_text(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return {**config, **inner} if isinstance(inner := config.get("text_config"), dict) else config


def _parameters(weights: Weights, text: Mapping[str, Any], tied: Any) -> dict[str, Sequence[int]]:
    """Leaves out what the class doesn't load, and a tied head, which some files hold a copy of."""
    extra = _count(text, "num_nextn_predict_layers") and _count(text, "num_hidden_layers")
    return {
        name: sizes
        for name, sizes in weights.items()
        if not NO_PARAMETER.search(name)
        and not (tied and HEAD.search(name) and len(sizes) == 2)
        and not (extra and (found := NUMBER.search(name)) and int(found[0]) >= extra)
    }


def _scanned(weights: Weights, text: Mapping[str, Any]) -> int:
    """Counts what the recurrent layers' scans keep of a token. The image has no fused kernel for them."""
    chunk = _count(text, "mamba_chunk_size") or _count(text, "chunk_size") or USUAL_CHUNK
    scans = {name.removesuffix("A_log"): sizes for name, sizes in weights.items() if name.endswith(".A_log")}
    widths = (weights.get(f"{name}out_proj.weight", (0,))[-1] for name in scans)
    return SCAN_SCORES * chunk * sum(sizes[0] for sizes in scans.values()) + SCAN_WIDTHS * sum(widths)


def _matrices(weights: Weights, hidden: int) -> tuple[Matrix, ...]:
    found: Counter[tuple[str, int, int, int]] = Counter()
    for name, sizes in _with_fused_experts(weights).items():
        short = ".".join(part for part in name.removesuffix(".weight").split(".")[-2:] if not part.isdigit())
        if EXPERTS.search(name) and len(sizes) > 2 and sizes[0]:
            inner = math.prod(sizes[1:]) // hidden  # Families order the other sizes differently.
            inputs, outputs = (inner, hidden) if name.endswith("down_proj") else (hidden, inner)
            found[short, inputs, outputs, sizes[0]] += sizes[0]
        elif name.endswith(".weight") and len(sizes) == 2:
            found[short, sizes[1], sizes[0], 0] += 1
    return tuple(sorted(Matrix(*key, copies) for key, copies in found.items()))


def _with_fused_experts(weights: Weights) -> dict[str, Sequence[int]]:
    """Stacks the experts that files hold one by one, as transformers does when it loads them."""
    fused: dict[str, Sequence[int]] = {}
    for name, sizes in weights.items():
        if found := ONE_EXPERT.fullmatch(name):
            name = f"{found[1]}.{FUSED_NAMES.get(found[2], found[2])}"
            sizes = (fused.get(name, [0])[0] + 1, *sizes)
        fused[name] = sizes
    for gate in [name for name in fused if name.endswith(".experts.gate_proj")]:
        count, *sizes = fused.pop(gate)
        fused.pop(gate.replace(".gate_proj", ".up_proj"), None)
        fused[gate.replace(".gate_proj", ".gate_up_proj")] = count, 2, *sizes
    return fused


def _total(weights: Weights) -> int:
    return sum(map(math.prod, weights.values()))


def _count(config: Mapping[str, Any], key: str) -> int:
    return value if type(value := config.get(key)) is int and 0 < value < 2**31 else 0
