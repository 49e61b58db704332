"""Chooses vLLM's parsers of tool calls and of reasoning for a chat template."""

from collections.abc import Mapping
from typing import Any

from trainer.chat import ChatTemplate, Message
from trainer.chat.probes import ASK, CALLING, REPLY, TOOL

# Each parser with the marks that a template writes for a call. The first that fits is taken.
TOOL_PARSERS = {
    "openai": ("<|channel|>", "to=functions."),
    "gemma4": ("<|tool_call>",),
    "glm47": ("<tool_call>", "<arg_key>"),
    "qwen3_coder": ("<tool_call>", "<function="),
    "hermes": ("<tool_call>", '"arguments"'),
    "deepseek_v3": ("\u2581call\u2581begin", "```json"),
    "deepseek_v31": ("\u2581call\u2581begin",),
    "lfm2": ("<|tool_call_start|>",),
    "mistral": ("[TOOL_CALLS]",),
    "olmo3": ("<function_calls>",),
    "llama3_json": ("<|eot_id|>", '"parameters"'),
}


def parser_options(tokenizer: Any, arguments: Mapping[str, Any]) -> list[str]:
    """Returns the options of `vllm serve`, by what the chat template makes the model write."""
    if not tokenizer.chat_template:
        return []
    template, given = ChatTemplate(tokenizer), dict(arguments)

    def after_question(messages: list[Message], tools: list[Message] | None = None) -> str:
        text = template.attempt(messages, tools, prompt=len(messages) == 1, options=given)
        return text.partition(ASK["content"])[2]

    opening, answer = after_question([ASK]), after_question([ASK, REPLY])
    call = after_question([ASK, CALLING], [TOOL])
    options = []
    if fitting := [name for name, marks in TOOL_PARSERS.items() if all(mark in call for mark in marks)]:
        options.append(f"--enable-auto-tool-choice --tool-call-parser {fitting[0]}")
    # A parser of <think> tags takes an answer without them for reasoning.
    if "</think>" not in opening and ("<think>" in opening or "</think>" in answer):
        options.append(f"--reasoning-parser {'qwen3' if '<|im_start|>' in opening else 'deepseek_r1'}")
    elif fitting[:1] == ["gemma4"]:
        options.append("--reasoning-parser gemma4")
    return options
