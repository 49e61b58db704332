"""Identifies a row by its prompt, and decides from that alone whether it is held out.

So a row stays on its side whatever other rows come and go, and one prompt is never on both sides.
"""

import hashlib
import unicodedata

from trainer.errors import Problem
from trainer.records.messages import IMAGE
from trainer.records.rows import counted
from trainer.records.shapes import Example


def prompt_hash(example: Example) -> int:
    """Hashes the first user turn with its images, or a whole document. White space doesn't count."""
    turns = example.prompt + example.answer
    first = next((turn["content"] for turn in turns if turn["role"] == "user"), None)
    if first is None:
        first = " ".join(turn["content"] for turn in turns if turn["role"] != "system")
    elif example.template == "never":  # A pair of whole texts may share the start of its answers too.
        first = first.partition("Assistant:")[0]
    images = example.images[: first.count(IMAGE)] if example.images else ()
    text = first if example.asked is None else example.asked
    words = " ".join(unicodedata.normalize("NFC", text).replace(IMAGE, " ").split())
    return hash_of(words.encode(errors="replace"), *(image.read() for image in images))


def hash_of(*parts: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(b"\0".join(parts), digest_size=8).digest())


def is_held_out(prompt: int, fraction: float) -> bool:
    """A larger fraction holds out the same rows, and more."""
    return prompt < fraction * 2**64


def is_plain_text(example: Example) -> bool:
    return example.template == "never" and not example.prompt


def empty_side(rows: int, held_out: int) -> Problem:
    """Returns the error for a fraction that holds out none or all of the rows."""
    which, change = ("all", "lower") if held_out else ("none", "raise")
    return Problem(
        f"holds out {which} of the {counted(rows, 'row')}, since each goes by a hash of its first user turn "
        f"or its document; {change} it, add rows with other prompts, or name held-out rows in data.eval",
        "data.eval_fraction",
    )
