"""Writes the chat template of a GGUF file: the trained one, with all that training did around it."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainer.chat import ChatTemplate, Message
from trainer.chat.default_system import AS_A_TURN, with_templates
from trainer.chat.probes import ASK, MARK, REPLY
from trainer.chat.renderer import FIXED_DAY, with_fixed_day
from trainer.datasets.messages import IMAGE, to_json

MEDIA = "<__media__>"  # what llama-server puts in a turn's text for an image
THINKING = "enable_thinking"
# llama-server sets enable_thinking in every request. So where training had it off, this turns it on.
START_THINKING = "start_thinking"

# The next three do in Jinja what `trainer.chat.rewriting` does for a template that lacks a form.
TOOLS_IN_SYSTEM_TURN = """\
{%- if tools -%}
{%- set listing = namespace(text='You can call these tools:') -%}
{%- for tool in tools -%}{%- set listing.text = listing.text + '\\n' + tool['function'] | tojson -%}{%- endfor -%}
{%- if messages[0]['role'] == 'system' -%}
{%- set messages = [{'role': 'system', 'content': messages[0]['content'] + '\\n\\n' + listing.text}] + messages[1:] -%}
{%- else -%}{%- set messages = [{'role': 'system', 'content': listing.text}] + messages -%}{%- endif -%}
{%- set tools = none -%}
{%- endif -%}
"""  # noqa: E501
CALLS_AS_TEXT = """\
{%- set plain = namespace(turns=[], text='') -%}
{%- for turn in messages -%}
{%- if turn['role'] == 'tool' -%}
{%- set plain.text = '<tool_response>\\n' + turn['content'] + '\\n</tool_response>' -%}
{%- set plain.turns = plain.turns + [{'role': 'user', 'content': plain.text}] -%}
{%- elif turn['tool_calls'] -%}
{%- set plain.text = turn['content'] or '' -%}
{%- for made in turn['tool_calls'] -%}
{%- set plain.text = plain.text + ('\\n' if plain.text else '') + '<tool_call>\\n{"name": "' + made['function']['name'] -%}
{%- set plain.text = plain.text + '", "arguments": ' + made['function']['arguments'] | tojson + '}\\n</tool_call>' -%}
{%- endfor -%}
{%- set plain.turns = plain.turns + [{'role': 'assistant', 'content': plain.text}] -%}
{%- else -%}{%- set plain.turns = plain.turns + [turn] -%}{%- endif -%}
{%- endfor -%}
{%- set messages = plain.turns -%}
"""  # noqa: E501
SYSTEM_IN_USER_TURN = """\
{%- if messages[0]['role'] == 'system' and messages[1:] and messages[1]['role'] == 'user' -%}
{%- set opening = messages[0]['content'] + '\\n\\n' + messages[1]['content'] -%}
{%- set messages = [{'role': 'user', 'content': opening}] + messages[2:] -%}
{%- endif -%}
"""
# llama-server keeps only a tool's name, description and parameters.
WHOLE_TOOLS = """\
{%- set null = none -%}
{%- set whole = namespace(tools=[], tool=none) -%}
{%- for tool in tools or [] -%}
{%- set whole.tool = tool -%}
{%- for known in KNOWN if known[0] == tool | tojson -%}{%- set whole.tool = known[1] -%}{%- endfor -%}
{%- set whole.tools = whole.tools + [whole.tool] -%}
{%- endfor -%}
{%- set tools = whole.tools or none -%}
"""
# For Gemma 4, llama-server moves the results of calls into a user's turn, and parses those that are JSON.
RESULTS_AS_TURNS = """\
{%- set apart = namespace(turns=[]) -%}
{%- for turn in messages -%}
{%- for result in turn['tool_responses'] or [] -%}
{%- set text = result['response'] if result['response'] is string else result['response'] | tojson -%}
{%- set moved = {'role': 'tool', 'name': result['name'], 'tool_call_id': result['name'], 'content': text} -%}
{%- set apart.turns = apart.turns + [moved] -%}
{%- endfor -%}
{%- set apart.turns = apart.turns + ([] if turn['tool_responses'] else [turn]) -%}
{%- endfor -%}
{%- set messages = apart.turns -%}
"""
# llama-server gives an image as a mark in the text, or as a part whose text is that mark.
IMAGES_AS_PARTS = """\
{%- set shown = namespace(turns=[], parts=[], text='') -%}
{%- for turn in messages -%}
{%- set shown.text = turn['content'] or '' -%}
{%- if shown.text is not string -%}{%- set shown.text = shown.text | map(attribute='text') | join -%}{%- endif -%}
{%- if MEDIA in shown.text -%}
{%- set shown.parts = [] -%}
{%- for text in shown.text.split(MEDIA) -%}
{%- set shown.parts = shown.parts + ([] if loop.first else [{'type': 'image'}]) -%}
{%- set shown.parts = shown.parts + ([{'type': 'text', 'text': text}] if text else []) -%}
{%- endfor -%}
{%- set shown.turns = shown.turns + [{'role': turn['role'], 'content': shown.parts}] -%}
{%- else -%}{%- set shown.turns = shown.turns + [turn] -%}{%- endif -%}
{%- endfor -%}
{%- set messages = shown.turns -%}
"""  # noqa: E501


def as_trained(saved: Any, system: str | None) -> tuple[Any, str | None]:
    """Returns the saved tokenizer with training's own template, and the system prompt that was added."""
    first_line = saved.get_chat_template().partition("\n")[0] if saved.chat_template else ""
    if not system or to_json(system) not in first_line:  # A script may save any tokenizer.
        return saved, None
    return with_templates(saved, lambda text: text.partition("\n")[2]), system


def served_tokenizer(
    tokenizer: Any,
    system: str | None,
    arguments: Mapping[str, Any],
    tools: Sequence[Message] = (),
    image_padding: tuple[str, str] | None = None,
) -> Any:
    """Returns a copy of training's tokenizer, with the template for the file.

    `system` and `arguments` become the template's defaults, and `tools` are those of the run's rows.
    `image_padding` is the white space that the processor puts around an image, if the file takes images.
    """
    if not tokenizer.chat_template:
        return tokenizer
    template = ChatTemplate(tokenizer)
    opening = _arguments(template, arguments)
    if system:
        opening += AS_A_TURN.replace("TEXT", to_json(system))
    known = {to_json(_as_llama_server_keeps(tool)): tool for tool in tools}
    if pairs := [[kept, tool] for kept, tool in known.items() if kept != to_json(tool)]:
        opening += WHOLE_TOOLS.replace("KNOWN", to_json(pairs))
    if template.reads("tool_responses"):
        opening += RESULTS_AS_TURNS
    if not template.takes_tools:
        opening += TOOLS_IN_SYSTEM_TURN
    if not template.takes_calls:
        opening += CALLS_AS_TEXT
    if not template.takes_system:
        opening += SYSTEM_IN_USER_TURN
    if image_padding is not None:
        opening += IMAGES_AS_PARTS.replace("MEDIA", repr(MEDIA))
        if placeholder := _placeholder(template):
            marker = MEDIA.join(image_padding)
            tokenizer = with_templates(tokenizer, lambda text: text.replace(placeholder, marker))
    return with_templates(tokenizer, lambda text: opening + _in_common_jinja(text))


def request_arguments(served: Any, own: Mapping[str, Any], shared: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `chat_template_kwargs` of a request for a row that has template arguments of its own."""
    arguments = {key: value for key, value in own.items() if key not in shared}
    if THINKING in arguments and START_THINKING in str(served.chat_template):
        arguments[START_THINKING] = arguments.pop(THINKING)
    return arguments


def _arguments(template: ChatTemplate, arguments: Mapping[str, Any]) -> str:
    """Makes the run's arguments the defaults, and undoes those that llama-server adds by itself."""
    lines, given = [], dict(arguments)
    trained, on, off = (
        [template.attempt(turns, prompt=True, options=given | switch) for turns in ([ASK], [ASK, REPLY, ASK])]
        for switch in ({}, {THINKING: True}, {THINKING: False})
    )
    if trained == off != on:
        lines.append(f"{{%- set {THINKING} = {START_THINKING} is defined and {START_THINKING} -%}}")
    if template.reads("date_string"):
        date = given.pop("date_string", FIXED_DAY.strftime("%d %b %Y"))
        lines.append(f"{{%- set date_string = {to_json(date)} -%}}")
    for key, value in given.items():
        if key.isidentifier() and template.reads(key):
            literal = "none" if value is None else to_json(value)
            lines.append(f"{{%- if {key} is not defined -%}}{{%- set {key} = {literal} -%}}{{%- endif -%}}")
    return "".join(f"{line}\n" for line in lines)


def _as_llama_server_keeps(tool: Message) -> Message:
    function = tool["function"]
    kept = {"name": function.get("name"), "description": function.get("description", "")}
    return {"type": "function", "function": kept | {"parameters": function.get("parameters", {})}}


def _placeholder(template: ChatTemplate) -> str:
    """Returns what the template writes for an image. llama.cpp frames the image with those tokens itself."""
    text = template.attempt([{"role": "user", "content": ASK["content"] + IMAGE + MARK}], prompt=True)
    return text.partition(ASK["content"])[2].partition(MARK)[0].strip()


def _in_common_jinja(source: str) -> str:
    """Fixes the date as training did, and spells out what llama.cpp's Jinja lacks."""
    return with_fixed_day(source).replace(
        "dict(turn, content=parts)", "{'role': turn['role'], 'content': parts}"
    )
