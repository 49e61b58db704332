"""Generates a model's greedy answers, in batches that are spread over the ranks."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from trainer.data.eyes import HASHES, Eyes
from trainer.data.questions import Question
from trainer.distributed import out_of_memory, ranks
from trainer.distributed.batches import split_padded
from trainer.model.origin import learnt_positions
from trainer.recipe import Recipe
from trainer.sizing.lengths import UNLIMITED, sampled_tokens

FEWEST_NEW_TOKENS = 64
MOST_ROWS = 32  # in a batch
SHORT_PROMPT = 256  # tokens
PROGRESS_SECONDS = 10


def answer_tokens(recipe: Recipe, questions: Sequence[Question]) -> int:
    """Returns the most tokens that an answer may have."""
    if recipe.eval.max_new_tokens or not recipe.eval.all_scores:
        return recipe.eval.max_new_tokens or FEWEST_NEW_TOKENS
    if recipe.task_spec.samples:
        return sampled_tokens(recipe)
    longest = max((question.answer_tokens for question in questions), default=0)
    return max(FEWEST_NEW_TOKENS, 2 * longest)


def generate_answers(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    new_tokens: int,
    batch_tokens: int,
    before_batch: Callable[[], None] = lambda: None,
    eyes: Eyes | None = None,
    images: Sequence[Sequence[str]] = (),
) -> list[str]:
    """Returns all the answers on every rank, and every rank must call it: under ZeRO-3 they work together.

    With `eyes`, `images` has the hashes of each prompt's.
    """
    positions = learnt_positions(model.config) or UNLIMITED
    config = GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        use_cache=True,
        disable_compile=True,
        eos_token_id=model.generation_config.eos_token_id,
        pad_token_id=tokenizer.pad_token_id,
    )

    lengths = sorted(map(len, prompts))

    def capacity(length: int) -> int:
        if length + new_tokens > positions:  # Its answer ends with the positions, and mustn't end others'.
            return 1
        rows = min(MOST_ROWS, batch_tokens // (length + new_tokens))
        if length > SHORT_PROMPT:  # A long prompt would have many short ones padded to its length.
            alike = bisect_right(lengths, length) - bisect_right(lengths, length // 2)
            rows = min(rows, alike // ranks.world_size())
        return out_of_memory.lowered(rows)

    model.eval()
    answers: dict[int, str] = {}
    rows, shown = range(len(prompts)), time.monotonic()
    for batch in split_padded(
        rows, lambda row: len(prompts[row]), capacity, ranks.rank(), ranks.world_size()
    ):
        before_batch()
        ids, shown_images = [prompts[row] for row in batch.rows], [images[row] for row in batch.rows if eyes]
        if eyes and ranks.world_size() > 1 and not any(shown_images):  # Each rank must run the vision tower.
            ids, shown_images = [*ids, eyes.blank["input_ids"]], [eyes.blank[HASHES]]
        inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        inputs.update(eyes.inputs(inputs["input_ids"], shown_images) if eyes else {})
        inputs = inputs.to(ranks.device())
        config.max_new_tokens = min(new_tokens, positions - inputs["input_ids"].shape[1])
        with torch.no_grad(), out_of_memory.holding(len(batch.rows)):
            tokens = model.generate(**inputs, generation_config=config)[:, inputs["input_ids"].shape[1] :]
        for row, own in () if batch.filler else zip(batch.rows, tokens.tolist(), strict=False):
            answers[row] = _text(tokenizer, own, config.eos_token_id)
        if time.monotonic() - shown > PROGRESS_SECONDS:
            shown, done = time.monotonic(), min(len(prompts), len(answers) * ranks.world_size())
            ranks.say(f"answered {done:,} of {len(prompts):,} held-out rows")
    answers = {row: answer for each in ranks.gather(answers) for row, answer in each.items()}
    return [answers[row] for row in rows]


def _text(tokenizer: Any, tokens: list[int], stops: int | list[int] | None) -> str:
    """Decodes up to the first stop token, which a tokenizer may not count as special."""
    ends = stops if isinstance(stops, list) else [stops]
    end = next((index for index, token in enumerate(tokens) if token in ends), len(tokens))
    return str(tokenizer.decode(tokens[:end], skip_special_tokens=True)).strip()
