"""Writes the trainer's line of progress, and parses it for `status`.

`status` also reads the logs of pods that run an earlier release's image, so the line's text must not change.
"""

import re
from datetime import timedelta

PATTERN = re.compile(
    rb"(?:step|answered) (\d+)/(\d+)  (?:loss (-?[\d.]+) |kept ).*  "
    rb"(?:(\d+) days?, )?(\d+):(\d\d):(\d\d) left$",
    re.MULTILINE,
)


def format_line(metrics: dict[str, float], steps: int, tokens_per_second: float, seconds_left: float) -> str:
    return (
        f"step {metrics['step']}/{steps}  {figures(metrics, 'loss', 'reward')}  "
        f"lr {metrics['learning_rate']:.2e}  {tokens_per_second:,.0f} tokens/s  "
        f"{timedelta(seconds=round(seconds_left))} left"
    )


def format_answered(answered: int, rows: int, kept: int, seconds_left: float) -> str:
    """For `task: generate`, whose steps are rows."""
    return f"answered {answered}/{rows}  kept {kept}  {timedelta(seconds=round(seconds_left))} left"


def parse_last(log: bytes) -> tuple[int, int, float | None, int] | None:
    """Returns the step, the total steps, the loss and the seconds left from the log's last such line."""
    if not (lines := PATTERN.findall(log)):
        return None
    step, steps, loss, *left = lines[-1]
    days, hours, minutes, seconds = (int(part or 0) for part in left)
    return (
        int(step),
        int(steps),
        float(loss) if loss else None,
        days * 86400 + hours * 3600 + minutes * 60 + seconds,
    )


def figures(metrics: dict[str, float], *names: str) -> str:
    return "  ".join(f"{name.replace('_', ' ')} {metrics[name]:.4f}" for name in names if name in metrics)
