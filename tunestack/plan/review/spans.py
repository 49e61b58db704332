"""Writes a user's text into Markdown so that it stays text."""

import re
from typing import Any

MOST_CHARACTERS = 300  # of one text of the user's


def code(value: Any, most: int = MOST_CHARACTERS) -> str:
    """Returns a code span, in which GitHub finds no markup or mention. A `|` would end a table's cell."""
    text = "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))
    text = text if len(text) <= most else f"{text[:most]}..."
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    space = " " if "`" in text or not text else ""
    return f"{fence}{space}{text}{space}{fence}"
