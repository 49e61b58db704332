"""Times a training step and sampling of a random mixture of 64 experts, against PEFT's folding.

python -m benchmarks.experts [ROUNDS] [fp32|bf16]

Both sides share their weights and all other code, and take turns. The goals are ratios of 1.5 and 3.
"""

import copy
import os
import sys
from collections.abc import Callable
from functools import partial
from statistics import median
from time import perf_counter
from typing import Any

import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM, GenerationConfig, Qwen3MoeConfig

from trainer.fast.experts import unfold_experts
from trainer.fast.forward import keep_freed_memory
from trainer.inference.sampling.sampler import Sampler
from trainer.model.adapters import new_adapter
from trainer.model.plan import DTYPES, has_fast_bf16
from trainer.sizing.memory import CPU_PACKED_TOKENS
from trainer.spec import Lora

# Its layers have half the width of Qwen3-30B-A3B's, and half its experts, in all and for a token. So each
# expert gets as many of a micro-batch's tokens, and attention has about the same share of the work.
CONFIG = Qwen3MoeConfig(
    vocab_size=2048,
    hidden_size=1024,
    moe_intermediate_size=384,
    num_experts=64,
    num_experts_per_tok=4,
    num_hidden_layers=2,
    num_attention_heads=8,
    num_key_value_heads=2,
)
ROW_TOKENS = 256
STEP_TOKENS = CPU_PACKED_TOKENS // 4, CPU_PACKED_TOKENS  # the largest micro-batch favours folding the most
PROMPTS, PROMPT_TOKENS, NEW_TOKENS = 8, 16, 8
SECONDS = 20  # for each case, after which no further round starts


def models(dtype: torch.dtype) -> tuple[Any, Any]:
    """Returns PEFT's and ours."""
    base = AutoModelForCausalLM.from_config(CONFIG, dtype=dtype)
    folded = get_peft_model(base, new_adapter(Lora(), base))
    for name, parameter in folded.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.01)
    ours = copy.deepcopy(folded, {id(each): each for each in folded.parameters()})
    unfold_experts(ours)
    return folded, ours


def step(count: int, model: Any, dtype: torch.dtype) -> Callable[[], object]:
    draw = torch.Generator().manual_seed(0)
    tokens = torch.randint(CONFIG.vocab_size, (count // ROW_TOKENS, ROW_TOKENS), generator=draw)
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-6, fused=True)

    def run() -> None:
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss = model.train()(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def sampling(model: Any, dtype: torch.dtype) -> Callable[[], object]:
    draw = torch.Generator().manual_seed(0)
    prompts = torch.randint(CONFIG.vocab_size, (PROMPTS, PROMPT_TOKENS), generator=draw).tolist()
    config = GenerationConfig(do_sample=True, max_new_tokens=NEW_TOKENS)
    sampler = Sampler(model.eval(), config, [], dtype, eager=False)
    return lambda: sampler.sample(prompts, lambda _: PROMPTS)


def seconds(work: Callable[[], object]) -> float:
    start = perf_counter()
    work()
    return perf_counter() - start


def main(rounds: int, precision: str) -> None:
    torch.manual_seed(0)
    dtype = DTYPES[precision]
    sides = models(dtype)
    cases: dict[str, Any] = {f"a step of {count:,} tokens": partial(step, count) for count in STEP_TOKENS}
    for name, case in (cases | {"sampling": sampling}).items():
        works, deadline = [case(model, dtype) for model in sides], perf_counter() + SECONDS
        for work in works:  # to warm up
            work()
        times: list[list[float]] = []
        while not times or (len(times) < rounds and perf_counter() < deadline):
            times.append([seconds(work) for work in works])
        folded, ours = map(median, zip(*times, strict=True))
        ratio = median(theirs / own for theirs, own in times)
        print(
            f"{name} in {precision}: {ratio:.2f} times as fast as PEFT's folding "
            f"({ours:.2f} s against {folded:.2f} s, medians of {len(times)})"
        )


if __name__ == "__main__":
    if "THP_MEM_ALLOC_ENABLE" not in os.environ:  # as a run has it; torch reads it at its first tensor
        os.execve(sys.executable, sys.orig_argv, os.environ | {"THP_MEM_ALLOC_ENABLE": "1"})
    keep_freed_memory()
    usual = "bf16" if has_fast_bf16() else "fp32"
    main(int(sys.argv[1]) if sys.argv[1:] else 7, sys.argv[2] if sys.argv[2:] else usual)
