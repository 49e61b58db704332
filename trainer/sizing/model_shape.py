"""Defines a model's sizes, and works them out from config.json for families like Llama or GPT-2."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from trainer.sizing.images import VisionTower
from trainer.spec import Lora
from trainer.spec.families import Family

UNPACKED = "mxfp4", "fp8"  # formats without a backward pass, which are dequantised when they load
ATTENTION = "q_proj", "k_proj", "v_proj", "qkv_proj", "o_proj", "c_attn"


class UnknownShape(Exception):
    """The error for a model whose config or weights don't say how large it is."""


class Matrix(NamedTuple):
    """The language model's matrices of one name and size."""

    name: str  # the last two parts of it, such as mlp.up_proj
    inputs: int
    outputs: int
    experts: int  # how many are stacked in one weight; 0 for an ordinary layer
    copies: int  # in all layers and experts


@dataclass(frozen=True)
class ModelShape:
    """A model's dimensions and parameter counts, from which its memory and speed are estimated."""

    family: Family
    parameters: int
    embedding_parameters: int
    """With those of the output layer, unless the two are tied."""
    vocabulary: int
    layers: int
    hidden: int
    heads: int
    linears: tuple[tuple[str, int, int], ...]
    """Of one layer: the name, the inputs and the outputs."""
    kept: int
    """How many values a layer keeps of each token for the backward pass, apart from attention scores."""
    spared: int
    """How many of those the fast path's kernels for a CPU do without."""
    attention_dropout: bool
    capped_scores: bool
    """Only eager attention applies the cap."""
    expert_parameters: int = 0
    """Those of a mixture's routed experts."""
    routed_share: float = 1
    """The share of the experts that one token is routed to."""
    experts_per_token: int = 0
    """Their number, or 0 if the config doesn't say."""
    quantises_experts: bool = True
    """Whether QLoRA does, which it doesn't in a run that began under earlier rules for loading."""
    expert_rank: int | None = None
    """The rank of each expert's adapter, if an earlier adapter or those rules fix it."""
    tower_parameters: int = 0
    """Those of the vision and audio towers, with their projectors."""
    tower: VisionTower | None = None
    """The vision tower's sizes, in a run whose rows have images."""
    matrices: tuple[Matrix, ...] = ()
    tied: bool = False
    stored_bits: int | None = None
    """Of each weight, in a model that is quantised already and stays so."""
    adapter: Lora | None = None
    """The settings of an earlier adapter, which a run trains further."""
    token_rows: int = 0
    """How many single rows of the embeddings that adapter holds."""

    @property
    def active_parameters(self) -> int:
        """What one token of text passes through, with all of `embedding_parameters`."""
        idle = round(self.expert_parameters * (1 - self.routed_share))
        return self.parameters - self.tower_parameters - idle

    @property
    def cached_values(self) -> int:
        """The keys and values that generation keeps of one token. Without a `k_proj`, an upper bound."""
        return (
            2 * self.layers * next((size for name, _, size in self.linears if name == "k_proj"), self.hidden)
        )

    def layer_names(self) -> list[str] | None:
        """Returns transformers' names for the layers that can be adapted, if the config tells them."""
        if not self.family.built_like:
            return None
        tables, layers = ["model.embed_tokens"], "model.layers"
        if self.family.built_like == "gpt2":
            tables, layers = ["transformer.wte", "transformer.wpe"], "transformer.h"
        numbers = range(min(self.layers, 1000))
        return [*tables, *(f"{layers}.{n}.{each.name}" for n in numbers for each in self.matrices)]


def shape_of(config: Mapping[str, Any]) -> ModelShape:
    family = Family.of(config.get("model_type"))
    if not family.built_like:
        raise UnknownShape(f"its model_type is {family}")
    if config.get("quantization_config"):
        raise UnknownShape("its weights are quantised already")
    return _gpt2(config) if family.built_like == "gpt2" else like_llama({**family.config_defaults, **config})


def stored_bits(config: Mapping[str, Any]) -> int | None:
    stated = config.get("quantization_config")
    if not stated or stated.get("quant_method") in UNPACKED:
        return None
    groups = [group.get("weights") or {} for group in (stated.get("config_groups") or {}).values()]
    bits = stated.get("bits") or next((group.get("num_bits") for group in groups), None)
    return int(bits or (8 if stated.get("load_in_8bit") else 4))


def roughly(config: Mapping[str, Any], parameters: int) -> ModelShape:
    """Takes a model whose layers can't be told apart for a Llama of its size."""
    text = {**config, **(config.get("text_config") or {})}
    hidden = max(64, round((parameters / 12 * 128) ** (1 / 3)))  # with a layer for each 128 of its width
    usual = {"hidden_size": hidden, "num_hidden_layers": -(-hidden // 128), "vocab_size": 32_000}
    usual |= {"num_attention_heads": -(-hidden // 128), "intermediate_size": 3 * hidden}
    stated = {key: size for key in usual if type(size := text.get(key)) is int and size > 0}
    shape = like_llama(usual | stated | {"tie_word_embeddings": True})
    return replace(
        shape,
        family=Family.of(config.get("model_type")),
        parameters=parameters,
        embedding_parameters=min(parameters, shape.embedding_parameters),
        stored_bits=stored_bits(config),
    )


def like_llama(config: Mapping[str, Any]) -> ModelShape:
    family = Family.of(config.get("model_type"))
    hidden, heads = _size(config, "hidden_size"), _size(config, "num_attention_heads")
    inner, head = _size(config, "intermediate_size"), _size(config, "head_dim", hidden // heads)
    queries, keys = heads * head, _size(config, "num_key_value_heads", heads) * head
    linears = {"o_proj": (queries, hidden), "down_proj": (inner, hidden)}
    if family.built_like == "phi3":
        linears |= {"qkv_proj": (hidden, queries + 2 * keys), "gate_up_proj": (hidden, 2 * inner)}
    else:
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys, "gate_proj": inner, "up_proj": inner}
        linears |= {name: (hidden, size) for name, size in outputs.items()}
    # Before and after two norms; queries, keys, values and their result; gate, activation, up and product.
    kept = 4 * hidden + 4 * queries + 4 * inner
    tables = _size(config, "vocab_size") * (1 if config.get("tie_word_embeddings") else 2)
    shape = _shape(config, _size(config, "num_hidden_layers"), hidden, heads, linears, kept, tables)
    norms = family.architecture.norm_parameters(hidden, head, queries, keys)
    biases = family.bias_parameters(config, queries + 2 * keys, hidden, inner)
    return replace(
        shape,
        parameters=shape.parameters + shape.layers * (norms + biases) + hidden,
        spared=2 * (queries - keys) + inner * ("gate_proj" in linears),
    )


def _gpt2(config: Mapping[str, Any]) -> ModelShape:
    hidden = _size(config, "n_embd")
    inner = _size(config, "n_inner", 4 * hidden)
    linears = {
        "c_attn": (hidden, 3 * hidden),
        "attn.c_proj": (hidden, hidden),
        "c_fc": (hidden, inner),
        "mlp.c_proj": (inner, hidden),
    }
    kept = 10 * hidden + 5 * inner  # as Llama, with two dropout masks, and a GELU computed in steps
    tables = _size(config, "vocab_size") + _size(config, "n_positions")
    config = {**config, "attention_dropout": config.get("attn_pdrop", 0.1), "tie_word_embeddings": True}
    shape = _shape(config, _size(config, "n_layer"), hidden, _size(config, "n_head"), linears, kept, tables)
    vectors = shape.layers * (9 * hidden + inner) + 2 * hidden  # of the norms and biases
    return replace(shape, parameters=shape.parameters + vectors)


def _shape(
    config: Mapping[str, Any],
    layers: int,
    hidden: int,
    heads: int,
    linears: dict[str, tuple[int, int]],
    kept: int,
    table_rows: int,
) -> ModelShape:
    in_a_layer = sum(inputs * outputs for inputs, outputs in linears.values())
    return ModelShape(
        family=Family.of(config.get("model_type")),
        parameters=table_rows * hidden + layers * in_a_layer,
        embedding_parameters=table_rows * hidden,
        vocabulary=_size(config, "vocab_size"),
        layers=layers,
        hidden=hidden,
        heads=heads,
        linears=tuple((name, *sizes) for name, sizes in linears.items()),
        kept=kept,
        spared=0,
        attention_dropout=bool(config.get("attention_dropout")),
        capped_scores=bool(config.get("attn_logit_softcapping")),
        matrices=tuple(Matrix(_with_block(name), *sizes, 0, layers) for name, sizes in linears.items()),
        tied=bool(config.get("tie_word_embeddings")),
    )


def _with_block(name: str) -> str:
    block = "attn" if name == "c_attn" else "self_attn" if name in ATTENTION else "mlp"
    return name if "." in name else f"{block}.{name}"


def _size(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if config.get(key) is None else config[key]
    if type(value) is not int or not 0 < value < 2**31:
        raise UnknownShape(f"its config.json has no usable {key}")
    return value
