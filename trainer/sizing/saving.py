"""Holds how much waiting for checkpoints a run affords. The pod and the forecast both go by it."""

DEFAULT_MINUTES = 10  # between checkpoints, at least
WAITING_SHARE = 0.03  # of a run's time, which leaves some of 5% for saving its model
BRIEF_SECONDS = 10  # a run's last checkpoint may always take so long
SPARE_MEMORY_SHARE = 0.2  # of the host's memory, which no checkpoint takes
COPY_RATE = 1e9  # bytes a second that a rank copies into new pages of host memory, until that is measured
UPLOAD_RATE = 0.2e9  # likewise those that it uploads


def seconds_until_affordable(waiting: float, elapsed: float) -> float:
    """Returns how much longer a run must take, for `waiting` to be within its share of the whole."""
    return max(0, waiting / WAITING_SHARE - elapsed)


def affords_last_checkpoint(seconds: float, waited: float, elapsed: float) -> bool:
    """Tells whether to wait `seconds` for a checkpoint that only a failure in the final scoring needs."""
    return seconds <= BRIEF_SECONDS or not seconds_until_affordable(waited + seconds, elapsed + seconds)
