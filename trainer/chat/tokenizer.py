"""Loads a model's tokenizer, with the chat template that training uses."""

from collections.abc import Sequence

from transformers import AddedToken, AutoTokenizer, PreTrainedTokenizerBase

from trainer.chat import ChatTemplate, TemplateRefusal
from trainer.chat.untrained import json_of, learnable_stop
from trainer.errors import BadInput, Problem
from trainer.sources.locations import ModelSource, local_path
from trainer.spec import Data, Recipe
from trainer.spec.training import OUTPUT_LAYERS

# Words and the model's own EOS, so that a base model needs no token that it has never seen.
PLAIN = """\
{%- for message in messages -%}
{{- message['role'] | capitalize ~ ': ' ~ message['content'] -}}
{{- eos_token ~ '\\n' if message['role'] == 'assistant' else '\\n\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}Assistant:{%- endif -%}"""

CHATML = """\
{%- for message in messages -%}
{{- '<|im_start|>' ~ message['role'] ~ '\\n' ~ message['content'] ~ '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n' -}}{%- endif -%}"""

# Goes before a vision model's template that takes a turn's content only as a list of parts.
TEXT_AS_PARTS = """\
{%- set given = namespace(turns=[]) -%}
{%- for turn in messages -%}
{%- set content = turn['content'] -%}
{%- set parts = [{'type': 'text', 'text': content}] if content is string else content -%}
{%- set given.turns = given.turns + [dict(turn, content=parts)] -%}
{%- endfor -%}
{%- set messages = given.turns -%}
"""

BOS = "{{- bos_token -}}"
STAND_IN = "{#- The model came without a chat template. -#}"


def load_tokenizer(recipe: Recipe, source: ModelSource) -> PreTrainedTokenizerBase:
    """Loads it, and adds no token but `special_tokens`."""
    tokenizer = load_plain_tokenizer(source, recipe.trust_remote_code)
    add_tokens(tokenizer, recipe.special_tokens)
    if tokenizer.pad_token is None:
        tokenizer.pad_token = tokenizer.eos_token  # harmless, since labels are masked by position
    tokenizer.chat_template = _template(recipe.data, tokenizer)
    if tokenizer.chat_template is None:
        return tokenizer
    try:
        ends = _usable(tokenizer).turn_ends
    except (TemplateRefusal, ValueError) as error:
        whose = "" if recipe.data.chat_template else "set it, since the model's own "
        raise BadInput(Problem(f"{whose}can't write a conversation: {error}", "data.chat_template")) from None
    # An adapter leaves the output layer alone, so it can't teach a token that the model has never produced.
    fixed = recipe.method != "full" and set(recipe.lora.modules_to_save).isdisjoint(OUTPUT_LAYERS)
    if fixed and ends and ends[0] not in recipe.special_tokens:
        stop = learnable_stop(source, tokenizer, ends[0])
        if stop != ends[0]:
            tokenizer.chat_template = tokenizer.get_chat_template().replace(ends[0], stop)
    return tokenizer


def _usable(tokenizer: PreTrainedTokenizerBase) -> ChatTemplate:
    """Teaches a template that takes only lists of parts to take text too, here and wherever it is served."""
    try:
        return ChatTemplate(tokenizer)
    except TemplateRefusal as refusal:
        tokenizer.chat_template = TEXT_AS_PARTS + tokenizer.get_chat_template()
        try:
            return ChatTemplate(tokenizer)
        except TemplateRefusal:
            raise refusal from None


def add_tokens(tokenizer: PreTrainedTokenizerBase, tokens: Sequence[str]) -> None:
    """Unlike the tokenizer's own special tokens, these stay in a decoded answer, for scores to find."""
    if new := [token for token in tokens if token not in tokenizer.get_added_vocab()]:
        tokenizer.add_tokens([AddedToken(token, normalized=False) for token in new])


def stop_token_ids(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Returns the tokens that end a trained answer: generation must stop at each of them."""
    tokens = [tokenizer.eos_token]
    if tokenizer.chat_template:
        template = ChatTemplate(tokenizer)
        tokens += [end for end in template.turn_ends + template.call_ends if end not in template.inner_tokens]
    return [token_id(tokenizer, token) for token in dict.fromkeys(tokens)]


def generation_stops(tokenizer: PreTrainedTokenizerBase, own: int | Sequence[int] | None) -> list[int]:
    """Returns the stops that training taught, then the model's `own` but for any that come within a turn."""
    inner = ChatTemplate(tokenizer).inner_tokens if tokenizer.chat_template else set()
    own = [own] if isinstance(own, int) else own or []
    inherited = (token for token in own if tokenizer.convert_ids_to_tokens(token) not in inner)
    return list(dict.fromkeys([*stop_token_ids(tokenizer), *inherited]))


def has_stand_in_template(tokenizer: PreTrainedTokenizerBase) -> bool:
    return str(tokenizer.chat_template).startswith(STAND_IN)


def token_id(tokenizer: PreTrainedTokenizerBase, token: str) -> int:
    return int(tokenizer.convert_tokens_to_ids(token))  # type: ignore[arg-type]


def adds_bos(tokenizer: PreTrainedTokenizerBase) -> bool:
    return tokenizer.bos_token is not None and tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]


def load_plain_tokenizer(source: ModelSource, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    name = source.name or source.path
    missing = BadInput(
        Problem(f"'{name}' has no usable tokenizer; save the tokenizer beside the model", "model")
    )
    try:
        tokenizer: PreTrainedTokenizerBase = AutoTokenizer.from_pretrained(
            source.path, revision=source.revision, trust_remote_code=trust_remote_code
        )
    except (ValueError, OSError) as error:
        if "trust_remote_code" in str(error):
            message = f"'{name}' runs code of its own; read it, then set trust_remote_code: true"
            raise BadInput(Problem(message, "model")) from None
        if isinstance(error, OSError) and (source.revision or error.errno):  # the hub or the mount may return
            raise
        raise BadInput(*missing.problems, Problem(str(error).splitlines()[0], "model")) from None
    if not tokenizer.encode("a", add_special_tokens=False):  # without its files, it loads with no vocabulary
        raise missing
    if tokenizer.eos_token is None:
        raise BadInput(
            Problem(f"'{name}' has no EOS token; set eos_token in its tokenizer_config.json", "model")
        )
    if not tokenizer.chat_template:  # An older model with a vision tower may keep it for its processor alone.
        tokenizer.chat_template = json_of(source, "chat_template.json").get("chat_template")
    return tokenizer


def _template(data: Data, tokenizer: PreTrainedTokenizerBase) -> str | dict[str, str] | None:
    bos = BOS if adds_bos(tokenizer) else ""
    if data.chat_template is None:
        return tokenizer.chat_template or STAND_IN + bos + PLAIN
    if location := data.chat_template_file:
        try:
            return local_path(location).read_text(encoding="utf-8-sig")
        except (UnicodeDecodeError, IsADirectoryError):
            raise BadInput(Problem("must be a Jinja file, saved as UTF-8", file=location)) from None
    chatml = CHATML
    if "<|im_end|>" not in tokenizer.get_added_vocab():
        chatml = chatml.replace("<|im_end|>", "' ~ eos_token ~ '")
    named = {"none": None, "plain": bos + PLAIN, "chatml": bos + chatml}
    return named.get(data.chat_template, data.chat_template)
