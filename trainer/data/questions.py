"""Collects the held-out rows that the model answers, each with its reference answer and its columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.chat import Refused, reasoning
from trainer.chat.rewriting import calls_as_text
from trainer.data.encoding import Encoder, columns_of
from trainer.data.samples import sample
from trainer.recipe import Eval, Recipe
from trainer.records.messages import IMAGE, WRITTEN_IMAGE, Message
from trainer.records.rows import Row
from trainer.records.shapes import Example

SAMPLES = 3  # the rows that a run without scores answers, for a person to read


@dataclass(frozen=True)
class Question:
    """A held-out row as the model is asked it."""

    prompt_ids: list[int]
    prompt: str | list[Message]
    """As a reward function gets it: text, or a conversation's turns."""
    reference: str | None
    answer_tokens: int
    """The length of the row's own answer, with its reasoning."""
    columns: Row
    images: Sequence[str] = ()
    """The hashes of those in the prompt."""
    row: int = 0
    """Its number among the held-out rows."""
    prompt_hash: int = 0
    trained: bool = False
    """Whether its prompt was trained on, so that it counts in no figure."""
    chooses: bool = False
    """Whether it is one of the rows that choose a step or a run, apart from the reported ones."""
    decides: bool = False
    """Whether `eval.best` goes by it: as a choosing row, or as any row if there are none."""

    @property
    def prompt_text(self) -> str:
        """The prompt for a person to read. A lone question goes without its role, and its system prompt."""
        if isinstance(self.prompt, str):
            return self.prompt
        turns = [turn for turn in calls_as_text(self.prompt) if turn["role"] != "system"]
        if len(turns) == 1:
            return str(turns[0]["content"])
        return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in turns)


def question_count(recipe: Recipe) -> int:
    if recipe.task_spec.rates:
        return 0
    return recipe.eval.max_rows if recipe.eval.all_scores else SAMPLES


def stored_count(recipe: Recipe) -> int:
    """Scores aren't part of a run's id, so a run stores questions for those that may be added."""
    return question_count(recipe) and max(question_count(recipe), Eval().max_rows)


def question_of(example: Example, record: Row, encoder: Encoder, tokenizer: Any) -> Question:
    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    columns = columns_of(record)
    try:
        asked = encoder.last_prompt(example)
    except Refused:
        asked = None
    if not asked:  # Plain text has no prompt, so its first half serves as one.
        halves = sample(encoder.encode(example, record)[0], tokenizer)
        prompt = tokenizer.decode(halves.prompt_ids, skip_special_tokens=True)
        return Question(halves.prompt_ids, prompt, halves.reference, length(halves.reference), columns)
    ids, prompt, answer = asked
    if not answer:
        return Question(ids, prompt, columns.get("reference"), 0, columns)
    why, reference = reasoning.split(calls_as_text([answer])[0])
    images = []
    if encoder.eyes and not isinstance(prompt, str):
        count = sum(turn["content"].count(IMAGE) for turn in prompt)
        images = [encoder.eyes.keep(image)[0] for image in example.images[:count]]
        prompt = [turn | {"content": turn["content"].replace(IMAGE, WRITTEN_IMAGE)} for turn in prompt]
    return Question(ids, prompt, reference.strip(), length(why + reference), columns, images)
