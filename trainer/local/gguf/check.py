"""Holds a GGUF file, in a running llama-server, against the tokens that its model was trained on."""

from collections.abc import Sequence
from typing import Any

from trainer.chat import shared_length
from trainer.errors import BadInput
from trainer.local.gguf.chat_template import MEDIA
from trainer.local.gguf.prompts import Prompt
from trainer.local.gguf.server import LlamaServer, Rejected

SHOWN = 6  # tokens of a difference
INSTEAD = "nothing was written, so serve it with vLLM or transformers instead"


def require_same_tokens(server: LlamaServer, tokenizer: Any, prompts: Sequence[Prompt]) -> None:
    differences = [(prompt, _difference(server, tokenizer, prompt)) for prompt in prompts]
    if found := [f"{prompt.name}, {cause}" for prompt, cause in differences if cause]:
        count = f"{len(found):,} of {len(prompts):,} prompts"
        raise BadInput(
            f"llama.cpp wouldn't give the model its trained tokens for {count}. For {found[0]}; {INSTEAD}"
        )


def require_same_stops(
    server: LlamaServer, tokenizer: Any, stops: Sequence[int], within: Sequence[int]
) -> None:
    """It must stop at each of `stops`, and at none of the tokens `within` an answer."""
    for token in *stops, *(token for token in within if token not in stops):
        if server.stops_at(token) != (token in stops):
            does = "go on after" if token in stops else "stop at"
            name = tokenizer.convert_ids_to_tokens(token)
            raise BadInput(f"llama.cpp would {does} the token {name}, unlike the trained model; {INSTEAD}")


def text_of(server: LlamaServer, prompt: Prompt) -> str:
    """Returns what the chat endpoint writes for the prompt, before it adds BOS."""
    return str(server.post("/apply-template", **prompt.request())["prompt"])


def _difference(server: LlamaServer, tokenizer: Any, prompt: Prompt) -> str | None:
    if not prompt.messages:
        return _first_mismatch(tokenizer, prompt.tokens, server.tokenize(prompt.text, prompt.adds_bos))
    try:
        first, *others = text_of(server, prompt).split(MEDIA)
    except Rejected as error:
        return f"its Jinja fails on the chat template ({error})"
    if len(others) != len(prompt.images):
        return f"its template places {len(others)} of the {len(prompt.images)} images"
    tokens = server.tokenize(first, add_special=True)
    if not others:
        return _first_mismatch(tokenizer, prompt.tokens, tokens)
    # llama.cpp encodes each image by itself, so the text around the images is what can be compared.
    last = server.tokenize(others[-1], add_special=False)
    start, end = prompt.tokens[: len(tokens)], prompt.tokens[len(prompt.tokens) - len(last) :]
    return _first_mismatch(tokenizer, start, tokens) or _first_mismatch(tokenizer, end, last)


def _first_mismatch(tokenizer: Any, trained: list[int], served: list[int]) -> str | None:
    if trained == served:
        return None
    at = shared_length(trained, served)
    was, got = (tokenizer.convert_ids_to_tokens(each[at : at + SHOWN]) for each in (trained, served))
    same_text = tokenizer.decode(trained) == tokenizer.decode(served)
    cause = "its tokenizer splits the text otherwise" if same_text else "it writes another text"
    return f"{cause}: token {at + 1} on is {got}, and was {was} in training"
