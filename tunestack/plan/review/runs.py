"""Finds the runs that a plan of the workloads stack adds, changes and removes."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from stacks.config import credentials
from stacks.workloads.keys import decode
from tunestack.terraform import ResourceChange

HIDDEN = "(hidden)"


@dataclass(frozen=True)
class RunVersion:
    """A run's id and settings on one side of a plan: before it or after."""

    run: str
    keys: dict[str, Any]

    @property
    def experiment(self) -> str:
        return self.run.partition("/")[0]


@dataclass(frozen=True)
class RunChange:
    """A run that a plan adds, edits or removes."""

    before: RunVersion | None
    after: RunVersion | None

    @property
    def differences(self) -> dict[str, tuple[Any, Any]]:
        """The old and new value of each key that differs. None is a key at its default."""
        old, new = (version.keys if version else {} for version in (self.before, self.after))
        return {
            key: (_shown(key, old.get(key)), _shown(key, new.get(key)))
            for key in sorted(old | new)
            if old.get(key) != new.get(key)
        }


def _shown(key: str, value: Any) -> Any:
    """Hides credentials, which the state of an earlier deploy may hold."""
    if key == "args" and value:
        hidden = set(credentials.in_arguments(value))
        return [HIDDEN if place in hidden else argument for place, argument in enumerate(value)]
    secret = key.startswith("env_vars.") and value and credentials.is_credential(key, value)
    return HIDDEN if secret else value


def run_changes(changes: Iterable[ResourceChange]) -> list[RunChange]:
    """Returns the changes. A run whose id has changed is paired with the removed one most like it."""
    found = [RunChange(_version(change.before), _version(change.after)) for change in changes]
    added = [change.after for change in found if change.after and not change.before]
    removed = [change.before for change in found if change.before and not change.after]
    edited = [change for change in found if change.before and change.after]
    pairs = [(old, new) for old in removed for new in added if old.experiment == new.experiment]
    for old, new in sorted(pairs, key=lambda pair: len(RunChange(*pair).differences)):
        if old in removed and new in added:
            removed.remove(old)
            added.remove(new)
            edited.append(RunChange(old, new))
    return [*(RunChange(None, new) for new in added), *edited, *(RunChange(old, None) for old in removed)]


def _version(attributes: dict[str, Any]) -> RunVersion | None:
    facts = attributes.get("triggers_replace") or {}
    return RunVersion(facts["run"], decode(attributes.get("input"))) if "release" in facts else None
