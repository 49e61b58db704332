"""Holds each GPU kernel against plain PyTorch in fp32, forward and backward, on a small input.

The inputs have the model's own widths, so Triton compiles here the kernels that training will use.
"""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.nn import functional

from trainer.datasets.rows import IGNORED
from trainer.fast.attention import ScoreOptions, attend_packed
from trainer.fast.layers import liger
from trainer.fast.lora import call_on_remade, fuse_adapters
from trainer.fast.packing import pack
from trainer.internals.bitsandbytes import mend_unpacking_on_cpu
from trainer.internals.trl import chunked_scores
from trainer.spec.families import Family

TOKENS, RANK = 96, 16
WIDEST_MLP = 2048  # its weights are held twice, and PyTorch's products are built for no one width
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 2e-2}  # of the error's norm


@dataclass(frozen=True)
class LayerSizes:
    """A model's layer sizes, at which its GPU kernels are checked."""

    hidden: int
    inner: int
    heads: int
    key_heads: int
    head: int
    vocabulary: int
    window: bool = False
    gelu: bool = False
    cap: float = 0.0
    """On the logits."""
    sinks: bool = False
    offset_norms: bool = False
    whole_qk_norms: bool = False
    """Whether queries and keys have norms over all their heads, which are of other widths."""

    @classmethod
    def of(cls, config: Any) -> "LayerSizes":
        family = Family.of(config.model_type)
        config = config.per_layer_config[0] if config.is_heterogeneous else config

        def stated(name: str, default: Any) -> Any:
            return getattr(config, name, None) or default

        hidden, heads = stated("hidden_size", 64), stated("num_attention_heads", 1)
        return cls(
            hidden=hidden,
            inner=stated("intermediate_size", 4 * hidden),
            heads=heads,
            key_heads=stated("num_key_value_heads", heads),
            head=stated("head_dim", hidden // heads),
            vocabulary=stated("vocab_size", 1000),
            window=bool(stated("sliding_window", 0)),
            gelu="gelu" in stated("hidden_activation", stated("hidden_act", "")),
            cap=float(stated("final_logit_softcapping", 0)),
            sinks=family.has_sinks,
            offset_norms=family.offset_norms,
            whole_qk_norms=family.architecture.qk_norm == "whole",
        )


@dataclass(frozen=True)
class KernelCheck:
    """Compares GPU kernels with plain PyTorch, for one model, precision and device."""

    widths: LayerSizes
    dtype: torch.dtype
    device: torch.device
    four_bits: bool = False
    """Whether the weights under the adapters are quantised."""

    def fault_of(self, kernel: str) -> str | None:
        """Returns what is wrong with a kernel, or None if it agrees with PyTorch."""
        checks: dict[str, Callable[[], float]] = {
            "norm": self._norm,
            "gate": self._gate,
            "rotation": self._rotation,
            "head": self._head,
            "lora": self._lora,
        }
        try:
            error = checks.get(kernel, partial(self._attention, kernel))()
        except Exception as failure:  # a missing package, a compiler's error, or a size that it doesn't take
            return f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
        return None if error <= TOLERANCES[self.dtype] else f"it is off by {error:.2%}"

    def _error(
        self,
        kernel: Callable[..., Any],
        plain: Callable[..., Any],
        *shapes: Sequence[int],
        types: Sequence[torch.dtype] = (),
        frozen: int = 0,
    ) -> float:
        """Returns the worst relative error among the results and the inputs' gradients.

        The kernel's inputs have the run's precision, or these `types`. The last `frozen` get no gradient.
        """
        outcomes = []
        for function, own in (
            (kernel, types or [self.dtype] * len(shapes)),
            (plain, [torch.float32] * len(shapes)),
        ):
            draw = torch.Generator(self.device).manual_seed(0)
            random = partial(torch.randn, generator=draw, device=self.device, dtype=self.dtype)
            inputs = [random(*shape).to(dtype) for shape, dtype in zip(shapes, own, strict=True)]
            trained = [x.requires_grad_() for x in inputs[: len(inputs) - frozen]]
            results = function(*(x.clone() for x in inputs))
            loss: Any = sum((x.float() * random(*x.shape)).sum() for x in results if x.requires_grad)
            outcomes.append([*results, *torch.autograd.grad(loss, trained)])
        errors = [(ours.float() - exact).norm() / exact.norm() for ours, exact in zip(*outcomes, strict=True)]
        return torch.stack(errors).max().item()

    def _norm(self) -> float:
        """Triton builds a kernel for each width and pair of types, and another if the weight is frozen.

        A trained weight may be in fp32, and so is the input once the embeddings are trained in fp32.
        """
        widths, offset, half, full = self.widths, float(self.widths.offset_norms), self.dtype, torch.float32
        of_heads = [heads * widths.head for heads in (widths.heads, widths.key_heads)]
        sizes = {widths.hidden, *(of_heads if widths.whole_qk_norms else ())}
        errors = [
            self._error(
                lambda x, weight: [liger().norm(x, weight, 1e-6, offset)],
                lambda x, weight: [
                    x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (offset + weight)
                ],
                (TOKENS, size),
                (size,),
                types=types,
                frozen=frozen,
            )
            for size, types, frozen in product(sizes, product({half, full}, repeat=2), (0, 1))
        ]
        return _worst(errors)

    def _lora(self) -> float:
        """Of a gated MLP: two layers share their input, and the third makes its own again."""
        hidden, inner = (min(size, WIDEST_MLP) for size in (self.widths.hidden, self.widths.inner))
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            fused, plain = self._adapted_mlps(hidden, inner)
        fuse_adapters(fused, native=False)
        names = [name for name, _ in plain.named_parameters() if ".lora_" in name]

        def run(mlp: Any, x: torch.Tensor, *adapters: torch.Tensor) -> list[torch.Tensor]:
            weights = {name: each * RANK**-0.5 / 8 for name, each in zip(names, adapters, strict=True)}
            with torch.autocast(self.device.type, self.dtype, enabled=x.dtype != torch.float32):
                return [torch.func.functional_call(mlp, weights, x)]

        shapes = [(1, TOKENS, hidden), *(plain.get_parameter(name).shape for name in names)]
        types = [self.dtype, *[torch.float32] * len(names)]
        return self._error(partial(run, fused), partial(run, plain), *shapes, types=types)

    def _adapted_mlps(self, hidden: int, inner: int) -> list[Any]:
        """Returns one as a run has it, and one with the same weights in fp32."""
        own = _GatedMlp(hidden, inner).to(self.device, self.dtype)
        plain = deepcopy(own).float()
        for name, layer in own.named_children() if self.four_bits else ():
            packed, rounded = _in_four_bits(layer)
            own.set_submodule(name, packed)
            plain.get_parameter(f"{name}.weight").data = rounded.float()
        vars(own)["is_loaded_in_4bit"] = self.four_bits
        targets = [name for name, _ in own.named_children()]
        lora = partial(LoraConfig, r=RANK, lora_alpha=2 * RANK, target_modules=targets)
        return [inject_adapter_in_model(lora(), each) for each in (own, plain)]

    def _gate(self) -> float:
        gelu, shape = self.widths.gelu, (TOKENS, self.widths.inner)
        activation: Any = partial(functional.gelu, approximate="tanh") if gelu else functional.silu
        return self._error(
            lambda gate, up: [liger().gate(gelu, gate, up)],
            lambda gate, up: [activation(gate) * up],
            shape,
            shape,
        )

    def _rotation(self) -> float:
        widths = self.widths
        angles = torch.linspace(0, 999, TOKENS * widths.head // 2, device=self.device).view(1, TOKENS, -1)
        cos, sin = (values.repeat(1, 1, 2).to(self.dtype) for values in (angles.cos(), angles.sin()))

        def plain(x: torch.Tensor) -> torch.Tensor:
            first, second = x.chunk(2, dim=-1)
            return x * cos + torch.cat([-second, first], dim=-1) * sin

        return self._error(
            lambda query, key: liger().rotate(query, key, cos, sin),
            lambda query, key: [plain(query), plain(key)],
            *((1, heads, TOKENS, widths.head) for heads in (widths.heads, widths.key_heads)),
        )

    def _attention(self, kernel: str) -> float:
        """Of three rows, two begin alike."""
        widths, ids = self.widths, torch.arange(3 * TOKENS).view(3, -1)
        ids[1, :20] = ids[0, :20]
        mask = torch.arange(TOKENS) < torch.tensor([[TOKENS], [70], [9]])
        packed = pack(ids, mask.long(), ids.where(mask, IGNORED), 32, 1, self.device)
        tokens, real = packed.input_ids.shape[1], sum(s.end - s.start - s.shared for s in packed.spans)

        def attend(kernel: str, *tensors: torch.Tensor) -> list[torch.Tensor]:
            query, key, value, *sinks = tensors
            scorings = (ScoreOptions(window, widths.head**-0.5, 0) for window in {0, 40 * widths.window})
            return [
                attend_packed(kernel, query, key, value, packed, each, 0, *sinks)[:real] for each in scorings
            ]

        shapes = [(tokens, heads, widths.head) for heads in (widths.heads, *[widths.key_heads] * 2)]
        sinks = [(widths.heads,)] if widths.sinks else []
        return self._error(partial(attend, kernel), partial(attend, "eager"), *shapes, *sinks)

    def _head(self) -> float:
        cap, vocabulary = self.widths.cap, self.widths.vocabulary
        targets = torch.linspace(0, vocabulary - 1, TOKENS // 3, device=self.device).long()

        def kernel(hidden: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
            log_probs, entropy, _ = chunked_scores(hidden / 2, weight, targets, cap)
            return [log_probs, entropy.detach()]

        def plain(hidden: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
            logits = hidden / 2 @ weight.T
            log_probs = ((logits / cap).tanh() * cap if cap else logits).log_softmax(dim=-1)
            entropy = -(log_probs.exp() * log_probs).sum(dim=-1)
            return [log_probs.gather(1, targets[:, None])[:, 0], entropy.detach()]

        return self._error(kernel, plain, (len(targets), 16), (vocabulary, 16))


class _GatedMlp(torch.nn.Module):
    """An MLP that calls its layers as the fast path does. One of them has a bias."""

    def __init__(self, hidden: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = torch.nn.Linear(hidden, inner, bias=False)
        self.up_proj = torch.nn.Linear(hidden, inner)
        self.down_proj = torch.nn.Linear(inner, hidden, bias=False)

    def forward(self, x: torch.Tensor) -> Any:
        return call_on_remade(self.down_proj, torch.mul, self.gate_proj(x), self.up_proj(x))


def _in_four_bits(layer: Any) -> tuple[Any, torch.Tensor]:
    """Returns the layer as QLoRA has it, and the weight that it then stands for."""
    from bitsandbytes.functional import dequantize_4bit
    from bitsandbytes.nn import Linear4bit

    mend_unpacking_on_cpu()
    weight, has_bias = layer.weight, layer.bias is not None
    packed: Any = Linear4bit(layer.in_features, layer.out_features, has_bias, weight.dtype, quant_type="nf4")
    packed.to(weight.dtype).load_state_dict(layer.state_dict())
    packed.to(weight.device)
    return packed, dequantize_4bit(packed.weight.data, packed.weight.quant_state)


def _worst(errors: Sequence[float]) -> float:
    """Unlike `max`, it never passes over a NaN."""
    return torch.tensor(errors).max().item()
