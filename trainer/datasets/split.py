"""Identifies a row by its prompt, and decides from that alone whether it is held out.

So a row stays on its side whatever other rows come and go, and one prompt is never on both sides.
"""

import hashlib
import re
import unicodedata

from trainer.datasets.messages import IMAGE
from trainer.datasets.rows import counted
from trainer.datasets.schemas import Example
from trainer.errors import Problem

# Where the first answer begins, in a pair of whole texts.
ANSWER_OPENING = re.compile(
    r"Assistant:|<\|im_start\|>assistant|<\|assistant\|>|assistant<\|end_header_id\|>|<start_of_turn>model"
    r"|\[/INST]|### ?(Response|Answer|Assistant)|\b(A|Answer|Response|Output):"
)


def prompt_hash(example: Example, as_written: bool = False) -> int:
    """Hashes the first user turn with its images, or a whole document. White space doesn't count.

    The words of `data.prompt` count only `as_written`.
    """
    turns = example.prompt + example.answer
    first = next((turn["content"] for turn in turns if turn["role"] == "user"), None)
    if first is None:
        first = " ".join(turn["content"] for turn in turns if turn["role"] != "system")
    elif example.template == "never":
        first = _question_in(first)
    images = example.images[: first.count(IMAGE)] if example.images else ()
    text = first if as_written or example.asked is None else example.asked
    words = " ".join(unicodedata.normalize("NFC", text).replace(IMAGE, " ").split())
    return hash_of(words.encode(errors="replace"), *(image.read() for image in images))


def _question_in(shared: str) -> str:
    """Returns what two whole texts share, less what may be the start of their answers."""
    if (opening := ANSWER_OPENING.search(shared)) and opening.start():
        return shared[: opening.start()]
    if "?" in shared:
        return shared[: shared.index("?") + 1]
    return shared.rpartition("\n")[0].strip() or shared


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
