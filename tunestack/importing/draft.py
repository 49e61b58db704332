"""Collects an imported experiment's keys, and in the end checks them like any other experiment's."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from stacks.config.credentials import is_credential
from stacks.config.document import Document, overlap, with_value
from stacks.config.experiment import Experiment
from stacks.config.validation import validate
from trainer.errors import BadInput, Problem
from tunestack.importing.tool_config import T, ToolConfig

ORDER = "model trust_remote_code task rewards method special_tokens lora data images train eval"
ORDER += " checkpoint compute env_vars trl"
ESSENTIAL = ("model", "data.train", "rewards", "train", "lora")  # not to be dropped for a default


class _ExperimentDumper(yaml.SafeDumper):
    """A YAML dumper for an imported experiment's file."""

    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Writes text of several lines as a block, so that a chat template stays readable."""
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


@dataclass(frozen=True)
class Imported:
    """The outcome of an import: the experiment's keys, and a note for each key that was left behind."""

    experiment: dict[str, Any]
    notes: list[Problem]

    def yaml(self) -> str:
        return yaml.dump(
            self.experiment, Dumper=_ExperimentDumper, sort_keys=False, allow_unicode=True, width=110
        )


class Draft:
    """An experiment that is being imported, with the source of each key."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._values: dict[str, Any] = {}
        self._origins: dict[str, Problem] = {}
        self._configs: list[ToolConfig] = []
        self._notes: list[Problem] = []
        self._errors: list[Problem] = []

    def track(self, document: Document) -> ToolConfig:
        """Wraps a document as a config whose remaining keys are listed at the end."""
        self._configs.append(ToolConfig(document, self._notes, self._errors))
        return self._configs[-1]

    def set(self, key: str, value: Any, config: ToolConfig, origin: str) -> None:
        if value is not None:
            self._values = with_value(self._values, tuple(key.split(".", 1)), value)
            self._origins[key] = config.place(origin, "")

    def carry(
        self, key: str, config: ToolConfig, origin: str, kind: type[T], default: T | None = None
    ) -> None:
        """Moves the tool's value of `origin`, or else the tool's default, to our key."""
        value = config.maybe(origin, kind)
        self.set(key, default if value is None else value, config, origin)

    def set_template(self, template: str, config: ToolConfig, origin: str) -> None:
        """Sets the chat template, which is Jinja text or a file's path."""
        value = template if "{" in template else self.location(template)
        self.set("data.chat_template", value, config, origin)

    def get(self, key: str) -> Any:
        block, _, name = key.partition(".")
        return self._values.get(block, {}).get(name) if name else self._values.get(block)

    @property
    def has_held_out_rows(self) -> bool:
        return bool(self.get("data.eval") or self.get("data.eval_fraction"))

    def find(self, written: str) -> Path | None:
        """Finds a path relative to where the tool was started: here, or some folder above its file."""
        places = [Path(written), *(folder / written for folder in self.path.resolve().parents)]
        return next((place for place in places if os.path.exists(place)), None)  # noqa: PTH110 (never raises)

    def location(self, written: str) -> str:
        """Returns a path as an experiment in the current folder would name it."""
        found = self.find(written)
        if found is None or not found.is_absolute():
            return written
        return str(found.relative_to(Path.cwd()) if found.is_relative_to(Path.cwd()) else found)

    def finish(self) -> Imported:
        for config in self._configs:
            config.leave_the_rest()
        while not self._errors and (problems := self._problems()):
            for problem in problems:
                self._withdraw(problem)
        if self._errors:
            raise BadInput(*self._errors)
        experiment = {key: self._values[key] for key in ORDER.split() if self._values.get(key)}
        notes = sorted(
            dict.fromkeys(self._notes), key=lambda n: (n.file != str(self.path), n.file, n.line or 0, n.key)
        )
        return Imported(experiment, notes)

    def _problems(self) -> list[Problem]:
        experiment, problems = validate(Experiment, self._values)
        return problems or (list(experiment.problems()) if experiment else [])

    def _withdraw(self, problem: Problem) -> None:
        keys = [key for key in self._origins if overlap(key, problem.key)]
        if not keys:
            self._errors.append(replace(problem, file=str(self.path)))
        for key in keys:
            origin = self._origins.pop(key)
            if any(overlap(key, essential) for essential in ESSENTIAL):
                self._errors.append(replace(origin, message=f"as {problem.key}, it {problem.message}"))
                continue
            block, _, name = key.partition(".")
            (self._values[block] if name else self._values).pop(name or block)
            self._notes.append(replace(origin, message=f"not carried over: {problem}"))


SECRET = re.compile(r"(^|_)(TOKEN|KEY|SECRET|PASSWORD|CREDENTIALS)(_|$)", re.IGNORECASE)
OF_THE_MACHINE = re.compile(
    r"CUDA_VISIBLE_DEVICES|FORCE_TORCHRUN|NNODES|NODE_RANK|NPROC_PER_NODE|.*_(IFNAME|HOME|CACHE|DIR)|.*PATH"
)


def carry_variable(name: str, value: str | None, config: ToolConfig, key: str, draft: Draft) -> None:
    """Copies a variable, unless it describes the machine or is a secret, which mustn't be committed."""
    if value is None or SECRET.search(name) or is_credential(name, value):
        config.leave(key, f"if {name} is a secret, list it under `secrets` in the environment's file")
    elif OF_THE_MACHINE.fullmatch(name):
        config.leave(key, f"{name} describes the machine that it ran on")
    else:
        draft.set(f"env_vars.{name}", value, config, key)
