"""Turns a run's questions into the requests that a client would send, each with its trained tokens."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from trainer.chat import ChatTemplate, Message, TemplateRefusal
from trainer.chat.tokenizer import adds_bos
from trainer.datasets.messages import WRITTEN_IMAGE
from trainer.local.gguf.chat_template import MEDIA, request_arguments
from trainer.tokenize.questions import Question

TEXT = "Which of the 12 parts failed?\nName it, and say why: it's urgent."
USER: Message = {"role": "user", "content": TEXT}
ANSWER: Message = {"role": "assistant", "content": "The pump (no. 7), which leaks."}
SYSTEM: Message = {"role": "system", "content": "You inspect machines."}


@dataclass(frozen=True)
class Prompt:
    """A conversation, or else a text, with the tokens that the trained model is given for it."""

    name: str
    tokens: list[int]
    messages: list[Message] = field(default_factory=list)
    """With MEDIA in the place of each image."""
    tools: Sequence[Message] = ()
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template, beyond its defaults."""
    images: Sequence[str] = ()
    """By their hashes."""
    rewritten: bool = False
    """Whether the template can't write the row's own turns, so that these are the ones training made."""
    text: str = ""
    adds_bos: bool = False
    """Whether the server must put BOS before the text."""

    def request(self) -> dict[str, Any]:
        """Returns the body for /v1/chat/completions, with each image empty."""
        body: dict[str, Any] = {"messages": [_for_openai(message) for message in self.messages]}
        if self.tools:
            body["tools"] = list(self.tools)
        if self.arguments:
            body["chat_template_kwargs"] = dict(self.arguments)
        return body


class Prompter:
    """A builder of prompts with their trained tokens, for a GGUF file that has the served template."""

    def __init__(self, trained: Any, served: Any, system: str | None, arguments: Mapping[str, Any]) -> None:
        self.tokenizer, self.served, self.system, self.arguments = trained, served, system, dict(arguments)
        self.trained = ChatTemplate(trained) if trained.chat_template else None
        self.file = ChatTemplate(served) if trained.chat_template else None

    def of_question(self, question: Question) -> Prompt:
        name = f"held-out row {question.row + 1}"
        if isinstance(question.prompt, str) or not self.trained:
            return self._of_text(name, question.prompt_text)
        if question.images:
            turns = [
                turn | {"content": turn["content"].replace(WRITTEN_IMAGE, MEDIA)} for turn in question.prompt
            ]
            prompt = self._as_asked(name, question.prompt_ids, turns, question.tools, question.options)
            return replace(prompt, images=question.images)
        with suppress(TemplateRefusal):
            prompt = self._of_turns(name, question.prompt, question.tools, question.options)
            if prompt.tokens == question.prompt_ids:
                return prompt
        # An earlier release stored no tools or arguments with it, so only its text is known.
        text = self.tokenizer.decode(question.prompt_ids, clean_up_tokenization_spaces=False)
        return Prompt(name, self._encode(text), text=text)

    def probes(self) -> list[Prompt]:
        """Returns prompts of our own, for a run that stored none."""
        if not self.trained:
            return [self._of_text("a text", TEXT)]
        conversations = {"a question": [USER], "a second question": [USER, ANSWER, USER]}
        default = [{"role": "system", "content": self.system}] if self.system else []
        conversations = {name: default + turns for name, turns in conversations.items()}
        conversations["a question after a system prompt"] = [SYSTEM, USER]
        return [self._of_turns(name, turns, (), {}) for name, turns in conversations.items()]

    def of_tokens(self, tokens: Sequence[str]) -> Prompt:
        text = self.tokenizer.eos_token + "".join(tokens)
        return Prompt("special_tokens", self._encode(text), text=text)

    def _of_text(self, name: str, text: str) -> Prompt:
        bos = [self.tokenizer.bos_token_id] if adds_bos(self.tokenizer) and not self.trained else []
        return Prompt(name, bos + self._encode(text), text=text, adds_bos=not self.trained)

    def _of_turns(
        self, name: str, turns: list[Message], tools: Sequence[Message], options: Mapping[str, Any]
    ) -> Prompt:
        assert self.trained and self.file
        written = self.trained.write(turns, list(tools), self.arguments | dict(options), prompt=True)
        prompt = self._as_asked(name, self._encode(written.text), turns, tools, options)
        if self.file.attempt(prompt.messages, list(tools), True, dict(prompt.arguments)) == written.text:
            return prompt
        kept = tools if self.trained.takes_tools else ()
        rewritten = self._as_asked(name, prompt.tokens, written.messages, kept, options)
        return replace(rewritten, rewritten=rewritten.messages != prompt.messages)

    def _as_asked(
        self,
        name: str,
        tokens: list[int],
        turns: list[Message],
        tools: Sequence[Message],
        options: Mapping[str, Any],
    ) -> Prompt:
        arguments = request_arguments(self.served, options, self.arguments)
        return Prompt(name, tokens, self._without_default(turns), tools, arguments)

    def _without_default(self, turns: list[Message]) -> list[Message]:
        """A client leaves out the system prompt that the template has."""
        return turns[1:] if (turns[0]["role"], turns[0]["content"]) == ("system", self.system) else turns

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return tokens


def _for_openai(message: Message) -> Message:
    turn = {key: value for key, value in message.items() if key != "weight"}
    if MEDIA in (turn["content"] or ""):
        turn["content"] = [
            {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
            if piece == MEDIA
            else {"type": "text", "text": piece}
            for piece in filter(None, re.split(f"({MEDIA})", turn["content"]))
        ]
    if "tool_calls" in turn:
        turn["tool_calls"] = list(map(_call_for_openai, turn["tool_calls"]))
    return turn


def _call_for_openai(call: Message) -> Message:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {"type": "function", **call, "function": call["function"] | {"arguments": text}}
