"""Collects the held-out rows that the model answers, each with its reference answer and its columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from trainer.chat import TemplateRefusal
from trainer.chat.parser import ResponseParser
from trainer.chat.rewriting import calls_as_text
from trainer.datasets.kinds import AskedTurn
from trainer.datasets.messages import IMAGE, WRITTEN_IMAGE, Message, split_reasoning
from trainer.datasets.rows import Row, columns_of
from trainer.datasets.schemas import Example
from trainer.spec import Eval, Recipe
from trainer.tokenize.encoding import Encoder

SAMPLES = 3  # the rows that a run without scores answers, for a person to read


@dataclass(frozen=True)
class Question:
    """A turn of a held-out row, as the model is asked for it."""

    prompt_ids: list[int]
    prompt: str | list[Message]
    """As a reward function gets it: text, or a conversation's turns."""
    reference: str | None
    """The row's answer without its reasoning, and with any calls in <tool_call> tags."""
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
    tools: Sequence[dict[str, Any]] = ()
    options: Row = field(default_factory=dict)
    """The template's arguments with which the prompt was written."""
    is_last: bool = True
    """Whether it asks for the row's last answer, and not for a call on the way there."""
    misreading: str | None = None
    """What would go wrong if the model gave the row's own answer, as its template writes that."""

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
    if recipe.task_spec.is_reward_model:
        return 0
    return recipe.eval.max_rows if recipe.eval.all_scores else SAMPLES


def stored_count(recipe: Recipe) -> int:
    """Scores aren't part of a run's id, so a run stores questions for those that may be added."""
    return question_count(recipe) and max(question_count(recipe), Eval().max_rows)


def questions_of(example: Example, record: Row, encoder: Encoder, parser: ResponseParser) -> list[Question]:
    """Returns a question for each of the row's turns that calls a tool, and one for its last answer."""
    tokenizer, kind, columns = parser.tokenizer, encoder.task.kind, columns_of(record)

    def length(text: str) -> int:
        return len(tokenizer.encode(text, add_special_tokens=False, verbose=False))

    misreading = None
    try:
        turns = kind.asked_turns(encoder, example)
    except TemplateRefusal as refusal:
        turns, misreading = [], f"its prompt can't be written alone ({refusal})"
    if not turns:  # Plain text has no prompt, so its first half serves as one.
        halves = kind.prompt_and_answer(encoder.encode(example, record)[0])
        text, rest = (tokenizer.decode(half, skip_special_tokens=True) for half in halves)
        return [Question(halves[0], text, rest.strip(), length(rest.strip()), columns, misreading=misreading)]

    def question(turn: AskedTurn) -> Question:
        ids, prompt, answer, options, trained = turn
        if not answer:
            return Question(ids, prompt, columns.get("reference"), 0, columns, options=options)
        why, reference = split_reasoning(calls_as_text([answer])[0])
        images = []
        if encoder.image_encoder and not isinstance(prompt, str):
            count = sum(each["content"].count(IMAGE) for each in prompt)
            images = [encoder.image_encoder.keep(image)[0] for image in example.images[:count]]
            prompt = [each | {"content": each["content"].replace(IMAGE, WRITTEN_IMAGE)} for each in prompt]
        return Question(
            ids,
            prompt,
            reference.strip(),
            length(why + reference),
            columns,
            images,
            tools=example.tools,
            options=options,
            is_last=turn is turns[-1],
            misreading=parser.misreading(*trained, reference, example.tools) if trained else None,
        )

    return [question(turn) for turn in turns]


def of_first_rows(questions: list[Question], count: int) -> list[Question]:
    """Returns the questions of the first `count` rows that they come from."""
    rows = set(list(dict.fromkeys(question.row for question in questions))[:count])
    return [question for question in questions if question.row in rows]
