"""Finds the fewest rewrites after which a template renders a conversation without loss."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from itertools import combinations, islice
from typing import Any

from trainer.chat import accounting, reasoning, rewriting
from trainer.chat.accounting import LostContent, Structure
from trainer.chat.probes import ASK, CALLING, MARK, MARKED, NAME, NAMED_CALL, REPLY, RESULT, TOOL, TOOL_MARK
from trainer.chat.reasoning import ReasoningStyle
from trainer.chat.renderer import RenderedChat, Renderer, TemplateRefusal
from trainer.datasets.messages import CLOSE, Message, split_reasoning

Tools = list[dict[str, Any]]
Form = tuple[str, ...]
Dropped = frozenset[tuple[str, int]]

# In the order in which they are applied. Among equally many, the earlier ones are tried first.
REWRITES: dict[str, Callable[[list[Message]], list[Message]]] = {
    "strict": lambda messages: rewriting.calls_numbered(rewriting.merged(messages)),
    "numbered": rewriting.calls_numbered,
    "results in order": rewriting.results_in_order,
    "calls together": rewriting.calls_in_one_turn,
    "calls apart": rewriting.one_call_a_turn,
    "text apart": rewriting.text_before_calls,
    "results as text": rewriting.results_as_text,
    "later system": rewriting.later_system_in_user_turn,
    "no system": rewriting.system_in_user_turn,
}
REGROUPING = "results in order", "calls together", "calls apart"  # decide which calls make one turn
MOST_REWRITES = 4
NOTES = {
    "calls apart": "parallel calls are written one to a turn, as the template takes no more",
    "text apart": "the text beside a tool call is a turn of its own, as the template has no place for it",
    "text inserted": "the text beside a tool call is put before it, as the template has no place for it",
    "later system": "a later system turn is written as the user's, as the template has no place for it",
    "results as text": "tool results that answer no call are written in <tool_response> tags",
    "calls as text": "tool calls are written in <tool_call> tags, as the template has no form for them",
    "dropped": "an earlier turn's reasoning is left out, as the template leaves it out at inference",
}
MASKS_CHECKED = 24  # pieces of a skeleton; finding a turn's span takes a rendering of all before it


class ChatWriter:
    """Renders conversations, after the fewest rewrites with which the chat template loses nothing."""

    def __init__(self, template: Renderer) -> None:
        self._template = template
        self._style = lru_cache(64)(self._find_style)
        self._verdict = lru_cache(1024)(self._check_skeleton)
        aside = CALLING | {"content": reasoning.WHY}
        last, earlier = (template.attempt([ASK, aside, *rest], [TOOL]) for rest in ([], [RESULT, REPLY]))
        self._text_is_reasoning = reasoning.WHY in last and MARK in last and reasoning.WHY not in earlier
        calling = template.attempt([ASK, CALLING | {"tool_calls": [NAMED_CALL]}], [TOOL]).partition(NAME)[0]
        answering = template.attempt([ASK, MARKED], [TOOL]).partition(MARK)[0]
        self._call_opening = calling.removeprefix(answering)
        prompt = template.attempt([ASK], prompt=True)
        self._continues_prompt = bool(prompt) and template.attempt([ASK, MARKED]).startswith(prompt)

    def write(
        self, conversations: list[tuple[list[Message], bool]], tools: Tools, options: dict[str, Any]
    ) -> list[RenderedChat]:
        """Writes them all in one form, as a preference pair needs. True marks one that is a prompt."""
        key = json.dumps(options, default=str) if options else "{}"
        structures = [accounting.structure_of(messages) for messages, _ in conversations]
        answers = (
            turns[-1] for turns, (_, prompt) in zip(structures, conversations, strict=True) if not prompt
        )
        if any(answer.reasoning_in for answer in answers):
            options = self._style(key).switch | options
            key = json.dumps(options, default=str)
        causes: list[Exception] = []
        for form in self._forms(conversations, tools):
            try:
                return [
                    self._checked(form, structure, *each, tools, options, key)
                    for structure, each in zip(structures, conversations, strict=True)
                ]
            except (TemplateRefusal, LostContent) as cause:
                causes.append(cause)
        raise TemplateRefusal(str(causes[0]))

    def _checked(
        self,
        form: Form,
        structure: Structure,
        messages: list[Message],
        prompt: bool,
        tools: Tools,
        options: dict[str, Any],
        key: str,
    ) -> RenderedChat:
        dropped = self._verdict(form, structure, prompt, bool(tools), key)
        if isinstance(dropped, str):
            raise LostContent(dropped)
        restated = self._restated(structure, messages, prompt, key)
        conversation = self._written(form, restated, prompt, tools, options, ("dropped",) if dropped else ())
        accounting.require_words(messages, conversation.text, dropped)
        for tool in tools:
            if (name := str(tool["function"].get("name", ""))) not in conversation.text:
                raise LostContent(f"it drops the tool {name[:40]!r}")
        return conversation

    def _forms(self, conversations: list[tuple[list[Message], bool]], tools: Tools) -> Iterator[Form]:
        yield ()
        yield ("strict",)
        useful = [name for name, change in REWRITES.items() if any(change(m) != m for m, _ in conversations)]
        useful += ["tools as text"] if tools else []
        # These edit the template's text, which can't be done for a prompt that TRL writes itself.
        if not all(prompt for _, prompt in conversations):
            turns = [message for messages, _ in conversations for message in messages]
            edits = {
                "as asked": any(len(turn) > 2 or CLOSE in turn["content"] for turn in turns),
                "tags hidden": any(CLOSE in split_reasoning(turn)[1] for turn in turns),
                "text inserted": any("tool_calls" in turn for turn in turns) and not self._text_is_reasoning,
            }
            # A trained turn that ends before its call would teach the model to stop there.
            useful = [name for name in useful if name != "text apart"]
            useful += [name for name, applies in edits.items() if applies]
        for count in range(1, MOST_REWRITES + 1):
            yield from (form for form in combinations(useful, count) if form != ("strict",))

    def _restated(
        self, structure: Structure, messages: list[Message], prompt: bool, key: str
    ) -> list[Message]:
        if not any(turn.reasoning_in for turn in structure):
            return messages
        style = self._style(key)
        return [style.restated(m, not prompt and n == len(messages)) for n, m in enumerate(messages, 1)]

    def _find_style(self, key: str) -> ReasoningStyle:
        def render(reply: Message, switch: dict[str, Any]) -> str:
            tools = [TOOL] if "tool_calls" in reply else None
            return self._template.attempt([ASK, reply], tools, options=switch | json.loads(key))

        return ReasoningStyle.of(render)

    def _written(
        self,
        form: Form,
        messages: list[Message],
        prompt: bool,
        tools: Tools,
        options: dict[str, Any],
        notes: Form = (),
    ) -> RenderedChat:
        template = self._template
        if tools and (not template.takes_tools or "tools as text" in form):
            messages, tools = rewriting.tools_in_system_turn(messages, tools), []
        rewrites = [REWRITES[name] for name in form if name in REWRITES]
        if not template.takes_calls and any("tool_calls" in m or m["role"] == "tool" for m in messages):
            if "results in order" in form:
                messages = rewriting.results_in_order(messages)
            messages, notes = rewriting.calls_as_text(messages), (*notes, "calls as text")
        if not template.takes_system:
            messages = rewriting.system_in_user_turn(messages)
        for rewrite in rewrites:
            messages = rewrite(messages)

        def whole(messages: list[Message], prompt: bool) -> str:
            render: rewriting.Render = partial(template.render, tools=tools, prompt=prompt, options=options)
            if "text inserted" in form:
                render = partial(rewriting.text_inserted, self._call_opening, render)
            if "tags hidden" in form:
                render = partial(rewriting.closing_tags, render)
            return rewriting.last_reasoning(render, messages)

        def as_asked(messages: list[Message], prompt: bool) -> str:
            """The last turn follows the very prompt that the model would be given for it."""
            if prompt or len(messages) < 2 or messages[-1]["role"] != "assistant":
                return whole(messages, prompt)
            opening, alone = whole([ASK], True), whole([ASK, messages[-1]], False)
            if not alone.startswith(opening):
                raise TemplateRefusal("its answers don't continue its prompts")
            return whole(messages[:-1], True) + alone.removeprefix(opening)

        render = as_asked if "as asked" in form else whole
        said = tuple(NOTES[name] for name in (*form, *notes) if name in NOTES)
        return RenderedChat(messages, render(messages, prompt), render, said, form)

    def _check_skeleton(
        self, form: Form, structure: Structure, prompt: bool, has_tools: bool, key: str
    ) -> Dropped | str:
        """Returns the pieces that are rightly left out, or else what is wrong."""
        messages = self._restated(structure, accounting.skeleton(structure), prompt, key)
        try:
            written = self._written(form, messages, prompt, [TOOL] if has_tools else [], json.loads(key))
        except TemplateRefusal:  # for the marks' sake, or else it will refuse the row too
            return frozenset()
        try:
            if has_tools and TOOL_MARK not in written.text:
                raise LostContent("it drops the tools")
            dropped = self._dropped(structure, written, prompt)
            accounting.require_order(structure, written.messages, written.text)
            native = any(message["role"] == "tool" for message in written.messages)
            needs_names = native and self._template.needs_result_names
            accounting.require_owners(structure, written.messages, written.text, needs_names)
            if not prompt:
                beyond = next(islice(accounting.MARKS.finditer(written.text), MASKS_CHECKED, None), None)
                before = beyond.start() if beyond else len(written.text)
                spans = list(self._template.spans(written, before))
                accounting.require_masks(structure, written.text, spans, before)
        except (TemplateRefusal, LostContent) as cause:
            return str(cause)
        return dropped

    def _dropped(self, structure: Structure, written: RenderedChat, prompt: bool) -> Dropped:
        """Only an earlier turn's reasoning may go, and only if the model wouldn't see it at inference."""
        gone = accounting.missing(structure, written.text)
        unseen = gone
        if gone and not prompt and self._continues_prompt:
            with suppress(TemplateRefusal):
                unseen = accounting.missing(structure, written.render(written.messages[:-1], True))
        for kind, index in gone:
            thought = kind == "why" or (kind == "text" and structure[index].calls and self._text_is_reasoning)
            earlier = prompt or index < len(structure) - 1
            if not (thought and earlier and (kind, index) in unseen):
                raise accounting.lost(structure, kind, index)
        return frozenset(gone)


class ChatTemplate(Renderer):
    """A tokenizer's chat template, which writes conversations without losing any of their content."""

    @cached_property
    def writer(self) -> ChatWriter:
        return ChatWriter(self)

    def write(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        options: dict[str, Any],
        prompt: bool = False,
    ) -> RenderedChat:
        """Rewrites what the template would drop or refuse. Raises TemplateRefusal if that can't be done."""
        return self.writer.write([(messages, prompt)], tools, options)[0]

    def last_turn(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]] | None = None,
        options: dict[str, Any] | None = None,
    ) -> tuple[str, str]:
        """Returns the text before the last trained turn, and that turn, as training has them."""
        conversation = self.write(messages, tools or [], options or {})
        *_, (start, end) = self.spans(conversation, len(conversation.text))
        return conversation.text[:start], conversation.text[start:end]
