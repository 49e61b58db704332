"""Makes a system prompt the default of a chat template, so that every server of the model applies it."""

import copy
import json
from collections.abc import Callable
from typing import Any

from trainer.chat.probes import ASK
from trainer.chat.renderer import with_fixed_day
from trainer.chat.writer import ChatTemplate
from trainer.errors import BadInput, Problem

# These use only Jinja that llama.cpp's own implementation has too.
AS_A_TURN = (
    "{%- if messages[0]['role'] not in ['system', 'developer'] -%}"
    "{%- set messages = [{'role': 'system', 'content': TEXT}] + messages -%}{%- endif %}\n"
)
IN_THE_FIRST_TURN = (
    "{%- if messages[0]['role'] == 'user' and messages[0]['content'] is string -%}"
    "{%- set messages = [{'role': 'user', 'content': TEXT + '\\n\\n' + messages[0]['content']}]"
    " + messages[1:] -%}{%- endif %}\n"
)


def with_templates(tokenizer: Any, change: Callable[[str], str]) -> Any:
    """Returns a copy of the tokenizer with its chat template changed, or each one if it has several."""
    changed, own = copy.copy(tokenizer), tokenizer.chat_template
    if isinstance(own, dict):
        changed.chat_template = {name: change(source) for name, source in own.items()}
    else:
        changed.chat_template = change(own)
    return changed


def with_default_system(tokenizer: Any, system: str | None) -> Any:
    """Returns the tokenizer to save. It writes the system prompt, and any date, as training did."""
    if not tokenizer.chat_template:
        return tokenizer
    template = ChatTemplate(tokenizer)
    form = AS_A_TURN if template.takes_system else IN_THE_FIRST_TURN
    opening = form.replace("TEXT", json.dumps(system, ensure_ascii=False)) if system else ""
    saved = with_templates(tokenizer, lambda source: opening + with_fixed_day(source))
    if not system:
        return saved
    trained = template.write([{"role": "system", "content": system}, ASK], [], {}, prompt=True).text
    if ChatTemplate(saved).attempt([ASK], prompt=True) != trained:
        message = (
            "can't be made the default of this chat template; set data.chat_template, or put it in the rows"
        )
        raise BadInput(Problem(message, "data.system"))
    return saved
