"""Configures a new LoRA adapter: which layers it gets, and which are left out."""

import re
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from peft import LoraConfig
from transformers import Conv1D

from trainer.distributed import ranks
from trainer.errors import BadInput, Problem, suggest
from trainer.internals.peft import all_linear_on
from trainer.model.classes import TASK_TYPE, head_of, towers
from trainer.model.quantisation import has_four_bits
from trainer.model.tokens import is_tied, tables
from trainer.sizing.from_weights import experts_per_token
from trainer.sizing.parameters import expert_rank
from trainer.spec import Lora
from trainer.spec.training import ALL_LINEAR, EXPERTS, reaches, target_problems

LINEAR = torch.nn.Linear, Conv1D
ADAPTABLE = *LINEAR, torch.nn.Embedding
ROUTER = re.compile(r"\.(gate|router)\.weight$")


def plain_adapter(lora: Lora) -> LoraConfig:
    """Leaves the targets to PEFT, as runs did under version 1 of the rules for loading."""
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,  # type: ignore[arg-type]
        lora_dropout=lora.dropout,
        use_dora=lora.dora,
        use_rslora=lora.rslora,
        target_modules=ALL_LINEAR if lora.targets == (ALL_LINEAR,) else list(lora.targets),
    )


def new_adapter(
    lora: Lora,
    model: Any,
    frozen: Collection[str] | None = None,
    rows: Sequence[int] = (),
    divides_rank: bool = True,
) -> LoraConfig:
    """`frozen` names the parts that get no adapter, by default all towers. `rows` are the tokens to train."""
    frozen = list(towers(model) if frozen is None else frozen)
    inside, head = tuple(f"{name}." for name in frozen), head_of(model)
    modules = {name: each for name, each in model.named_modules() if not f"{name}.".startswith(inside)}
    layers = [name for name, each in modules.items() if isinstance(each, ADAPTABLE) and each is not head]
    experts = [n for n, _ in model.named_parameters() if EXPERTS.search(n) and not n.startswith(inside)]
    if problems := list(target_problems(lora.targets, layers + experts)):
        raise BadInput(*problems)

    everything = lora.targets == (ALL_LINEAR,)
    if everything:
        wanted = [name for name in layers if isinstance(modules[name], LINEAR)] + experts
    else:
        wanted = [name for name in layers + experts if any(reaches(each, name) for each in lora.targets)]
    saved = _saved(lora, model, modules)
    if both := [name for name in wanted if any(f"{name}.".startswith(f"{each}.") for each in saved)]:
        if not everything:
            message = f"{_kinds(both)} can't also be in lora.targets; remove it from one of them"
            raise BadInput(Problem(message, "lora.modules_to_save"))
        wanted = [name for name in wanted if name not in both]
    left_out = {name: why for name in wanted if (why := _why_not(name, lora, modules))}
    chosen = [name for name in wanted if name not in left_out]
    notes = [
        f"{_kinds(name for name in left_out if left_out[name] == why)} ({why})"
        for why in dict.fromkeys(left_out.values())
    ]
    if not chosen:
        without = " and ".join(notes) or "lora.modules_to_save"
        raise BadInput(Problem(f"nothing is left to adapt without {without}", "lora.targets"))

    config = plain_adapter(lora)
    if not model.can_generate():
        config.task_type = TASK_TYPE
    _add_whole_layers_and_rows(config, model, saved, rows, chosen)
    if frozen or experts or left_out:
        config.target_modules = sorted(
            _shortest([n for n in chosen if n not in experts], [*modules, *experts])
        )
        config.exclude_modules = f"({'|'.join(map(re.escape, frozen))})(\\..*)?" if frozen else None
    if fused := [name for name in chosen if name in experts]:
        names = _shortest(fused, [*modules, *experts], least=2)
        notes += _add_experts(config, model, names, everything)
        if divides_rank:
            _divide_rank(config, expert_rank(lora, experts_per_token(model.config.to_dict())), names)
    notes += [f"{', '.join(frozen)} (not the language model)"] if frozen else []
    if notes:
        ranks.say(f"the adapter leaves out {'; '.join(notes)}")
    return config


def _why_not(name: str, lora: Lora, modules: dict[str, Any]) -> str | None:
    owner, _, own = name.rpartition(".")
    if own == "out_proj" and all(hasattr(modules[owner], part) for part in ("conv1d", "D")):
        return "Mamba's kernel would bypass an adapter"
    if name not in modules and (lora.dropout or lora.dora):
        return f"PEFT can't adapt fused experts with lora.{'dora' if lora.dora else 'dropout'}"
    return None


def _saved(lora: Lora, model: Any, modules: dict[str, Any]) -> list[str]:
    """Returns the layers that `lora.modules_to_save` names. Tied ones go together."""
    containers = torch.nn.ModuleList, torch.nn.ModuleDict
    names = [n for n, m in modules.items() if n and list(m.parameters()) and not isinstance(m, containers)]
    saved: list[str] = []
    for target in lora.modules_to_save:
        found = [name for name in names if reaches(target, name)]
        if not found:
            advice = suggest(
                target, sorted({name.rpartition(".")[2] for name in names if not name[-1].isdigit()})
            )
            raise BadInput(Problem(f"the model has no layer '{target}'; {advice}", "lora.modules_to_save"))
        if any(has_four_bits(modules[name]) for name in found):
            message = f"{target} has 4-bit weights, which can't be trained; remove it, or use method: lora"
            raise BadInput(Problem(message, "lora.modules_to_save"))
        saved += found
    ends = [
        name for name, layer in modules.items() if layer in (model.get_input_embeddings(), head_of(model))
    ]
    return list(dict.fromkeys(saved + ends if is_tied(model) and set(ends) & set(saved) else saved))


def _add_whole_layers_and_rows(
    config: LoraConfig, model: Any, saved: list[str], rows: Sequence[int], adapted: list[str]
) -> None:
    every, tied = [name for name, _ in model.named_modules()], is_tied(model)
    if saved:
        config.modules_to_save = sorted(_shortest(saved, every))
        config.ensure_weight_tying = tied and head_of(model) in map(model.get_submodule, saved)
    if rows and (partly := [name for name in tables(model) if name not in saved]):
        if both := set(partly) & set(adapted):
            message = (
                f"{_kinds(both)} can't be adapted beside special_tokens; move it to lora.modules_to_save"
            )
            raise BadInput(Problem(message, "lora.targets"))
        config.trainable_token_indices = {name: list(rows) for name in sorted(_shortest(partly, every))}


def _add_experts(config: LoraConfig, model: Any, experts: set[str], everything: bool) -> list[str]:
    """Keeps to PEFT's ranks and routers in the families that it knows. Returns what is left out."""
    own = all_linear_on(model, config.r, config.lora_alpha)
    routers = {name for name in own.target_parameters or () if everything and name.endswith(".weight")}
    config.target_parameters = sorted(experts | routers)
    if any(name.endswith("gate_up_proj") for name in experts):
        config.rank_pattern, config.alpha_pattern = own.rank_pattern, own.alpha_pattern
    owners = [name.rpartition(".")[0] for name, _ in model.named_parameters() if ROUTER.search(name)]
    bare = [name for name in owners if not isinstance(model.get_submodule(name), LINEAR)]
    return [f"{_kinds(bare)} (the experts' routers)"] if everything and bare and not routers else []


def _divide_rank(config: LoraConfig, rank: int, experts: set[str]) -> None:
    """Alpha stays as it is, which keeps the effect of a step about the same at any rank.

    PEFT takes the first pattern that matches. It may add one for `gate_up_proj`, which sorts after these.
    """
    if rank == config.r:
        return
    patterns = sorted({r".*\." + re.escape(".".join(name.split(".")[-2:])) for name in experts})
    config.rank_pattern = dict.fromkeys(patterns, rank)
    config.alpha_pattern = dict.fromkeys(patterns, config.lora_alpha)
    ranks.say(f"each expert's adapter has rank {rank}, since a token's experts share lora.rank")


def _shortest(chosen: list[str], every: list[str], least: int = 1) -> set[str]:
    """Returns the shortest endings that name the chosen layers, and that PEFT takes for no other."""
    others, endings = set(every) - set(chosen), set[str]()
    for name in chosen:
        if not any(f".{name}".endswith(f".{ending}") for ending in endings):
            parts = name.split(".")
            longer = (".".join(parts[-count:]) for count in range(least, len(parts) + 1))
            endings.add(next((e for e in longer if not any(reaches(e, other) for other in others)), name))
    return endings


def _kinds(layers: Iterable[str]) -> str:
    return ", ".join(sorted({".".join(name.split(".")[-2:]) for name in layers}))
