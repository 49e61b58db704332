"""Names what can become of an answer of `task: generate`, and words a run's counts of that."""

from collections.abc import Mapping

KEPT = "kept"  # for training
CUT_OFF, EMPTY, UNREADABLE, UNSCORED, LOW_SCORE = "cut_off", "empty", "unreadable", "unscored", "low_score"
_LEFT_OUT = {
    CUT_OFF: "ran out of room",
    EMPTY: "empty",
    UNREADABLE: "with a tool call that can't be read",
    UNSCORED: "without a score",
    LOW_SCORE: "scored too low",
}


def summary(counts: Mapping[str, float]) -> str:
    line = f"answered {sum(counts.values()):,.0f}, and kept {counts.get(KEPT, 0):,.0f} for training"
    reasons = [f"{counts[reason]:,.0f} {words}" for reason, words in _LEFT_OUT.items() if counts.get(reason)]
    return f"{line}; left out: {', '.join(reasons)}" if reasons else line
