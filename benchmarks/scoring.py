"""Scoring with our sampler against padded batches of transformers' `generate`, on the same held-out rows.

    python -m benchmarks.scoring [--data FILE] [--rows N] [--tokens N]

Both sides answer twice, as `tunestack score` does: with the model alone, and with a LoRA adapter on it.
`generate` gets the prompts sorted by length, 32 at a time or as many as fit into 8,192 tokens.
Fails unless ours is twice as fast over both, and in fp32 gives the same answers.
"""

import argparse
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean

import torch
from peft import LoraConfig, get_peft_model

from trainer.chat.tokenizer import load_tokenizer
from trainer.distributed import ranks
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.inference.decoders import Prompt
from trainer.model.origin import find_origin
from trainer.model.trained import load_to_generate, set_up_generation
from trainer.spec import Recipe
from trainer.tokenize import prepare

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TICKETS = Path(__file__).parents[1] / "data/tickets.jsonl"
MOST_ROWS, BATCH_TOKENS = 32, 8192  # in a batch of `generate`


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", default=str(TICKETS))
    parser.add_argument("--rows", type=int, default=64, help="default: %(default)s")
    parser.add_argument("--tokens", type=int, default=64, help="in an answer at most; default: %(default)s")
    return parser.parse_args()


@torch.no_grad()
def with_generate(model, tokenizer, prompts: list[Prompt], tokens: int) -> list[list[int]]:
    left = sorted(range(len(prompts)), key=lambda row: -len(prompts[row].ids))
    answers, stops = {}, model.generation_config.eos_token_id
    settings = {"do_sample": False, "repetition_penalty": 1.0, "disable_compile": True}
    while left:
        count = max(1, min(MOST_ROWS, BATCH_TOKENS // (len(prompts[left[0]].ids) + tokens)))
        rows, left = left[:count], left[count:]
        ids = {"input_ids": [prompts[row].ids for row in rows]}
        inputs = tokenizer.pad(ids, padding_side="left", return_tensors="pt").to(ranks.device())
        output = model.generate(
            **inputs, **settings, max_new_tokens=tokens, pad_token_id=tokenizer.pad_token_id
        )
        for row, own in zip(rows, output[:, inputs["input_ids"].shape[1] :].tolist(), strict=True):
            answers[row] = own[: next((n for n, token in enumerate(own, 1) if token in stops), None)]
    return [answers[row] for row in range(len(prompts))]


def compare(when: str, model, tokenizer, recipe: Recipe, prompts: list[Prompt], tokens: int) -> list[float]:
    """Returns the seconds of `generate`, and ours."""
    set_up_generation(model.eval().requires_grad_(False), tokenizer)
    answerer = Answerer(model, tokenizer, AnsweringPlan.of_loaded(model, recipe))
    seconds, answers, cells = [], [], []
    for side in partial(with_generate, model, tokenizer), answerer.answer:
        side(prompts[:2], 2)
        started, cpu = time.monotonic(), time.process_time()
        answers.append(side(prompts, tokens))
        seconds.append(time.monotonic() - started)
        cells.append(f"{seconds[-1]:.1f} ({time.process_time() - cpu:.1f})")
    same = sum(theirs == ours for theirs, ours in zip(*answers, strict=True))
    cells += f"x{seconds[0] / seconds[1]:.2f}", f"{mean(map(len, answers[1])):.0f}", str(same)
    print(f"| {when} | {' | '.join(cells)} |", flush=True)
    assert same == len(prompts) or model.dtype != torch.float32
    return seconds


def main() -> None:
    chosen = options()
    scores = {"scores": ["exact_match"], "max_rows": chosen.rows}
    recipe = Recipe(model=chosen.model, data={"train": chosen.data, "eval": chosen.data}, eval=scores)
    origin = find_origin(recipe.model, False)
    tokenizer = load_tokenizer(recipe, origin.source)
    with tempfile.TemporaryDirectory() as cache:
        questions = prepare(recipe, tokenizer, Path(cache), keys=["eval"]).questions
    prompts = [Prompt(question.prompt_ids) for question in questions]
    model = load_to_generate(origin, recipe, "bf16")
    print(
        f"{len(prompts)} prompts of {mean(len(each.ids) for each in prompts):.0f} tokens, in {model.dtype}\n"
    )
    print(
        "| Model | `generate`: seconds (of CPU) | Ours | Speed | Tokens in an answer | Same |\n"
        + "|---" * 6
        + "|"
    )
    before = compare("alone", model, tokenizer, recipe, prompts, chosen.tokens)
    adapter = LoraConfig(r=recipe.lora.rank, target_modules="all-linear", task_type="CAUSAL_LM")
    after = compare("adapted", get_peft_model(model, adapter), tokenizer, recipe, prompts, chosen.tokens)
    ratio = (before[0] + after[0]) / (before[1] + after[1])
    print(f"\nScoring: x{ratio:.2f}.")
    sys.exit(ratio < 2)


if __name__ == "__main__":
    main()
