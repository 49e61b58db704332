"""Defines how a run ended, and the form that this takes in each place where it is kept.

| Where                                    | Written by                       | Read as        |
| ended.json in the run folder             | the launcher, `stop` and `down`  | `Ending.parse` |
| the supervisor's ConfigMap               | the supervisor                   | `Usage.ending` |
| the environment's ConfigMap of endings   | `stop` and `down`                | `EndingNote`   |

The supervisor is shipped with this file, and with few others of its folder.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, get_args

# `down` gives the last two: for a run whose result isn't in the bucket, and for a deleted workload.
Reason = Literal["stopped", "time", "bad input", "failed", "finished", "gone"]


@dataclass(frozen=True)
class Ending:
    """The end of one attempt of a run, after which only a higher `compute.attempt` starts it again."""

    attempt: int
    reason: Reason
    message: str | None

    @classmethod
    def parse(cls, content: Mapping[str, Any] | None) -> Ending | None:
        """Reads the content of ended.json. People write it too, so an unknown reason counts as a failure."""
        if not content:
            return None
        attempt, reason = content.get("attempt"), content.get("reason")
        return cls(
            int(attempt) if isinstance(attempt, int | float) and attempt % 1 == 0 else 0,
            reason if reason and reason in get_args(Reason) else "failed",
            str(content["message"]) if "message" in content else None,
        )

    def as_json(self) -> str:
        return json.dumps(asdict(self))


def of_attempt(ending: Ending | None, attempt: int) -> Ending | None:
    """Returns the ending if it is that attempt's. An earlier attempt's says nothing about a later one."""
    return ending if ending and ending.attempt == attempt else None


@dataclass(frozen=True)
class EndingNote:
    """One release's keys in the ConfigMap of endings, for Terraform and the supervisor, which can't read NFS.

    Each number is an attempt, and 0 stands for none.
    """

    over: int = 0
    """No deploy starts this one again."""
    stopped: int = 0
    failed: int = 0
    """For a child that would wait for it."""
    by_supervisor: Ending | None = None
    """A copy of the supervisor's record, which goes with the environment."""

    @classmethod
    def read(cls, data: Mapping[str, str], release: str) -> EndingNote:
        over, stopped, failed = (int(data.get(release + key, 0)) for key in ("", ".stopped", ".failed"))
        return cls(over, stopped, failed, Ending.parse(json.loads(data.get(f"{release}.ended", "{}"))))

    def data(self, release: str) -> dict[str, str]:
        """Returns the keys to merge into the ConfigMap."""
        attempts = {"": self.over, ".stopped": self.stopped, ".failed": self.failed}
        data = {release + key: str(attempt) for key, attempt in attempts.items() if attempt}
        if self.by_supervisor:
            data[f"{release}.ended"] = self.by_supervisor.as_json()
        return data
