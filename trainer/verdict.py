"""Says whether a finished run is better than its start. The launcher uses it, so it needs Python 3.10."""

from trainer.ranking import Result, block

WORSE = "worse"


def worse(result: Result) -> str | None:
    """Returns the sentence that says that a result is worse than its start, and why. None if it isn't."""
    verdict = block(result, "verdict")
    if verdict.get("outcome") != WORSE:
        return None
    return f"worse than its start: {verdict.get('evidence')}"
