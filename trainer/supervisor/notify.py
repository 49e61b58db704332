"""Tells the webhook of the endings that no launcher does: the supervisor's own, and a controller's."""

import os
import sys
import time
from collections.abc import Sequence

from trainer import variables
from trainer.runs import webhook
from trainer.runs.notification import LOG_PREFIX, Notification
from trainer.supervisor import objects, secret_manager
from trainer.supervisor.objects import Manifest
from trainer.supervisor.usage import Usage

BUDGET_SECONDS = 60  # for all of a pass's notifications; a failed parent may end a whole sweep


def news(workload: Manifest, pods: Sequence[Manifest], used: Usage | None) -> Notification | None:
    """Returns what to say of a run that is over, or None if its launcher sees to that."""
    revision = objects.revision(workload)
    assert revision
    run, attempt = workload["metadata"]["annotations"][objects.RUN_ID], revision[1]
    if objects.outcome(workload) == "finished":
        # torchtune has no launcher, and one that was deployed before `notify` knows of no webhook.
        is_silent = bool(pods) and not any(map(_knows_webhook, pods))
        return Notification(run, attempt, "finished") if is_silent else None
    if any(map(_has_notified, pods)):
        return None
    if used and used.reason:
        return Notification(run, attempt, used.reason, used.message)
    return Notification(run, attempt, "failed")


def send(notifications: Sequence[Notification]) -> None:
    if variables.NOTIFY not in os.environ:
        return
    read_url = secret_manager.url if variables.NOTIFY_VERSION in os.environ else webhook.mounted_url
    deadline = time.monotonic() + BUDGET_SECONDS
    for each in notifications:
        if time.monotonic() < deadline:
            print(webhook.tell(each, read_url), file=sys.stderr)
        else:
            print(f"{LOG_PREFIX}no time is left to say that {each.run} has ended", file=sys.stderr)


def _knows_webhook(pod: Manifest) -> bool:
    entries = (entry for container in pod["spec"]["containers"] for entry in container.get("env", ()))
    return any(entry["name"] == variables.NOTIFY for entry in entries)


def _has_notified(pod: Manifest) -> bool:
    ends = (each["state"].get("terminated", {}) for each in pod["status"].get("containerStatuses", ()))
    return any(LOG_PREFIX in end.get("message", "") for end in ends)
