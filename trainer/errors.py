"""Defines the exit codes, and the error that stands for a mistake in the user's input."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2  # also: time used up. Never retried.
EXIT_INTERRUPTED = 75  # resumable, and restarted for free
EXIT_HALVE = 76  # of a rank, never of a pod: start it again with half the micro-batch
EXIT_RECOMPUTE = 77  # likewise, with gradient checkpointing in every layer
EXIT_HALVE_ANSWERS = 78  # likewise, answering half as many prompts at a time


@dataclass(frozen=True)
class Problem:
    """One mistake: what is wrong and how to fix it, then where it is."""

    message: str
    key: str = ""
    file: str = ""
    line: int | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return ": ".join(part for part in (place, self.key, self.message) if part)


class BadInput(Exception):
    """The user's mistakes. They are shown a line each, without a traceback, and the process exits 2."""

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = [Problem(p) if isinstance(p, str) else p for p in dict.fromkeys(problems)]

    def __str__(self) -> str:
        return "\n".join(f"error: {problem}" for problem in self.problems)


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns the fix for an unknown name: the nearest known one, or else all of them."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name, known, n=1)
    if nearest:
        return f"did you mean '{nearest[0]}'?"
    return f"choose from {', '.join(known)}" if known else "there are none"
