"""Formats prepared rows for `tunestack data`. Trained tokens are in brackets, to show without colour too."""

import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text
from transformers import PreTrainedTokenizerBase

from trainer.chat.tokenizer import load_tokenizer
from trainer.chat.untrained import config_of
from trainer.datasets.rows import Row, counted
from trainer.sizing.lengths import width_of
from trainer.sources.locations import resolve_model
from trainer.spec import Recipe, defaults
from trainer.spec.training import chosen_in_words
from trainer.tokenize import TokenizedDataset
from trainer.tokenize.account import account
from trainer.tokenize.image_encoder import HASHES
from trainer.train.choices import RunChoices
from trainer.train.rows import RunRows

OPEN, CLOSE = "⟦", "⟧"
BARS, BAR_WIDTH = 10, 40
CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
REPEATED_TOKEN = re.compile(r"([<\[][^<>\[\]\s]+[>\]])\1{3,}")  # of an image


def show_rows(recipe: Recipe, rows: int, as_json: bool) -> None:
    """Prints the account of the data and so many rows, or else every training row as JSON."""
    source = resolve_model(recipe.model)
    tokenizer, config = load_tokenizer(recipe, source), config_of(source)
    with tempfile.TemporaryDirectory(prefix="tunestack-data-") as cache:
        rows_of = RunRows(source, config, [source], tokenizer, Path(cache))
        prepared, _ = rows_of.prepare(recipe, RunChoices())
        lines = account(prepared) + chosen_in_words(
            defaults.choose(recipe, len(prepared.train), width_of(config))
        )
        if as_json:
            print(*lines, sep="\n", file=sys.stderr)
            for row in prepared.train:
                print(json.dumps(row))
        else:
            options = recipe.trl_arguments.get("chat_template_kwargs")
            Console(highlight=False).print(view(prepared, tokenizer, rows, lines, options), soft_wrap=True)


def view(
    dataset: TokenizedDataset,
    tokenizer: PreTrainedTokenizerBase,
    rows: int,
    account: list[str],
    options: Row | None = None,
) -> Text:
    """Returns the first rows, a histogram and the account. `options` are for the chat template."""
    lines: list[Text] = []
    lengths: Counter[int] = Counter()
    tokens = trained = 0
    for number, row in enumerate(dataset.train, 1):
        sequences = dataset.kind.sequences(row, tokenizer, options)
        sizes = [sum(len(ids) for ids, _ in pieces) for pieces in sequences.values()]
        lengths[max(sizes)] += 1
        tokens += sum(sizes)
        trained += sum(len(ids) for pieces in sequences.values() for ids, is_trained in pieces if is_trained)
        if number <= rows:
            images = f", {counted(len(row[HASHES]), 'image')}" if row.get(HASHES) else ""
            for (name, pieces), size in zip(sequences.items(), sizes, strict=True):
                title = ", ".join(filter(None, (f"Row {number}", name, f"{size:,} tokens{images}")))
                lines += [Text(title, "bold"), _marked(pieces, tokenizer, bool(images)), Text()]
    lines += [Text("Tokens in a row", "bold"), *map(Text, _histogram(lengths)), Text()]
    lines += [Text(_printable(line)) for line in account]
    if not dataset.counts.cut and not dataset.counts.dropped:
        lines.append(Text("data.train: no row cut or dropped"))
    share = f"{trained:,} of them {OPEN}trained{CLOSE}" if trained else "before the model's own completions"
    return Text("\n").join([*lines, Text(f"{tokens:,} tokens in an epoch, {share}")])


def _marked(
    pieces: list[tuple[list[int], bool]], tokenizer: PreTrainedTokenizerBase, has_images: bool
) -> Text:
    text = Text()
    for ids, trained in pieces:
        written = _printable(str(tokenizer.decode(ids)))
        if has_images and not trained:
            written = REPEATED_TOKEN.sub(lambda run: f"{run[1]}(x{len(run[0]) // len(run[1])})", written)
        text.append(f"{OPEN}{written}{CLOSE}" if trained else written, "green" if trained else "dim")
    return text


def _printable(text: str) -> str:
    return CONTROL_CHARACTER.sub(lambda found: ascii(found[0])[1:-1], text)


def _histogram(lengths: Counter[int]) -> Iterator[str]:
    shortest, longest = min(lengths), max(lengths)
    step = (longest - shortest) // BARS + 1
    bars = {
        low: sum(lengths[n] for n in range(low, low + step)) for low in range(shortest, longest + 1, step)
    }
    for low, count in bars.items():
        bar = "█" * -(-count * BAR_WIDTH // max(bars.values()))
        yield f"{low:>7,} to {min(low + step - 1, longest):<7,} {bar:<{BAR_WIDTH}} {count:,}"
