"""Sends a sample of a run's held-out rows to a replica's engine, and holds the answers to the run's own."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import requests

from trainer import quiet
from trainer.chat.parser import Answer
from trainer.chat.tokenizer import load_plain_tokenizer
from trainer.datasets.messages import Message
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput
from trainer.inference.scoring.scores import ScoredAnswers, Scorer
from trainer.runs.noise import difference
from trainer.sources.locations import ModelSource
from trainer.spec.promoted import CHECK_JSON, MODEL_JSON, PromotedModel
from trainer.tokenize.questions import Question

AT_ONCE = 8
OPENING = 32  # characters. Rounding sends long answers apart sooner or later, but seldom so soon.
LEAST_FALL = 0.05  # of a score. Where rounding changes most answers, one test in twenty would find a fall.
CHAT, COMPLETIONS = "chat/completions", "completions"


@dataclass(frozen=True)
class CheckedAnswer:
    """A held-out question as a client would send it, with the answer that the run gave."""

    question: Question
    path: str
    request: dict[str, Any]
    expected: Message


@dataclass(frozen=True)
class ReplicaCheck:
    """The content of check.json."""

    scores: list[str]
    """Built-in ones. A judge or the user's code isn't run where production is served."""
    answers: list[CheckedAnswer]

    @classmethod
    def read(cls, file: Path) -> "ReplicaCheck":
        stored = json.loads(file.read_bytes())
        answers = [
            CheckedAnswer(**each | {"question": Question(**each["question"])}) for each in stored["answers"]
        ]
        return cls(stored["scores"], answers)

    def judge(self, tokenizer: Any, served: Sequence[Message]) -> list[str]:
        """Returns lines on how the served answers match the run's. Raises BadInput if they don't."""
        scorer = Scorer(self.scores, [each.question for each in self.answers], tokenizer)
        theirs, ours = _scored(scorer, [each.expected for each in self.answers]), _scored(scorer, served)
        findings = [*self._of_scores(theirs, ours), _of_openings(theirs.answers, ours.answers)]
        if failed := [text for text, passes in findings if not passes]:
            raise BadInput(f"it doesn't answer as the run did: {'; '.join(failed)}")
        return [text for text, _ in findings]

    def _of_scores(self, theirs: ScoredAnswers, ours: ScoredAnswers) -> Iterator[tuple[str, bool]]:
        units = [each.question.prompt_hash for each in self.answers]
        for name in self.scores:
            pairs = list(zip(theirs.values[name], ours.values[name], strict=True))
            if test := difference(pairs, units):
                scored, served = (
                    fmean(value for value in side if value is not None) for side in zip(*pairs, strict=True)
                )
                text = (
                    f"{name} is {served:.3f} here and was {scored:.3f}, on {test.rows} rows ({test.p_text})"
                )
                yield text, test.within_noise or scored - served < LEAST_FALL


def _scored(scorer: Scorer, messages: Sequence[Message]) -> ScoredAnswers:
    """Reads each as the model's own output, since an engine may leave reasoning or calls in the text."""
    tokenizer, stop = scorer.parser.tokenizer, scorer.parser.stop_ids[0]
    outputs = []
    for message in messages:
        text = Answer(message.get("content") or "", tool_calls=message.get("tool_calls") or ()).text
        ids = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        outputs.append(ids if message.get("cut_off") else [*ids, stop])
    scored = scorer.score(outputs)
    scored.require_complete()
    scored.answers = [
        replace(answer, reasoning=message.get("reasoning_content") or answer.reasoning)
        for answer, message in zip(scored.answers, messages, strict=True)
    ]
    return scored


def _of_openings(theirs: Sequence[Answer], ours: Sequence[Answer]) -> tuple[str, bool]:
    """Finds another model even where the run has no score, or too few rows or too low a one for a fall."""
    same = 0
    for expected, served in zip(theirs, ours, strict=True):
        texts = (expected.reasoning, served.reasoning) if expected.reasoning else (expected.text, served.text)
        wanted, given = (" ".join(text.split())[:OPENING] for text in texts)
        same += given.startswith(wanted[:-1]) if expected.cut_off else given == wanted
    return f"{same} of {len(ours)} answers begin as the run's did", same >= max(1, len(ours) // 2)


class EngineClient:
    """A client of the engine in the same pod."""

    def __init__(self, name: str, port: int) -> None:
        self.name, self.url, self.session = name, f"http://127.0.0.1:{port}", requests.Session()
        self.session.trust_env = False
        self.session.headers["Connection"] = "close"

    def wait(self) -> None:
        while True:
            with suppress(requests.RequestException):
                if self.session.get(f"{self.url}/health", timeout=10).ok:
                    return
            time.sleep(0.5)

    def answer(self, asked: CheckedAnswer) -> Message:
        """States no temperature and no system prompt, so that the engine's defaults are checked too."""
        reply = self.session.post(f"{self.url}/v1/{asked.path}", json=asked.request | {"model": self.name})
        if 400 <= reply.status_code < 500:
            print(f"The engine said: {' '.join(reply.text.split())[:600]}", file=sys.stderr)
            row, log = asked.question.row + 1, f"`tunestack logs {self.name}` says why"
            raise BadInput(f"the engine refuses held-out row {row} with {reply.status_code}; {log}")
        reply.raise_for_status()
        choice = reply.json()["choices"][0]
        message = choice.get("message") or {"content": choice["text"]}
        return {
            "content": message.get("content"),
            "reasoning_content": message.get("reasoning") or message.get("reasoning_content"),
            "tool_calls": [_call(each["function"]) for each in message.get("tool_calls") or ()],
            "cut_off": choice["finish_reason"] == "length",
        }


def _call(function: Message) -> Message:
    arguments = function["arguments"]
    with suppress(ValueError):
        arguments = json.loads(arguments)
    return {"type": "function", "function": {"name": function["name"], "arguments": arguments}}


def main(folder: Path, name: str, port: int) -> int:
    quiet.no_chatter()
    model = PromotedModel.model_validate_json((folder / MODEL_JSON).read_bytes())
    check, engine = ReplicaCheck.read(folder / CHECK_JSON), EngineClient(name, port)
    say = partial(print, file=sys.stderr, flush=True)
    try:
        tokenizer = load_plain_tokenizer(ModelSource(str(folder / model.served)), model.trust_remote_code)
        say(f"The files of {model.pin} are intact. Waiting for the engine.")
        engine.wait()
        say(f"Checking {len(check.answers)} answers.")
        with ThreadPoolExecutor(AT_ONCE) as pool:
            served = list(pool.map(engine.answer, check.answers))
        say(f"Passed: {'; '.join(check.judge(tokenizer, served))}.")
    except BadInput as error:
        say(error)
        return EXIT_BAD_INPUT
    except requests.RequestException as error:
        say(f"error: the engine failed while it was checked: {error}")
        return EXIT_FAILED
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])))
