"""Lists the model families, with all that their configs don't say. A new one is one row of `FAMILIES`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Architecture:
    """The traits of a family's layers that its relatives share, as `qwen3_next` does those of `qwen3`."""

    qk_norm: Literal["head", "whole"] | None = None
    """Whether queries and keys are normalised: each head by itself, or all together."""
    norms: int = 2
    """In a layer. With four, the results of attention and of the MLP have theirs too."""
    adapts_routers: bool = True
    """In most mixtures PEFT also adapts the routers, and doubles the rank of `gate_up_proj`."""
    folds_experts: bool = False
    """Whether its experts lack transformers' interface, so that PEFT adds their adapters to the weights."""
    rotates_together: bool = True
    """Whether one call applies the rotary embedding to queries and keys, so that it can be fused."""

    def norm_parameters(self, hidden: int, head: int, queries: int, keys: int) -> int:
        return self.norms * hidden + {"head": 2 * head, "whole": queries + keys, None: 0}[self.qk_norm]

    def further_norm_inputs(self, hidden: int, queries_and_keys: int) -> int:
        """Counts the values of a token that a layer's norms keep, beyond those of a Llama's."""
        return (self.norms - 2) * hidden + (queries_and_keys if self.qk_norm else 0)


@dataclass(frozen=True)
class Family:
    """The models of one `model_type`. The defaults suit one that we know nothing of."""

    name: str
    architecture: Architecture = field(default_factory=Architecture)
    fast: bool = False
    """Whether it takes the fast path, on which a test holds its loss and gradients against the plain path's.
    A recurrent one can't: a state would cross from one packed row into the next."""
    built_like: Literal["llama", "phi3", "gpt2"] | None = None
    """If set, its config gives its sizes. Otherwise they are counted from its weights."""
    config_defaults: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """Those that differ from Llama's."""
    biases: tuple[str, ...] = ("attention_bias",)
    """The keys for biases that it heeds in its config, or `qkv` for those that it always has."""
    vllm_adapts: bool = False
    """Whether all its layers in vLLM take an adapter. Any other is served merged, which always fits."""
    offset_norms: bool = False
    """Whether its norms' weights are offsets from 1."""
    overflows_in_fp16: bool = False
    takes_flash: bool = True
    has_sinks: bool = False
    """SDPA doesn't take these."""
    unadapted: tuple[str, ...] = ()
    """The layers that PEFT refuses to adapt, as it does Mamba's `out_proj`."""

    @staticmethod
    def of(model_type: object) -> "Family":
        """One without a row has the architecture of the longest name that it begins with."""
        if (name := str(model_type)) in FAMILIES:
            return FAMILIES[name]
        relative = max(filter(name.startswith, FAMILIES), key=len, default=None)
        return Family(name, FAMILIES[relative].architecture) if relative else Family(name)

    def __str__(self) -> str:
        return self.name

    def why_plain(self) -> str | None:
        return None if self.fast else f"the fast path doesn't know {self} models"

    def bias_parameters(self, config: Mapping[str, Any], qkv: int, hidden: int, inner: int) -> int:
        """Counts those of one layer that is built like Llama's."""
        sizes = {"qkv": qkv, "attention_bias": qkv + hidden, "mlp_bias": 2 * inner + hidden}
        return sum(sizes[key] for key in self.biases if key == "qkv" or config.get(key))


_TIED = {"tie_word_embeddings": True}
_BOTH_BIASES = "attention_bias", "mlp_bias"
_QWEN3, _QWEN3_LATER = Architecture("head"), Architecture("head", adapts_routers=False)
_PLAIN_EXPERTS = Architecture(adapts_routers=False)
_LLAMA = Family("llama", fast=True, built_like="llama", vllm_adapts=True)
_GEMMA = replace(_LLAMA, name="gemma", config_defaults=_TIED | {"head_dim": 256}, offset_norms=True)
_GEMMA3 = replace(_GEMMA, name="gemma3_text", architecture=Architecture("head", 4), overflows_in_fp16=True)
_GEMMA4 = Architecture("head", 4, adapts_routers=False, rotates_together=False)
_CAPPED = {**_GEMMA.config_defaults, "attn_logit_softcapping": 50.0}

FAMILIES = {
    family.name: family
    for family in (
        Family("falcon_h1", unadapted=("out_proj",)),
        _GEMMA,
        replace(_GEMMA, name="gemma2", architecture=Architecture(norms=4), config_defaults=_CAPPED),
        replace(_GEMMA3, name="gemma3", built_like=None, vllm_adapts=False),
        _GEMMA3,
        Family("gemma3n", _GEMMA3.architecture, overflows_in_fp16=True),
        Family("gemma3n_text", _GEMMA3.architecture, overflows_in_fp16=True),
        Family("gemma4", _GEMMA4, fast=True, takes_flash=False),
        Family("gemma4_text", _GEMMA4, fast=True, takes_flash=False),
        Family("gpt2", fast=True, built_like="gpt2"),
        Family("gpt_oss", _PLAIN_EXPERTS, fast=True, has_sinks=True),
        replace(_LLAMA, name="granite", architecture=_PLAIN_EXPERTS, biases=_BOTH_BIASES),
        Family("idefics3", fast=True),
        replace(_LLAMA, biases=_BOTH_BIASES),
        Family("llama4", replace(_PLAIN_EXPERTS, folds_experts=True)),
        Family("ministral3", fast=True),
        replace(_LLAMA, name="mistral", biases=()),
        Family("mistral3", fast=True),
        Family("mixtral", fast=True),
        Family("nemotron_h", _PLAIN_EXPERTS, unadapted=("out_proj",)),
        Family("olmo2", Architecture("whole"), fast=True, built_like="llama"),
        replace(_LLAMA, name="phi3", built_like="phi3", biases=()),
        replace(_LLAMA, name="qwen2", biases=("qkv",)),
        replace(_LLAMA, name="qwen3", architecture=_QWEN3, config_defaults={"head_dim": 128}),
        Family("qwen3_5", _QWEN3_LATER),
        Family("qwen3_moe", _QWEN3, fast=True),
        Family("qwen3_vl", _QWEN3_LATER, fast=True),
        Family("smollm3", fast=True, built_like="llama", config_defaults=_TIED, biases=_BOTH_BIASES),
    )
}
