"""Defines a run, which is an experiment or one combination of its sweep, and computes its id."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from stacks.config.experiment import Experiment
from stacks.config.inputs import Input, local_inputs
from trainer.location import RunModelPath
from trainer.spec import Recipe
from trainer.spec.evaluation import score_name
from trainer.spec.judge import JUDGE

HASH_LENGTH = 10
RESULT_KEYS = (
    *(key for key in Recipe.model_fields if key not in ("checkpoint", "compute", "eval")),
    *("script", "args", "image", "compute.runtime", "eval.patience"),
)


@dataclass(frozen=True)
class Parent:
    """The experiment that `run://NAME` names, as a run's model, among its rewards, or as its data."""

    name: str
    runs: tuple[Run, ...]

    @property
    def criterion(self) -> str | None:
        """What its runs are ranked by; None if it has only one."""
        return self.runs[0].experiment.ranking_criterion if len(self.runs) > 1 else None

    @cached_property
    def result_keys(self) -> dict[str, Any]:
        """What decides which model a child starts from."""
        ranking = ranking_keys(self.runs[0]) if self.criterion else {}
        return {"runs": sorted(run.id for run in self.runs), **ranking}

    @cached_property
    def depth(self) -> int:
        """How many experiments the longest chain that ends in it has."""
        return 1 + max((parent.depth for run in self.runs for _, parent in run.parents), default=0)

    @cached_property
    def lineage(self) -> list[Run]:
        """Its runs, after all those that they start from."""
        earlier = {each.id: each for run in self.runs for each in run.ancestors}
        return [*earlier.values(), *self.runs]


@dataclass(frozen=True)
class Run:
    """One training run: an experiment, or one combination of its sweep, with the id that it hashes to."""

    name: str
    experiment: Experiment
    root: Path
    """The workspace, which local paths are relative to."""
    swept: dict[str, Any] = field(default_factory=dict)
    """This run's values of the swept keys."""
    parent: Parent | None = field(default=None, repr=False)
    """The one that gives its model."""
    reward_parents: dict[str, Parent] = field(default_factory=dict, repr=False)
    """Those that give its reward models, by location."""
    data_parents: dict[str, Parent] = field(default_factory=dict, repr=False)
    """Those whose answers it trains on, by location."""

    @property
    def parents(self) -> list[tuple[str, Parent]]:
        """All that it waits for, each after the key that names it."""
        keys = self.experiment.generated_data
        return [*self.model_parents, *((keys[each], parent) for each, parent in self.data_parents.items())]

    @property
    def model_parents(self) -> list[tuple[str, Parent]]:
        """Those of its parents whose models it loads."""
        rewards = [("rewards", parent) for parent in self.reward_parents.values()]
        return [("model", self.parent), *rewards] if self.parent else rewards

    @property
    def ancestors(self) -> list[Run]:
        """The runs that must finish before this one starts, parents before their children."""
        return list({run.id: run for _, parent in self.parents for run in parent.lineage}.values())

    @property
    def roots(self) -> list[Run]:
        """The runs that begin its pipeline, and so name its base model. Without a parent, itself."""
        if not self.parent:
            return [self]
        return list({root.id: root for run in self.parent.runs for root in run.roots}.values())

    @property
    def id(self) -> str:
        return f"{self.name}/{self.hash}"

    @property
    def swept_text(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.swept.items())

    @cached_property
    def recipe(self) -> Recipe | None:
        return self.experiment.recipe

    @cached_property
    def locations(self) -> list[str]:
        return list(dict.fromkeys(location for _, location in self.experiment.locations()))

    @cached_property
    def inputs(self) -> dict[str, Input]:
        return local_inputs(self.experiment, self.root)

    @cached_property
    def hash(self) -> str:
        experiment = self.experiment
        keys = self.recipe.result_keys() if self.recipe else experiment.recipe_keys()
        keys |= experiment.model_dump(mode="json", include={"script", "args", "image"}, exclude_defaults=True)
        keys = {key: value for key, value in keys.items() if key in RESULT_KEYS}
        if deciding := experiment.eval.result_keys():
            keys["eval"] = deciding
        if experiment.compute.runtime != "torch":
            keys["runtime"] = experiment.compute.runtime
        for key, location in experiment.locations():
            if location in self.inputs or location in self.data_parents:
                *blocks, last = key.split(".")
                block = keys.get(blocks[0], {}) if blocks else keys
                if last in block:  # Of the scores, only the deciding one is there.
                    block[last] = _by_content(block[last], location, self._content_of(location))
        if self.parent:
            keys["model"] = self.parent.result_keys
        if parents := self.reward_parents:
            keys["rewards"] = [parents[r].result_keys if r in parents else r for r in keys["rewards"]]
        return hashlib.sha256(json.dumps(keys, sort_keys=True).encode()).hexdigest()[:HASH_LENGTH]

    def teacher(self, location: str) -> str:
        """Returns the id of the run whose answers a `run://` location of its data stands for."""
        parent = self.data_parents.get(location)
        return parent.runs[0].id if parent else RunModelPath(location).path

    def _content_of(self, location: str) -> str:
        found = self.inputs.get(location)
        return found.digest if found else f"run://{self.teacher(location)}"


def ranking_keys(run: Run) -> dict[str, Any]:
    """Returns the criterion that ranks the run in its sweep, with all that decides its value."""
    settings, criterion = run.experiment.eval, run.experiment.ranking_criterion
    keys: dict[str, Any] = {"by": criterion}
    if score := next((each for each in settings.all_scores if score_name(each) == criterion), None):
        keys |= settings.model_dump(include={"max_rows", "max_new_tokens"}, exclude_defaults=True)
        if file := score.rpartition(":")[0]:
            keys["code"] = run.inputs[file].digest if file in run.inputs else file
        if score == JUDGE and settings.judge:
            keys["judge"] = settings.judge.identity
    return keys


def _by_content(value: Any, location: str, digest: str) -> Any:
    """Replaces the location in `value` by its digest. A reward keeps the `:function` after its file."""
    if isinstance(value, dict):  # an entry of a mixture
        return value | {"path": _by_content(value["path"], location, digest)}
    if isinstance(value, list):
        return [_by_content(item, location, digest) for item in value]
    return digest + value.removeprefix(location) if f"{value}:".startswith(f"{location}:") else value
