"""Applies the adapters of a mixture's experts beside their weights, with grouped products.

PEFT adds each update to a copy of all the weights in every forward pass. That is slow, and in 16 bits it
rounds a small update away. So would adding the update's product to the weight's, which is rounded already:
that sum stays in fp32 until the gate, or the sum over a token's experts, has been applied to it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from inspect import signature
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch.nn.functional import embedding_bag, pad

from trainer.fast.lora import gather_together
from trainer.fast.quantised_experts import ALL, as_if_unpacked, is_quantised, matrices_of
from trainer.internals.deepspeed import is_partitioned
from trainer.internals.transformers import (
    experts_activation,
    grouped_product,
    has_standard_experts,
    prefers_batched_experts,
)
from trainer.sizing.parameters import ALIGNMENT

PRECISIONS = torch.float32, torch.bfloat16, torch.float16


def unfold_experts(model: torch.nn.Module) -> None:
    """Patches PEFT's wrappers, and changes no parameter. Routers and unknown layouts stay folded."""
    for layer in filter(_can_unfold, _outer_wrappers(model)):
        vars(layer)["forward"] = partial(_forward, layer, None)
        if is_partitioned(layer.get_param()):
            gather_together(layer)


def folds_experts(model: torch.nn.Module) -> bool:
    """Tells whether any adapted experts are of a layout that has to stay folded."""
    return any(layer.num_experts > 1 and not _can_unfold(layer) for layer in _outer_wrappers(model))


def can_quantise(layer: Any) -> bool:
    """Tells whether a layer is fused experts that the forward pass here can run, as packed ones need."""
    if not has_standard_experts(layer):
        return False
    return not any(size % ALIGNMENT for name in projections(layer) for size in getattr(layer, name).shape[1:])


def take_over_experts(experts: Any) -> None:
    """Gives experts without an adapter the forward pass here."""
    vars(experts)["forward"] = partial(_apply_experts, experts, {})


def with_fixed_updates(layer: Any) -> Callable[..., torch.Tensor] | None:
    """Returns a forward pass that casts and arranges the adapters only once, or None for a folded layer."""
    is_unfolded = getattr(layer.forward, "func", None) is _forward
    return partial(_forward, layer, _updates(layer)) if is_unfolded else None


def _outer_wrappers(model: torch.nn.Module) -> list[Any]:
    wrappers = [layer for layer in model.modules() if isinstance(layer, ParamWrapper)]
    nested = {layer.base_layer for layer in wrappers}
    return [layer for layer in wrappers if layer not in nested]


def _wrappers(layer: Any) -> list[Any]:
    """PEFT nests one wrapper for each adapted weight."""
    return [layer, *_wrappers(layer.base_layer)] if isinstance(layer, ParamWrapper) else []


def projections(experts: Any) -> tuple[str, str]:
    return "gate_up_proj" if experts.has_gate else "up_proj", "down_proj"


def _can_unfold(layer: Any) -> bool:
    experts, wrappers = layer.get_base_layer(), _wrappers(layer)
    if is_quantised(experts):
        return True
    if wrappers[-1].base_layer is not experts or not has_standard_experts(experts):
        return False
    is_frozen = not any(each.requires_grad for each in experts.parameters())
    return is_frozen and all(
        each.parameter_name in projections(experts)
        and each.get_param().dtype in PRECISIONS
        and each.in_features % ALIGNMENT == each.out_features % ALIGNMENT == 0
        for each in wrappers
    )


@dataclass(frozen=True)
class LowRankUpdate:
    """The update of one weight of all experts, `scale * down @ up`, in that weight's precision."""

    down: torch.Tensor
    """Experts by inputs by rank."""
    up: torch.Tensor
    """Experts by rank by outputs."""
    scale: float

    @classmethod
    def of(cls, wrapper: Any, adapter: str) -> "LowRankUpdate":
        left, right, scale = wrapper.get_delta_factors(adapter)
        down, up = (left, right) if wrapper.get_base_layer().is_transposed else (right.mT, left.mT)
        if missing := -up.shape[1] % ALIGNMENT:
            down, up = pad(down, (0, missing)), pad(up, (0, 0, 0, missing))
        # A view of ZeRO-2's flat buffer may begin at an address that a GPU's grouped product refuses.
        return cls(down.mT.clone(memory_format=torch.contiguous_format).mT, up.contiguous(), scale)


def _updates(layer: Any) -> dict[str, LowRankUpdate]:
    return {
        wrapper.parameter_name: LowRankUpdate.of(wrapper, adapter)
        for wrapper in _wrappers(layer)
        for adapter in wrapper.active_adapters
        if adapter in wrapper.lora_A and not wrapper.disable_adapters
    }


class Routing:
    """The pairs of a token and one of its experts, as rows that are sorted by expert."""

    def __init__(self, experts: Any, x: torch.Tensor, chosen: torch.Tensor) -> None:
        self.expert_of_row, self.pair_of_row = chosen.flatten().sort(stable=True)
        self.token_of_row = self.pair_of_row // chosen.shape[1]
        self.rows_of_token = self.pair_of_row.argsort().view(chosen.shape)
        every = torch.arange(experts.num_experts, device=chosen.device)
        self.ends = torch.searchsorted(self.expert_of_row, every, right=True, out_int32=True)
        self.is_batched = not torch.is_grad_enabled() and _prefers_batched(experts, x, chosen)

    def spread(self, tokens: torch.Tensor) -> torch.Tensor:
        """Gives each row a copy of its token's values."""
        return tokens.index_select(0, self.token_of_row)

    def collect(self, rows: torch.Tensor, shares: torch.Tensor | None = None) -> torch.Tensor:
        """Sums each token's rows, weighted by any `shares`, in one pass and in a fixed order."""
        weights = None if shares is None else shares.to(rows.dtype)
        return embedding_bag(self.rows_of_token, rows, mode="sum", per_sample_weights=weights)

    def product(self, rows: torch.Tensor, matrices: torch.Tensor) -> torch.Tensor:
        """Multiplies each row by its expert's matrix."""
        if self.is_batched:
            return torch.bmm(rows[:, None], matrices[self.expert_of_row])[:, 0]
        product: torch.Tensor = grouped_product(rows, matrices, self.ends)
        return product

    def frozen_product(self, rows: torch.Tensor, experts: Any, name: str, backward: bool) -> torch.Tensor:
        """Multiplies by the experts' own weight, of which no more is unpacked at a time than is needed."""

        def read(which: slice | torch.Tensor) -> torch.Tensor:
            matrices = matrices_of(experts, name, which)
            return matrices.mT if experts.is_transposed == backward else matrices

        if self.is_batched:
            parts = (each.split(experts.num_experts) for each in (rows[:, None], self.expert_of_row))
            return torch.cat([torch.bmm(own, read(which)) for own, which in zip(*parts, strict=True)])[:, 0]
        if not (rows.is_cpu and is_quantised(experts)):
            return self.product(rows, read(ALL))
        output = rows.new_empty(len(rows), as_if_unpacked(experts, name).shape[1:].numel() // rows.shape[1])
        for expert, (start, end) in enumerate(pairwise([0, *self.ends.tolist()])):
            if start < end:  # one expert stays in the cache between being unpacked and being used
                torch.mm(rows[start:end], read(slice(expert, expert + 1))[0], out=output[start:end])
        return output


def _prefers_batched(experts: Any, x: torch.Tensor, chosen: torch.Tensor) -> bool:
    if not is_quantised(experts):
        return prefers_batched_experts(experts, x, chosen)
    if not x.is_cpu and chosen.numel() <= experts.num_experts:  # a grouped product would unpack them all
        return True
    weights = {name: as_if_unpacked(experts, name) for name in projections(experts)}
    return prefers_batched_experts(SimpleNamespace(has_gate=experts.has_gate, **weights), x, chosen)


def _forward(layer: Any, fixed: dict[str, LowRankUpdate] | None, *inputs: Any, **named: Any) -> Any:
    """A disabled adapter comes this way too, so that a reference is rounded as the trained model is."""
    if any(each.merged or len(each.active_adapters) > 1 for each in _wrappers(layer)):
        return type(layer).forward(layer, *inputs, **named)
    return _apply_experts(layer.get_base_layer(), fixed or _updates(layer), *inputs, **named)


def _apply_experts(experts: Any, updates: dict[str, LowRankUpdate], *inputs: Any, **named: Any) -> Any:
    if named:  # each family has its own names for them
        inputs = signature(type(experts).forward).bind(experts, *inputs, **named).args[1:]
    x, chosen, shares = inputs
    routing, (first, second) = Routing(experts, x, chosen), projections(experts)

    def project(rows: torch.Tensor, name: str) -> tuple[torch.Tensor, torch.Tensor | None]:
        base = FrozenProduct.apply(rows, experts, name, routing)
        if not (update := updates.get(name)):
            return base, None
        return base, routing.product(routing.product(rows, update.down) * update.scale, update.up)

    rows = Spread.apply(x.to(as_if_unpacked(experts, second).dtype), routing)
    rows = Activation.apply(*project(rows, first), experts_activation(experts))
    return WeightedSum.apply(*project(rows, second), shares, routing).to(x.dtype)


class Spread(torch.autograd.Function):
    """The copy of each token into the rows of its experts."""

    @staticmethod
    def forward(ctx: Any, tokens: torch.Tensor, routing: Routing) -> torch.Tensor:
        ctx.routing = routing
        return routing.spread(tokens)

    @staticmethod
    def backward(ctx: Any, d_rows: torch.Tensor) -> Any:
        return ctx.routing.collect(d_rows), None


class FrozenProduct(torch.autograd.Function):
    """The experts' own projection. It reads the weight anew in the backward pass, so no copy is kept."""

    @staticmethod
    def forward(ctx: Any, rows: torch.Tensor, experts: Any, name: str, routing: Routing) -> torch.Tensor:
        ctx.experts, ctx.weight_name, ctx.routing = experts, name, routing
        output = routing.frozen_product(rows, experts, name, backward=False)
        if experts.has_bias:
            output += getattr(experts, f"{name}_bias")[routing.expert_of_row]
        return output

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        d_rows = ctx.routing.frozen_product(
            d_output.contiguous(), ctx.experts, ctx.weight_name, backward=True
        )
        return d_rows, None, None, None


class Activation(torch.autograd.Function):
    """The experts' gate, on a product and its update. It works in fp32, but keeps only their rounded sum."""

    @staticmethod
    def forward(ctx: Any, base: torch.Tensor, update: torch.Tensor | None, activate: Any) -> Any:
        total, ctx.activate = base.float(), activate
        if update is not None:
            total = total + update if total is base else total.add_(update)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(total.to(base.dtype))
        return activate(total).to(base.dtype)

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        total = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            output = ctx.activate(total)
        d_total = torch.autograd.grad(output, total, d_output)[0].contiguous()
        return d_total, d_total if ctx.needs_input_grad[1] else None, None


class WeightedSum(torch.autograd.Function):
    """The sum over each token's experts of a product and its update, likewise in fp32.

    The shares are applied here, and not to the narrower rows before: a plain sum of 16-bit values often lies
    halfway between two, where the least update would tip its rounding and count several times over.
    """

    @staticmethod
    def forward(
        ctx: Any, base: torch.Tensor, update: torch.Tensor | None, shares: torch.Tensor, routing: Routing
    ) -> Any:
        ctx.routing, ctx.dtype, rows = routing, base.dtype, None
        if ctx.needs_input_grad[2]:
            rows = base if update is None else base + update
        ctx.save_for_backward(shares, rows)
        total = routing.collect(base.float(), shares)
        return total if update is None else total.add_(routing.collect(update, shares))

    @staticmethod
    def backward(ctx: Any, d_output: torch.Tensor) -> Any:
        (shares, rows), routing = ctx.saved_tensors, ctx.routing
        d_rows, d_shares = routing.spread(d_output.to(ctx.dtype)), None
        if rows is not None:
            d_shares = (rows * d_rows).sum(dim=1, dtype=shares.dtype)[routing.rows_of_token]
        d_rows.mul_(shares.to(ctx.dtype).flatten()[routing.pair_of_row, None])
        return d_rows, d_rows if ctx.needs_input_grad[1] else None, d_shares, None
