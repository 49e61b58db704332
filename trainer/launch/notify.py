"""Tells the webhook that an attempt has ended for good, from whichever of its pods is the first to know."""

import os
from collections.abc import Callable
from contextlib import suppress

from trainer import variables
from trainer.launch.attempt import AttemptFolder
from trainer.runs import webhook
from trainer.runs.ending import Reason
from trainer.runs.folder import RESULT_JSON, notified_name, read_json
from trainer.runs.notification import LOG_PREFIX, Notification
from trainer.runs.verdict import Verdict

# The endings that a launcher gives. Their own messages stay in the folder, since they may quote rows.
DETAILS = {"time": "", "bad input": "", "failed": "it has no restarts left"}
BY_ANOTHER = f"{LOG_PREFIX}another pod sees to the webhook"


def is_wanted() -> bool:
    return variables.NOTIFY in os.environ and variables.BY_HAND not in os.environ


def if_over(folder: AttemptFolder, own: Reason | None, say: Callable[[str], None], *, leads: bool) -> None:
    """`own` is the ending that this pod gave, which may not have been written down. It never raises."""
    if not is_wanted():
        return
    try:
        notification = webhook.promptly(lambda: _news(folder))
    except Exception:  # a mount that fails or hangs
        notification = None
    if not (notification := notification or _unfinished(folder, own)):
        return
    try:
        is_first = webhook.promptly(lambda: _claim(folder, notification))
    except Exception:
        is_first = leads
    say(webhook.tell(notification) if is_first else BY_ANOTHER)


def _news(folder: AttemptFolder) -> Notification | None:
    if (result := read_json(folder.path / RESULT_JSON)) is None:
        return _unfinished(folder, ending.reason if (ending := folder.ended) else None)
    # A script may write what it likes there.
    if not folder.description().is_script and (verdict := Verdict.of(result)):
        return Notification(folder.run, folder.attempt, "finished", verdict.lines[0], verdict.outcome)
    return Notification(folder.run, folder.attempt, "finished")


def _unfinished(folder: AttemptFolder, reason: Reason | None) -> Notification | None:
    if reason is None or reason not in DETAILS:
        return None
    return Notification(folder.run, folder.attempt, reason, DETAILS[reason])


def _claim(folder: AttemptFolder, notification: Notification) -> bool:
    """Returns whether this pod is the first to ask."""
    folder.logs.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError):
        name = notified_name(folder.attempt, finished=notification.reason == "finished")
        (folder.path / name).touch(exist_ok=False)
        return True
    return False
