"""Defines the `eval.judge` block: the server whose model rates answers, and its rubric."""

import hashlib
import json

from trainer.spec.data import Text
from trainer.spec.section import Section

JUDGE = "judge"  # its name as a score, and as a reward


class Judge(Section):
    """The `eval.judge` block: a model behind an OpenAI-compatible server, which rates answers by a rubric."""

    url: Text
    """The server's base URL, such as `https://HOST/v1`."""
    model: Text
    rubric: Text
    """What makes an answer good."""
    secret: Text | None = None
    """The name of the secret, or locally the variable, that holds its API key."""

    @property
    def identity(self) -> str:
        """What decides its verdicts, as a run's id counts it. The server's address and key don't."""
        return f"{JUDGE}:{hashlib.sha256(json.dumps([self.model, self.rubric]).encode()).hexdigest()}"
