"""Words the message that a webhook gets when a run ends. It quotes no row, and Slack acts on none of it."""

from __future__ import annotations

import html
import re
from dataclasses import dataclass
from typing import Any

from trainer.runs.ending import Reason

# How the line begins with which a launcher says that it has seen to the message, delivered or not.
# A failed pod's last lines are its termination message, so the supervisor knows not to send another.
LOG_PREFIX = "tunestack notify: "
MOST_CHARACTERS = 2000

_HEADLINES = {"finished": "finished", "time": "ran out of time", "bad input": "ended on bad input"}
# Inside @here, #channel, :emoji:, https://host and host.com.
_ACTIVE = re.compile(r"(?<=[@#:])(?=\S)|(?<=\.)(?=[^\W\d])")
_ZERO_WIDTH_SPACE = "\u200b"


def inert(text: str) -> str:
    """Escapes text for Slack, and breaks what it would link by itself, as a webhook may ignore `parse`."""
    line = "".join(filter(str.isprintable, " ".join(text.split())))[:MOST_CHARACTERS]
    return html.escape(_ACTIVE.sub(_ZERO_WIDTH_SPACE, line), quote=False)


@dataclass(frozen=True)
class Notification:
    """The news that one attempt of a run has ended for good."""

    run: str
    attempt: int
    reason: Reason
    detail: str = ""
    """The verdict with its figures, or why it ended. Never a program's error, which may quote a row."""
    verdict: str | None = None

    def body(self, environment: str) -> dict[str, Any]:
        """Returns the request's JSON: a message in Slack's form, and then plain fields."""
        news = f"{self.run} {_HEADLINES.get(self.reason, self.reason)} in {environment}"
        news += f": {self.detail}" if self.detail else ""
        return {
            "text": f"{inert(news)}\nSee: tunestack status --env {environment}",
            "mrkdwn": False,
            "parse": "none",
            "unfurl_links": False,
            "unfurl_media": False,
            "environment": environment,
            "run": self.run,
            "attempt": self.attempt,
            "reason": self.reason,
            "verdict": self.verdict,
        }
