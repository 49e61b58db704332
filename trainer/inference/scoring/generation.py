"""Has a model answer questions, and gives an unfinished answer more room."""

import time
from collections.abc import Callable, Sequence

from trainer.chat.parser import ResponseParser
from trainer.datasets.rows import counted
from trainer.distributed import ranks
from trainer.inference.answering import Answerer
from trainer.inference.decoders import Prompt
from trainer.inference.scoring.budget import TokenBudget
from trainer.tokenize.questions import Question

PROGRESS_SECONDS = 10


def generate_answers(
    answerer: Answerer,
    parser: ResponseParser,
    questions: Sequence[Question],
    budget: TokenBudget,
    stoppable: bool = True,
    progress: Callable[[int], None] | None = None,
) -> list[list[int]]:
    """Returns each answer's tokens, which end in a stop token unless it ran out of room.

    Every rank must call this, and gets them all. `progress` is told how many questions are answered, from 0
    again when some get more room. Without it, they are reported as held-out rows.
    """
    # The model would look for a further image at each of these.
    image_tokens: set[int] = set()
    if encoder := answerer.image_encoder:
        image_tokens = set(encoder.blank["input_ids"]) & set(parser.tokenizer.added_tokens_decoder)
    answers: list[list[int]] = [[] for _ in questions]
    rows, new_tokens = list(range(len(questions))), budget.tokens
    while rows:
        prompts = [Prompt(questions[row].prompt_ids + answers[row], questions[row].images) for row in rows]
        outputs, more = answerer.answer(prompts, new_tokens, stoppable, progress or _progress(len(rows))), {}
        for row, prompt, output in zip(rows, prompts, outputs, strict=True):
            answers[row] += output
            if output[-1] in answerer.stops:  # which may be ones that the tokenizer doesn't know as stops
                answers[row][-1] = parser.stop_ids[0]
            elif len(prompt.ids) + len(output) < answerer.context and image_tokens.isdisjoint(output):
                more[row] = budget.more(parser, questions[row].prompt_ids, answers[row])
        rows, new_tokens = [row for row in more if more[row]], max(more.values(), default=0)
        if rows:
            ranks.say(f"giving {counted(len(rows), 'unfinished answer')} {new_tokens:,} more tokens")
    return answers


def _progress(total: int) -> Callable[[int], None]:
    shown = time.monotonic()

    def show(done: int) -> None:
        nonlocal shown
        if time.monotonic() - shown > PROGRESS_SECONDS:
            shown = time.monotonic()
            ranks.say(f"answered {done:,} of {total:,} held-out rows")

    return show
