"""Puts a few training rows before each held-out question, for the baseline that `eval.shots` asks for."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cache
from itertools import count
from pathlib import Path
from typing import Self

from trainer.chat import TemplateRefusal
from trainer.datasets.messages import Message, split_reasoning
from trainer.datasets.rows import counted
from trainer.datasets.schemas import Example
from trainer.datasets.split import hash_of, is_plain_text
from trainer.datasets.turns import turn
from trainer.errors import BadInput, Problem
from trainer.sizing.lengths import UNLIMITED
from trainer.spec.evaluation import NO_SHOTS_FOR_TEXT, NO_SHOTS_WITH_IMAGES, Eval
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.questions import Question

SHOTS_JSON = "shots.json"  # in a run's rows
LEAST_ROOM = 64  # tokens that a prompt leaves for its answer, unless `eval.max_new_tokens` says how many


def _refusal(message: str) -> BadInput:
    return BadInput(Problem(message, "eval.shots"))


class ShotSample:
    """A sample of the training examples by their prompts' hashes, so that no seed or hardware changes it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._drawn: dict[int, Example] = {}
        self._highest = 2**64

    def add(self, prompt: int, example: Example) -> None:
        """Takes an example that is trained on whole."""
        if not self._size or not example.good or is_plain_text(example):
            return
        if (draw := hash_of(b"shot", prompt.to_bytes(8))) < self._highest:
            self._drawn.setdefault(draw, example)
            if len(self._drawn) > self._size:
                del self._drawn[max(self._drawn)]
                self._highest = max(self._drawn)

    def examples(self) -> list[Example]:
        if len(self._drawn) < self._size:
            found = counted(len(self._drawn), "training row")
            cause = f"needs {self._size:,} different prompts, each with a good answer that isn't cut"
            raise _refusal(f"{cause}, and finds {found}; {'lower' if self._drawn else 'remove'} it")
        return [self._drawn[draw] for draw in sorted(self._drawn)]


@dataclass(frozen=True)
class ShotPrompt:
    """The prompt of a held-out question, with training rows before it."""

    ids: list[int]
    shots: int
    """Fewer than `eval.shots` if the model has no room for more."""
    stop: str | None = None
    """Without a chat template, the text between two rows, at which the answer ends."""


@dataclass(frozen=True)
class ShotPrompts:
    """The few-shot prompts of a run's stored questions, with the keys of `eval` that they were made for."""

    shots: int
    max_new_tokens: int | None
    by_row: dict[str, list[ShotPrompt]]
    """For each held-out row's number, one for each of its questions."""

    @classmethod
    def load(cls, folder: Path, settings: Eval) -> Self | None:
        """Returns None unless the folder has those that the settings ask for."""
        if not (settings.shots and (folder / SHOTS_JSON).is_file()):
            return None
        stored = json.loads((folder / SHOTS_JSON).read_bytes())
        if (stored["shots"], stored["max_new_tokens"]) != (settings.shots, settings.max_new_tokens):
            return None
        by_row = {row: [ShotPrompt(**each) for each in own] for row, own in stored["by_row"].items()}
        return cls(settings.shots, settings.max_new_tokens, by_row)

    def save(self, folder: Path) -> None:
        (folder / SHOTS_JSON).write_text(json.dumps(asdict(self)))

    def of(self, questions: Sequence[Question]) -> list[ShotPrompt]:
        """Takes all the questions of some rows."""
        return [each for row in dict.fromkeys(q.row for q in questions) for each in self.by_row[str(row)]]


def shot_prompts(
    sample: ShotSample,
    asked: Sequence[tuple[Example, list[Question]]],
    encoder: Encoder,
    settings: Eval,
    positions: int,
) -> ShotPrompts:
    """Takes each held-out example with its questions. Raises BadInput for rows that can't take shots."""
    assert settings.shots
    if encoder.image_encoder:
        raise _refusal(NO_SHOTS_WITH_IMAGES)
    if any(is_plain_text(example) for example, _ in asked):
        raise _refusal(NO_SHOTS_FOR_TEXT)
    shots, encoder, by_row = sample.examples(), encoder.up_to(UNLIMITED), {}
    for example, questions in asked:
        if any(shot.tools and shot.tools != example.tools for shot in shots):
            raise _refusal("would show calls of tools that a held-out row doesn't offer; remove it")
        longest = max(each.answer_tokens for each in questions)
        room = positions - (settings.max_new_tokens or max(LEAST_ROOM, 2 * longest))
        by_row[str(questions[0].row)] = _with_most_shots(shots, example, questions, encoder, room)
    if (most := max(own[0].shots for own in by_row.values())) < settings.shots:
        cause = f"the model's {positions:,} positions have room for {counted(most, 'shot')} and an answer"
        raise _refusal(f"{cause}; {'lower' if most else 'remove'} it, or set a lower eval.max_new_tokens")
    return ShotPrompts(settings.shots, settings.max_new_tokens, by_row)


def _with_most_shots(
    shots: list[Example], example: Example, questions: list[Question], encoder: Encoder, room: int
) -> list[ShotPrompt]:
    """Leaves out whole shots, from the last on, until the prompts have at most `room` tokens."""

    @cache
    def prompts(number: int) -> list[ShotPrompt]:
        if not number:
            return [ShotPrompt(each.prompt_ids, 0) for each in questions]
        return _with_shots(shots[:number], example, questions, encoder)

    def too_long(number: int) -> bool:
        return any(len(each.ids) > room for each in prompts(number))

    return prompts(
        bisect_left(range(1, len(shots)), True, key=too_long) if too_long(len(shots)) else len(shots)
    )


def _with_shots(
    shots: list[Example], example: Example, questions: list[Question], encoder: Encoder
) -> list[ShotPrompt]:
    stop = None
    if isinstance(text := questions[0].prompt, str):
        stop = _separator(shots)
        joined = [turn("user", stop.join([*map(_as_text, shots), text]))]
        example = replace(example, prompt=joined)
    else:
        system = [each for each in (example.prompt + example.answer)[:1] if each["role"] == "system"]
        shown = [each for shot in shots for each in _as_turns(shot, system)]
        answer = example.answer if example.prompt else example.answer[len(system) :]
        example = replace(example, prompt=[*system, *shown, *example.prompt[len(system) :]], answer=answer)
    try:
        turns = encoder.task.kind.asked_turns(encoder, example)
    except TemplateRefusal as error:
        fix = "remove it, or set another data.chat_template"
        raise _refusal(
            f"the chat template refuses several rows as one conversation ({error}); {fix}"
        ) from None
    return [ShotPrompt(each.prompt_ids, len(shots), stop) for each in turns[: len(questions)]]


def _until_last_answer(shot: Example) -> list[Message]:
    turns = shot.prompt + shot.answer
    answers = (n for n, each in enumerate(turns) if each["role"] == "assistant" and each.get("weight") != 0)
    return turns[: max(answers) + 1]


def _as_turns(shot: Example, system: list[Message]) -> list[Message]:
    """A conversation has one system turn, so a shot that has another opens its first turn with that."""
    first, *rest = turns = _until_last_answer(shot)
    if first["role"] != "system":
        return turns
    if [first["content"]] == [each["content"] for each in system]:
        return rest
    return [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]


def _as_text(shot: Example) -> str:
    *prompt, answer = _until_last_answer(shot)
    return "\n".join(each["content"] for each in prompt) + split_reasoning(answer)[1]


def _separator(shots: list[Example]) -> str:
    """Returns the fewest blank lines that no answer holds."""
    answers = [_until_last_answer(shot)[-1]["content"].strip() for shot in shots]
    return next("\n" * n for n in count(2) if not any("\n" * n in answer for answer in answers))
