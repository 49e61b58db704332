"""Generates a model's greedy answers, in batches that are spread over the ranks."""

import time
from bisect import bisect_right
from collections.abc import Callable, Sequence
from typing import Any

import torch
from transformers import GenerationConfig

from trainer.chat.parser import ResponseParser
from trainer.datasets.rows import counted
from trainer.distributed import out_of_memory, ranks
from trainer.distributed.batches import split_padded
from trainer.inference.scoring.budget import TokenBudget
from trainer.model.origin import learnt_positions
from trainer.sizing.lengths import UNLIMITED
from trainer.tokenize.image_encoder import HASHES, ImageEncoder
from trainer.tokenize.questions import Question

MOST_ROWS = 32  # in a batch
SHORT_PROMPT = 256  # tokens
PROGRESS_SECONDS = 10


def generate_answers(
    model: Any,
    parser: ResponseParser,
    questions: Sequence[Question],
    budget: TokenBudget,
    batch_tokens: int,
    before_batch: Callable[[], None] = lambda: None,
    image_encoder: ImageEncoder | None = None,
) -> list[list[int]]:
    """Returns each answer's tokens, which end in a stop token unless it ran out of room.

    Every rank gets them all, and must call this: under ZeRO-3 they work together.
    """
    tokenizer, stops = parser.tokenizer, model.generation_config.eos_token_id
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or UNLIMITED
    # The model would look for a further image at each of these.
    image_tokens: set[int] = set()
    if image_encoder:
        image_tokens = set(image_encoder.blank["input_ids"]) & set(tokenizer.added_tokens_decoder)
    answers: list[list[int]] = [[] for _ in questions]
    rows, new_tokens = list(range(len(questions))), budget.tokens
    while rows:
        prompts = [questions[row].prompt_ids + answers[row] for row in rows]
        images = [questions[row].images for row in rows]
        outputs = _generate(
            model, tokenizer, prompts, new_tokens, batch_tokens, before_batch, image_encoder, images
        )
        more = {}
        for row, prompt, output in zip(rows, prompts, outputs, strict=True):
            answers[row] += output
            if output[-1] in stops:  # The model's own may be ones that the tokenizer doesn't know as stops.
                answers[row][-1] = parser.stop_ids[0]
            elif len(prompt) + len(output) < context and image_tokens.isdisjoint(output):
                more[row] = budget.more(parser, questions[row].prompt_ids, answers[row])
        rows, new_tokens = [row for row in more if more[row]], max(more.values(), default=0)
        if rows:
            ranks.say(f"giving {counted(len(rows), 'unfinished answer')} {new_tokens:,} more tokens")
    return answers


def _generate(
    model: Any,
    tokenizer: Any,
    prompts: Sequence[list[int]],
    new_tokens: int,
    batch_tokens: int,
    before_batch: Callable[[], None],
    image_encoder: ImageEncoder | None,
    images: Sequence[Sequence[str]],
) -> list[list[int]]:
    """With an `image_encoder`, `images` has the hashes of each prompt's."""
    positions, stops = learnt_positions(model.config) or UNLIMITED, model.generation_config.eos_token_id
    config = GenerationConfig(
        do_sample=False,
        repetition_penalty=1.0,
        use_cache=True,
        disable_compile=True,
        eos_token_id=stops,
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
    answers: dict[int, list[int]] = {}
    rows, shown, world_size = range(len(prompts)), time.monotonic(), ranks.world_size()
    for batch in split_padded(rows, lambda row: len(prompts[row]), capacity, ranks.rank(), world_size):
        before_batch()
        ids = [prompts[row] for row in batch.rows]
        shown_images = [images[row] for row in batch.rows if image_encoder]
        if image_encoder and world_size > 1 and not any(shown_images):  # Each rank must run the vision tower.
            ids, shown_images = [*ids, image_encoder.blank["input_ids"]], [image_encoder.blank[HASHES]]
        inputs = tokenizer.pad({"input_ids": ids}, padding_side="left", return_tensors="pt")
        if image_encoder:
            inputs.update(image_encoder.inputs(inputs["input_ids"], shown_images))
        inputs = inputs.to(ranks.device())
        config.max_new_tokens = min(new_tokens, positions - inputs["input_ids"].shape[1])
        with torch.no_grad(), out_of_memory.holding(len(batch.rows)):
            tokens = model.generate(**inputs, generation_config=config)[:, inputs["input_ids"].shape[1] :]
        for row, own in () if batch.filler else zip(batch.rows, tokens.tolist(), strict=False):
            answers[row] = own[: next((n for n, token in enumerate(own, 1) if token in stops), None)]
        if time.monotonic() - shown > PROGRESS_SECONDS:
            shown, done = time.monotonic(), min(len(prompts), len(answers) * world_size)
            ranks.say(f"answered {done:,} of {len(prompts):,} held-out rows")
    answers = {row: answer for each in ranks.gather(answers) for row, answer in each.items()}
    return [answers[row] for row in rows]
