"""Writes the Modelfile with which Ollama prompts a model as training did.

Ollama's templates are Go's, not Jinja, so the chat template is written anew and held against the real one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from trainer.chat import ChatTemplate, Message
from trainer.chat.probes import ASK
from trainer.local.gguf.go_template import go_template
from trainer.local.gguf.layout import CannotFollow, LayoutProber, TemplateLayout
from trainer.local.gguf.prompts import Prompt
from trainer.local.gguf.vocabulary import leading_bos

DEFAULT_CONTEXT = 4096  # Ollama's smallest, beyond which it cuts a prompt short in silence


@dataclass(frozen=True)
class Modelfile:
    """Ollama's description of a model."""

    text: str
    without_tools: str | None = None
    """Why it takes no tools."""


def modelfile(
    files: Sequence[str],
    served: Any,
    system: str | None,
    stops: Sequence[int],
    prompts: Sequence[Prompt] = (),
    context: int = 0,
) -> Modelfile:
    """Raises CannotFollow unless Ollama would write each of the prompts as the tokenizer `served` does.

    `files` are the names of the model's file and of a projector's. `system` is the template's default.
    """
    lines, without_tools = [f'FROM "./{name}"' for name in files], None
    if served.chat_template:
        prober = LayoutProber(ChatTemplate(served), leading_bos(served))
        tools = [tool for prompt in prompts for tool in prompt.tools]
        layout, without_tools = _layout(prober, len(files) > 1, bool(tools))
        for prompt in prompts:
            if prompt.arguments:
                raise CannotFollow(
                    f"{prompt.name} has template arguments of its own, which Ollama doesn't take"
                )
            if prompt.messages:
                prober.require_same(layout, prompt.messages, prompt.tools, prompt.name)
        lines.append(f'TEMPLATE """{go_template(layout, tools)}"""')
        # The template has it too, so it can be left out where a Modelfile can't hold it as it is.
        given: Message = {"role": "system", "content": system}
        if system and _can_be_quoted(system) and layout.render([given, ASK], []) == layout.render([ASK], []):
            lines.append(f'SYSTEM """{system}"""')
    else:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    names = served.convert_ids_to_tokens(list(stops))
    lines += [f'PARAMETER stop """{stop}"""' for stop in names if _can_be_quoted(stop)]
    if context > DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {context}")
    lines += [
        "# Greedy, as when the run was scored.",
        "PARAMETER temperature 0",
        "PARAMETER repeat_penalty 1",
    ]
    return Modelfile("\n".join(lines) + "\n", without_tools)


def _layout(prober: LayoutProber, pictures: bool, needs_tools: bool) -> tuple[TemplateLayout, str | None]:
    try:
        return prober.layout(pictures, tools=True), None
    except CannotFollow as cause:
        if needs_tools:
            raise
        return prober.layout(pictures, tools=False), str(cause)


def _can_be_quoted(text: str) -> bool:
    """A Modelfile has no escapes, and its parser drops characters that can't be printed."""
    return '"""' not in text and text == text.strip('"') and text.replace("\n", "").isprintable()
