"""Writes examples with the chat template and tokenizes them, in the ways that kinds of row ask for."""

import copy
from bisect import bisect_left, bisect_right
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from transformers import PreTrainedTokenizerBase

from trainer.chat import ChatTemplate, TemplateRefusal, reasoning
from trainer.chat.renderer import RenderedChat
from trainer.chat.rewriting import calls_as_text, tools_in_system_turn
from trainer.chat.tokenizer import adds_bos, has_stand_in_template, stop_token_ids, token_id
from trainer.chat.writer import REGROUPING, REWRITES
from trainer.datasets.kinds import AskedTurn
from trainer.datasets.messages import IMAGE, REASONING_KEYS, Message, shared_length, split_reasoning
from trainer.datasets.rows import IGNORED, PROMPT_TOO_LONG, BrokenRow, DroppedRow, Row
from trainer.datasets.schemas import Example
from trainer.sizing.lengths import UNLIMITED
from trainer.spec.tasks import TASKS
from trainer.tokenize.image_encoder import HASHES, ExpandedText, HasImages, ImageEncoder

NO_ANSWER = "no answer, or an empty one"
NO_PROMPT = "an empty prompt"
NO_PLACE_FOR_TOOLS = "tools and template arguments have no effect without a chat template"
CHARACTERS_PER_TOKEN = 32  # far above any language's mean; only a first guess at how much text to tokenize


class TokenizedText(NamedTuple):
    """A text's token ids, with the means to find the tokens of a span of its characters."""

    ids: list[int]
    """Of the whole text, or of a start of it that is longer than `max_length`."""
    reach: int
    """How many characters the first `max_length` tokens cover."""
    between: Callable[[int, int], slice]
    """The tokens that overlap a span of characters."""


class Encoder:
    """Turns examples into token ids, with a model's chat template and tokenizer."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        task: str,
        max_length: int = UNLIMITED,
        train_on: str = "all",
        options: dict[str, Any] | None = None,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        """`options` are the run's arguments for the chat template. A row's own win over them.

        Without an `image_encoder`, a row with images raises `HasImages`.
        """
        self.image_encoder = image_encoder
        self.tokenizer, self._max_length = tokenizer, max_length
        self._train_on, self.options = train_on, options or {}
        self.task = TASKS[task]
        self._template = ChatTemplate(tokenizer) if tokenizer.chat_template else None
        self._stand_in = has_stand_in_template(tokenizer)
        self.bos = [int(tokenizer.bos_token_id)] if adds_bos(tokenizer) else []
        self._eos_id = int(tokenizer.eos_token_id)
        self._stops = set(stop_token_ids(tokenizer))
        self._inner: dict[int, bool] = {}
        """The tokens within a turn that may end one too, and whether they do so in place of a stop."""
        if template := self._template:
            for token in template.inner_tokens.intersection(template.turn_ends + template.call_ends):
                self._inner[token_id(tokenizer, token)] = token in template.turn_ends
        self._backend = tokenizer.backend_tokenizer if tokenizer.is_fast else None
        tokenizer.encode("")  # turns off the truncation and padding that a tokenizer.json may be saved with
        self.forms: set[str] = set()
        """How rows were written so far: "templated", "joined" or both."""
        self.prompt_lengths: set[int] = set()
        """Those of the rows so far that are stored without their tokens."""
        self._by_length = {max_length: self}

    @property
    def refuses_mixed_forms(self) -> bool:
        """Whether the rows so far were written in both forms, for a task whose prompts must be alike."""
        return self.task.samples and len(self.forms) > 1

    def up_to(self, max_length: int) -> "Encoder":
        """Returns the same encoder, but for the length at which it cuts rows."""
        if max_length not in self._by_length:
            self._by_length[max_length] = other = copy.copy(self)
            other._max_length = max_length
        return self._by_length[max_length]

    def encode(self, example: Example, record: Row) -> tuple[Row, bool]:
        """Returns the row, and whether it was cut."""
        if example.images and not self.image_encoder:
            raise HasImages
        try:
            return self.task.kind.encode(self, example, record)
        except TemplateRefusal as error:
            raise BrokenRow(
                f"the chat template refuses it ({error}); mend it, or set data.chat_template"
            ) from None
        except UnicodeEncodeError as error:
            raise BrokenRow(f"holds half a character, {error.object[error.start]!a}; remove it") from None

    def with_labels(self, example: Example) -> tuple[Row, bool]:
        """Returns `input_ids`, and `labels` for the assistant's turns, and whether they were cut."""
        answer = _trimmed(example.answer, example)
        if self._train_on == "last":
            answer = [*_as_context(answer[:-1]), answer[-1]]
        asked = [message for message in example.prompt + answer[:-1] if message["role"] != "system"]
        if asked and not any(map(_says_something, asked)):
            raise DroppedRow(NO_PROMPT)
        if template := self._template_for(example):
            (conversation,) = _write(template, example, [(_as_context(example.prompt) + answer, False)])
            expanded = self._with_images(example, conversation)
            tokens, bos = self._tokens(expanded.text), []
            spans = list(map(expanded.moved, template.spans(conversation, tokens.reach)))
            complete = len(spans) >= sum(_is_trained(message) for message in conversation.messages)
        else:
            prompt = _joined(example.prompt)
            text = prompt + _joined(answer)
            expanded = self._with_images(example, RenderedChat([], text, lambda *_: text))
            tokens, spans, complete = self._tokens(text, whole=not prompt), [(len(prompt), len(text))], True
            bos = self._missing_bos(tokens.ids)
        trained = [tokens.between(*span) for span in spans]
        # What follows the last answer's end token can't affect the loss.
        ids = tokens.ids[: trained[-1].stop] if trained and complete else tokens.ids
        labels = [IGNORED] * len(ids)
        for span in trained:
            labels[span] = ids[span]
        for span in trained[:-1] if self._inner else ():
            self._teach_to_stop(labels, span.stop)
        if complete and ids and ids[-1] not in (self._stops if template else [self._eos_id]):
            ids, labels = [*ids, self._eos_id], [*labels, self._eos_id]
        ids, labels = bos + ids, ([IGNORED] * len(bos) if example.prompt else bos) + labels
        if (kept := labels[1 : self._max_length]).count(IGNORED) == len(kept):
            raise DroppedRow(PROMPT_TOO_LONG)
        end = min(len(ids), self._max_length)
        while example.images and labels[end - 1] == IGNORED:  # so that no image is cut through
            end -= 1
        row: Row = {"input_ids": ids[:end], "labels": labels[:end]}
        if self.image_encoder:
            row[HASHES] = [name for name, at in expanded.images if tokens.between(at, at + 1).start < end]
        return row, len(ids) > self._max_length

    def _teach_to_stop(self, labels: list[int], end: int) -> None:
        """An earlier turn may end in a token that is no stop, as gpt-oss's do. Its target becomes a stop."""
        if labels[end - 1] in self._inner:
            replaces = self._inner[labels[end - 1]]
            labels[end - 1 if replaces else end] = self._eos_id

    def _with_images(self, example: Example, conversation: RenderedChat) -> ExpandedText:
        """Writes out the tokens of those of the row's images that the conversation has."""
        if not self.image_encoder:
            return ExpandedText(conversation.text)
        count = sum(message["content"].count(IMAGE) for message in conversation.messages)
        return self.image_encoder.expand(conversation.text, example.images[:count])

    def whole_answers(self, example: Example, **columns: list[Message]) -> tuple[Row, bool]:
        """Returns `prompt_ids`, and the tokens of the answer that each column is given."""
        sides = [_trimmed(answer, example) for answer in columns.values()]
        answers = (message for side in sides for message in side if message["role"] == "assistant")
        if not all(map(_is_trained, answers)):
            whole = "chosen and rejected are compared" if len(sides) > 1 else "an answer is judged"
            raise BrokenRow(f"{whole} whole, so move a masked turn into the prompt")
        if not any(_says_something(message) for message in example.prompt):
            raise DroppedRow(NO_PROMPT)
        prompt, *encoded = self.prompt_and_answers(example, sides)
        if (room := self._max_length - len(prompt)) <= 0:
            raise DroppedRow(PROMPT_TOO_LONG)
        row = {column: ids[:room] for column, ids in zip(columns, encoded, strict=True)}
        return {"prompt_ids": prompt, **row}, max(map(len, encoded)) > room

    def prompt_and_answers(self, example: Example, sides: list[list[Message]]) -> list[list[int]]:
        """Makes the tokens that TRL's DPOTrainer would, down to the text after the end token."""
        if template := self._template_for(example):
            each = [(example.prompt + side, not side) for side in ([], *sides)]
            texts = [conversation.text for conversation in _write(template, example, each)]
        else:
            texts = [_joined(example.prompt) + _joined(side) for side in ([], *sides)]
        whole = [self._tokens(text, whole=True).ids for text in texts]
        if not template:
            whole = [self._missing_bos(ids) + ids for ids in whole]
        shared = shared_length(*whole)
        answers = (ids[shared:] for ids in whole[1:])
        ended = ([*ids, self._eos_id] if self._stops.isdisjoint(ids) else ids for ids in answers)
        return [whole[0][:shared], *ended]

    def prompt_to_sample(self, example: Example) -> tuple[str | list[Message], str | None, Row]:
        """Returns the prompt as TRL takes it, the row's own answer, and its arguments for the template."""
        messages = example.prompt + example.answer
        reference = None
        while messages and messages[-1]["role"] == "assistant":
            reference = calls_as_text([messages.pop()])[0]["content"]
        if not any(_says_something(message) for message in messages):
            raise DroppedRow(NO_PROMPT)
        prompt: str | list[Message]
        own: Row = {}
        if template := self._template_for(example):
            if example.tools:  # TRL takes no tools from a row
                messages = tools_in_system_turn(messages, example.tools)
            own = example.options
            options = self.options | own
            (conversation,) = _write(
                template, replace(example, tools=[], options=options), [(messages, True)]
            )
            prompt, text = template.in_dialect(conversation.messages), conversation.text
        else:
            prompt = text = _joined(messages)
        if self.refuses_mixed_forms:
            raise BrokenRow("GRPO can't mix conversations with bare prompts; set data.chat_template: plain")
        if (length := len(self._tokens(text, whole=True).ids)) >= self._max_length:
            raise DroppedRow(PROMPT_TOO_LONG)
        self.prompt_lengths.add(length)
        return prompt, reference, own

    def asked_turns(self, example: Example) -> list[AskedTurn]:
        """Returns each turn that calls a tool, and the row's last answer. Plain text has none.

        Of a row that is cut, it takes those that begin within `max_length`.
        """
        messages, template = example.prompt + example.answer, self._template_for(example)
        if not (template or example.prompt):
            return []
        if not template:
            prompt = _joined(example.prompt)
            ids = self._tokens(prompt, whole=True).ids
            return [AskedTurn(self._missing_bos(ids) + ids, prompt, messages[-1], {})]
        messages = _as_context(example.prompt) + example.answer
        if any("tool_calls" in message for message in messages):
            (written,) = _write(template, example, [(messages, False)])
            for name in filter(REGROUPING.__contains__, written.form):
                messages = REWRITES[name](messages)

        def trained(turn: int) -> tuple[str, str]:
            return template.last_turn(messages[: turn + 1], example.tools, example.options)

        def ids_before(turn: int) -> list[int]:
            try:
                (conversation,) = _write(template, example, [(messages[:turn], True)])
            except TemplateRefusal:  # Some turns can be written only for training.
                conversation = RenderedChat(messages[:turn], trained(turn)[0], lambda *_: "")
            return self._tokens(self._with_images(example, conversation).text, whole=True).ids

        def asked(turn: int) -> AskedTurn:
            prompt = [{k: v for k, v in message.items() if k != "weight"} for message in messages[:turn]]
            found = AskedTurn(ids_before(turn), prompt, messages[turn], example.options)
            with suppress(TemplateRefusal):  # A template may take a turn only once others follow it.
                return found._replace(trained=trained(turn))
            return found

        turns = [n for n, each in enumerate(messages) if n and _is_trained(each) and _says_something(each)]
        turns = turns[: bisect_left(turns, self._max_length, key=lambda turn: len(ids_before(turn)))]
        earlier = turns[:-1] if self._train_on != "last" else []
        calling = [n for n in earlier if "<tool_call>" in calls_as_text([messages[n]])[0]["content"]]
        return [asked(turn) for turn in calling + turns[-1:]]

    def _template_for(self, example: Example) -> ChatTemplate | None:
        joined = example.template == "never" or (example.template == "optional" and self._stand_in)
        template = None if joined else self._template
        if example.images and (self._stand_in or not template):
            raise BrokenRow("has images, which need a chat template that places them; set data.chat_template")
        self.forms.add("templated" if template else "joined")
        if not template and (example.tools or example.options):
            example.remarks.notes.append(NO_PLACE_FOR_TOOLS)
        return template

    def _missing_bos(self, ids: list[int]) -> list[int]:
        return [] if ids[:1] == self.bos else self.bos

    def _tokens(self, text: str, whole: bool = False) -> TokenizedText:
        """Tokenizes without adding special tokens: a template writes its BOS, and must not get a second."""
        text.encode()
        if self._backend is None:
            return self._tokens_without_offsets(text)
        size = CHARACTERS_PER_TOKEN * (self._max_length + 64)
        encoding = self._backend.encode(text[:size], add_special_tokens=False)
        while size < len(text) and len(encoding) < self._max_length + 64:
            size *= 4
            encoding = self._backend.encode(text[:size], add_special_tokens=False)
        if whole:  # which needs no offsets
            return TokenizedText(encoding.ids, len(text), lambda *_: slice(0, len(encoding)))
        offsets = encoding.offsets

        def between(start: int, end: int) -> slice:
            first = bisect_right(offsets, start, key=itemgetter(1)) if start else 0
            last = bisect_left(offsets, end, key=itemgetter(0)) if end < len(text) else len(offsets)
            return slice(first, last)

        reach = offsets[self._max_length - 1][1] if len(offsets) > self._max_length else len(text)
        return TokenizedText(encoding.ids, reach, between)

    def _tokens_without_offsets(self, text: str) -> TokenizedText:
        ids = self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

        def tokens_before(character: int) -> int:
            start = self.tokenizer.encode(text[:character], add_special_tokens=False, verbose=False)
            return shared_length(ids, start)

        return TokenizedText(
            ids, len(text), lambda start, end: slice(tokens_before(start), tokens_before(end))
        )


def _write(
    template: ChatTemplate, example: Example, each: list[tuple[list[Message], bool]]
) -> list[RenderedChat]:
    conversations, notes = template.writer.write(each, example.tools, example.options), example.remarks.notes
    notes += [note for conversation in conversations for note in conversation.notes]
    for key in example.options:
        if not template.reads(key):
            notes.append(f"the template has no argument {key[:40]!r}")
    return conversations


def _as_context(messages: list[Message]) -> list[Message]:
    return [{**m, "weight": 0} if m["role"] == "assistant" else m for m in messages]


def _says_something(message: Message) -> bool:
    return message["role"] != "system" and bool(message["content"].strip() or "tool_calls" in message)


def _is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def _trimmed(answer: list[Message], example: Example) -> list[Message]:
    """Cuts the answer after the last turn that there is something to learn from."""
    for index in reversed(range(len(answer))):
        if _is_trained(answer[index]) and _says_something(answer[index]):
            if answer[index + 1 :]:
                example.remarks.notes.append("the turns after the last trained answer are left out")
            return answer[: index + 1]
    raise DroppedRow(NO_ANSWER)


def _joined(messages: list[Message]) -> str:
    if len(messages) > 1 or any("tool_calls" in message for message in messages):
        raise BrokenRow("a conversation needs a chat template; remove data.chat_template: none")
    if messages and any(messages[0].get(key) for key in REASONING_KEYS):
        why, answer = split_reasoning(messages[0])
        return why.join(reasoning.TAGS) + answer
    return str(messages[0]["content"]) if messages else ""
