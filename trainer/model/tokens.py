"""Gives the tokens of `special_tokens` their rows in a model's embeddings and output layer."""

from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from peft.tuners.trainable_tokens import TrainableTokensLayer
from tokenizers import Tokenizer

from trainer.chat.tokenizer import add_tokens, load_plain_tokenizer
from trainer.distributed.sharding import gathered
from trainer.model.shards import file_of
from trainer.sources.locations import ModelSource
from trainer.spec import Settings

Pieces = dict[int, list[int]]
"""For each token's id, the ids that its text had before; for a token that isn't new, its own."""


def pieces_of(settings: Settings, source: ModelSource) -> Pieces:
    if not (tokens := settings.special_tokens):
        return {}
    tokenizer = load_plain_tokenizer(source, settings.trust_remote_code)
    known = tokenizer.get_vocab()
    before = [[known[t]] if t in known else tokenizer.encode(t, add_special_tokens=False) for t in tokens]
    add_tokens(tokenizer, tokens)
    return dict(zip(map(tokenizer.get_vocab().__getitem__, tokens), before, strict=True))


def vocabulary_size(adapter: ModelSource) -> int:
    """Returns the number of tokens in the tokenizer that was saved with an adapter, or 0 if it has none."""
    file = file_of(adapter, "tokenizer.json")
    return int(Tokenizer.from_file(str(file)).get_vocab_size()) if file else 0


def are_new(pieces: Pieces) -> bool:
    return any(before != [token] for token, before in pieces.items())


def tables(model: Any) -> dict[str, Any]:
    """Returns by name the layers with a row for each token. Gemma 4 has a third, for its layers' inputs."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    modules = model.named_modules()
    return {
        n: m for n, m in modules if any(m is end for end in ends) or n.endswith(".embed_tokens_per_layer")
    }


def is_tied(model: Any) -> bool:
    head = model.get_output_embeddings()
    return head is not None and head.weight is model.get_input_embeddings().weight


def grow(model: Any, size: int) -> range:
    """Makes room for so many tokens, and returns the new rows. Many models have rows to spare."""
    rows = model.get_input_embeddings().num_embeddings
    if size > rows:
        model.resize_token_embeddings(size, mean_resizing=False)
    return range(rows, size)


@torch.no_grad()
def add_rows(model: Any, pieces: Pieces) -> list[int]:
    """Starts each row as the mean of its pieces', which no sharding changes. Returns the rows to train."""
    if not pieces:
        return []
    grown = grow(model, max(pieces) + 1)
    for weight in dict.fromkeys(table.weight for table in tables(model).values()):
        with gathered(weight, modify=True):
            weight[grown.start : grown.stop] = 0
            for token, before in pieces.items():
                weight[token] = weight[before].float().mean(dim=0)
    return sorted({*pieces, *grown})


@torch.no_grad()
def settle_rows(model: Any) -> None:
    """Copies an earlier adapter's rows into its base, from which a reference model takes them."""
    for layer in model.modules():
        if isinstance(layer, TrainableTokensLayer):
            weight: Any = layer.base_layer.weight
            weight[layer.token_indices["default"]] = layer.trainable_tokens_delta["default"].to(weight)


def merged(adapted: Any) -> Any:
    """Merges an adapter. The output layer stays tied to the embeddings only if both end up the same."""
    base = adapted.get_base_model()
    ends: tuple[Any, Any] = base.get_input_embeddings(), base.get_output_embeddings()
    tied = getattr(base.config, "tie_word_embeddings", False) and ends[1] is not None
    if tied and any(isinstance(end, LoraLayer) for end in ends):  # or one's update would reach the other
        head = getattr(ends[1], "base_layer", ends[1])
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
    model = adapted.merge_and_unload()
    if tied:
        embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
        same = torch.equal(embeddings.weight, head.weight)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = same
        head.weight = embeddings.weight if same else head.weight
    return model
