"""Tells llama.cpp's converter what it would miss of the trained tokenizer."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from trainer.chat import ChatTemplate
from trainer.chat.probes import ASK
from trainer.chat.tokenizer import adds_bos, generation_stops
from trainer.errors import BadInput
from trainer.local.gguf.convert import Overrides
from trainer.model.shards import file_of
from trainer.model.weights import description_beside
from trainer.runs.folder import read_json
from trainer.sources.locations import ModelSource, resolve_model

SENTENCEPIECE, CONFIG = "tokenizer.model", "tokenizer_config.json"
SPACE = "\u2581"  # as SentencePiece writes it


def complete_files(model: Path, tokenizer: Any, start: ModelSource | None) -> None:
    """Adds to the folder what transformers no longer saves. `start` is the model that the run began with."""
    config = read_json(model / CONFIG) or {}
    config["added_tokens_decoder"] = {
        number: {"content": token.content, "special": token.special}
        | {key: getattr(token, key) for key in ("lstrip", "rstrip", "normalized", "single_word")}
        for number, token in tokenizer.added_tokens_decoder.items()
    }
    (model / CONFIG).unlink(missing_ok=True)  # It may be a link to the trained model's.
    (model / CONFIG).write_text(json.dumps(config))
    if start and not (model / SENTENCEPIECE).exists() and (file := _sentencepiece(start)):
        (model / SENTENCEPIECE).symlink_to(file.absolute())


def _sentencepiece(source: ModelSource) -> Path | None:
    """Looks for it in this model, and then in those that it was trained from."""
    seen = set()
    with suppress(BadInput, OSError):  # Most need none, and the checks refuse one that does.
        while source.path not in seen:
            seen.add(source.path)
            if file := file_of(source, SENTENCEPIECE):
                return file
            described = description_beside(source)
            if first := described.recipe.get("model"):
                source = resolve_model(first, described.model_revision)
    return None


def stops_of(model: Path, tokenizer: Any) -> list[int]:
    """Returns the tokens at which scoring stopped."""
    own = (read_json(model / "generation_config.json") or {}).get("eos_token_id")
    return generation_stops(tokenizer, own)


def leading_bos(served: Any) -> str:
    """Returns the BOS with which the chat template opens a prompt, which servers then add by themselves.

    Returns "" if there is none, or if that token opens every turn, as SmolLM2's does.
    """
    bos, text = served.bos_token or "", ChatTemplate(served).attempt([ASK], prompt=True)
    return bos if text.startswith(bos) and text.count(bos) == 1 else ""


def overrides_for(served: Any, stops: Sequence[int], own_tokens: Sequence[str]) -> Overrides:
    """`served` has the file's chat template, and `own_tokens` are the run's `special_tokens`."""
    eos, added = served.eos_token_id, served.added_tokens_decoder
    if served.chat_template:
        first = served.encode(ChatTemplate(served).attempt([ASK], prompt=True), add_special_tokens=False)[0]
        bos = bool(leading_bos(served))
        word = served.tokenize(f"{added[first].content}a")[1:] if first in added else served.tokenize("a")
    else:
        bos, word = adds_bos(served), served.tokenize("a")
    tokenizer: dict[str, bool | int] = {
        "add_bos_token": bos,
        "add_eos_token": False,
        "add_space_prefix": "".join(word).startswith(SPACE),
        "eos_token_id": eos,
    }
    if bos:
        tokenizer["bos_token_id"] = served.bos_token_id
    # A file can name three stop tokens. llama.cpp knows the most common others by their text.
    others = [stop for stop in stops if stop != eos]
    tokenizer |= dict(zip(("eot_token_id", "eom_token_id"), others, strict=False))
    metadata: dict[str, bool | int | str] = {
        f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()
    }
    templates = served.chat_template or {}
    for name, text in (templates if isinstance(templates, dict) else {"default": templates}).items():
        metadata["tokenizer.chat_template" + ("" if name == "default" else f".{name}")] = text
    shown = [n for n, token in added.items() if token.content in own_tokens and not token.special]
    return Overrides(metadata, [token for token in shown if token not in stops])


def model_name(name: str, tokenizer: Any) -> str:
    """llama.cpp strips the space after special tokens if, and only if, a model's name has "phi-3" in it."""
    name = re.sub(r"(?i)(phi)-?3", r"\1 3", name)
    strips = any(token.rstrip for token in tokenizer.added_tokens_decoder.values())
    if strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= tokenizer.get_vocab().keys():
        return f"{name} (phi-3)"
    return name
