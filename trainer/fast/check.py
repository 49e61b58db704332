"""Holds each GPU kernel against plain PyTorch in fp32, forward and backward, on a small input.

The inputs have the model's own widths, so Triton compiles here the kernels that training will use.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from trainer.datasets.rows import IGNORED
from trainer.fast.attention import ScoreOptions, attend_packed
from trainer.fast.layers import liger
from trainer.fast.packing import pack
from trainer.internals.trl import chunked_scores

TOKENS = 96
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

    @classmethod
    def of(cls, config: Any) -> "LayerSizes":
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
        )


@dataclass(frozen=True)
class KernelCheck:
    """Compares GPU kernels with plain PyTorch, for one model, precision and device."""

    widths: LayerSizes
    dtype: torch.dtype
    device: torch.device

    def fault_of(self, kernel: str) -> str | None:
        """Returns what is wrong with a kernel, or None if it agrees with PyTorch."""
        checks: dict[str, Callable[[], float]] = {
            "norm": self._norm,
            "gate": self._gate,
            "rotation": self._rotation,
            "head": self._head,
        }
        try:
            error = checks.get(kernel, partial(self._attention, kernel))()
        except Exception as failure:  # a missing package, a compiler's error, or a size that it doesn't take
            return f"{type(failure).__name__}: {failure}".splitlines()[0][:200]
        return None if error <= TOLERANCES[self.dtype] else f"it is off by {error:.2%}"

    def _error(self, kernel: Callable[..., Any], plain: Callable[..., Any], *shapes: Sequence[int]) -> float:
        """Returns the worst relative error among the results and the inputs' gradients."""
        outcomes = []
        for function, dtype in (kernel, self.dtype), (plain, torch.float32):
            draw = torch.Generator(self.device).manual_seed(0)
            random = partial(torch.randn, generator=draw, device=self.device, dtype=self.dtype)
            inputs = [random(*shape).to(dtype).requires_grad_() for shape in shapes]
            results = function(*(x.clone() for x in inputs))
            loss: Any = sum((x.float() * random(*x.shape)).sum() for x in results if x.requires_grad)
            outcomes.append([*results, *torch.autograd.grad(loss, inputs)])
        errors = [(ours.float() - exact).norm() / exact.norm() for ours, exact in zip(*outcomes, strict=True)]
        return torch.stack(errors).max().item()

    def _norm(self) -> float:
        return self._error(
            lambda x, weight: [liger().norm(x, weight, 1e-6, 1.0)],
            lambda x, weight: [x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + weight)],
            (TOKENS, self.widths.hidden),
            (self.widths.hidden,),
        )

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

        def attend(
            kernel: str, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor
        ) -> list[torch.Tensor]:
            scorings = (ScoreOptions(window, widths.head**-0.5, 0) for window in {0, 40 * widths.window})
            return [
                attend_packed(kernel, query, key, value, packed, scoring, 0)[:real] for scoring in scorings
            ]

        shapes = ((tokens, heads, widths.head) for heads in (widths.heads, *[widths.key_heads] * 2))
        return self._error(partial(attend, kernel), partial(attend, "eager"), *shapes)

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
