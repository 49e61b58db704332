"""Loads the user's folder of environments and experiments, and reports all its problems at once."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from pathlib import Path

from stacks.config import inputs, parents, sweep
from stacks.config.document import Document, overlap, with_value
from stacks.config.environment import Environment
from stacks.config.experiment import Experiment
from stacks.config.run import Parent, Run
from stacks.config.target import Target
from stacks.config.validation import unset_problems, validate
from stacks.workloads import checks, cost
from stacks.workloads.serving import checks as serving
from stacks.workloads.workload import Workload
from trainer.errors import BadInput, Problem, suggest
from trainer.location import experiment_in

SUFFIXES = (".yaml", ".yml")
_EXPERIMENT_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,127}")
LONGEST_PIPELINE = 100  # experiments, each the parent of the next; they are read by recursion


@dataclass
class _Experiment:
    """What could be read of an experiment's file, and what was wrong with it."""

    document: Document
    runs: list[Run]
    problems: list[Problem]

    def note(self, problems: Iterable[Problem]) -> None:
        """Adds problems, except at keys that already have one, of which they would be consequences."""
        faulty = [problem.key for problem in self.problems]
        placed = map(self.document.place, problems)
        self.problems += [new for new in placed if not any(overlap(new.key, key) for key in faulty)]


class Workspace:
    """The user's folder of environments and experiments."""

    def __init__(self, root: Path, only: str | None = None) -> None:
        """With `only`, the other environments are left unread."""
        self.root = root.resolve()
        self.only = only
        self._environments: dict[str, tuple[Environment | None, list[Problem]]] = {}
        self._parents: dict[str, Parent | list[Problem]] = {}
        self._children: list[Path] = []  # the files whose parents are being read, to find cycles

    @classmethod
    def load(cls, root: Path, only: str | None = None) -> Workspace:
        """Returns a workspace whose files have all been validated."""
        workspace = cls(root, only)
        if not workspace._files("environments") and not workspace._files("experiments"):
            raise BadInput(f"{workspace.root} has no environments/ or experiments/; change to your workspace")
        problems = [p for name in workspace._selected() for p in workspace._read_environment(name)[1]]
        problems += [problem for read in workspace._experiments for problem in read.problems]
        problems += workspace._deploy_problems()
        if problems:
            raise BadInput(*problems)
        return workspace

    @property
    def environments(self) -> dict[str, Environment]:
        return {name: self.environment(name) for name in self._selected()}

    def valid_environments(self) -> list[str]:
        """Returns the names of the environments whose files have no mistake."""
        return [name for name in self._selected() if not self._read_environment(name)[1]]

    def experiment_names(self) -> list[str]:
        return sorted(self._files("experiments"))

    def environment(self, name: str) -> Environment:
        """Returns one environment, whatever the state of the other files."""
        environment, problems = self._read_environment(name)
        if problems or not environment:
            raise BadInput(*problems)
        return environment

    def environment_file(self, name: str) -> Path:
        return self._files("environments")[name][0]

    def target(self, name: str) -> Target:
        """Returns one environment with the names of its resources."""
        return Target(name, self.environment(name))

    def runs(self, environment: str | None = None) -> list[Run]:
        """Returns the runs that are deployed to an environment, or all runs."""
        if problems := [problem for read in self._experiments for problem in read.problems]:
            raise BadInput(*problems)
        runs = [run for read in self._experiments for run in read.runs]
        return [run for run in runs if environment is None or environment in run.experiment.environments]

    def experiment(
        self, name: str, overrides: Sequence[str] = (), environment: str | None = None
    ) -> list[Run]:
        """Returns the runs of one experiment (a name or a path), checked against `environment` if given."""
        files = self._files("experiments")
        path = files[name][0] if name in files else Path(name)
        problems = list(self._read_environment(environment)[1]) if environment else []
        if name not in files and path.suffix not in SUFFIXES:
            raise BadInput(*problems, f"there is no experiment '{name}'; {suggest(name, files)}")
        read = self._read_experiment(path, overrides, lambda _: [environment] if environment else [])
        if problems := problems + read.problems:
            raise BadInput(*problems)
        return read.runs

    def _deploy_problems(self) -> Iterator[Problem]:
        """Yields what only `load` refuses, such as a run above max_run_usd, which can still be stopped."""
        for name in self.valid_environments():
            target = self.target(name)
            if found := [*target.environment.deploy_problems(), *serving.problems(target, self.root)]:
                yield from map(self._document(self.environment_file(name)).place, found)
            for read in self._experiments:
                if not read.problems and name in read.runs[0].experiment.environments:
                    found = [
                        *cost.problems(target, read.runs),
                        *serving.run_problems(Workload(target, read.runs[0])),
                    ]
                    yield from map(read.document.place, found)

    def _selected(self) -> list[str]:
        return [self.only] if self.only else list(self._files("environments"))

    def _files(self, folder: str) -> dict[str, list[Path]]:
        files: dict[str, list[Path]] = {}
        for path in sorted((self.root / folder).glob("[!.]*")):
            if path.suffix.lower() in SUFFIXES:
                files.setdefault(path.stem, []).append(path)
        return files

    def _shown(self, path: Path) -> str:
        return str(path.relative_to(self.root) if path.is_relative_to(self.root) else path)

    def _document(self, path: Path) -> Document:
        document = Document.read(path, self._shown(path))
        if all(path.with_suffix(suffix).exists() for suffix in SUFFIXES):
            document.problems.append(Problem("exists as .yaml and as .yml; keep one", file=document.file))
        return document

    def _read_environment(self, name: str) -> tuple[Environment | None, list[Problem]]:
        if name not in self._environments:
            try:
                self._environments[name] = self._validate_environment(name)
            except BadInput as error:
                self._environments[name] = None, error.problems
        return self._environments[name]

    def _validate_environment(self, name: str) -> tuple[Environment | None, list[Problem]]:
        files = self._files("environments")
        if name not in files:
            raise BadInput(f"there is no environment '{name}'; {suggest(name, files)}")
        document = self._document(files[name][0])
        environment, problems = validate(Environment, document.values)
        problems += unset_problems(Environment, document.unset)
        if environment:
            found = environment.problems(name)
            problems += [new for new in found if not any(overlap(new.key, old.key) for old in problems)]
        for other in files:
            if name.startswith(f"{other}-"):
                problems.append(Problem(f"`cdktf deploy '{other}-*'` would deploy this one too; rename one"))
        return environment, document.problems + [document.place(problem) for problem in problems]

    @cached_property
    def _experiments(self) -> list[_Experiment]:
        def deployed_to(experiment: Experiment) -> list[str]:
            return [name for name in self._selected() if name in experiment.environments]

        files = self._files("experiments")
        return [self._read_experiment(paths[0], (), deployed_to) for paths in files.values()]

    def _read_experiment(
        self, path: Path, overrides: Sequence[str], environments: Callable[[Experiment], list[str]]
    ) -> _Experiment:
        try:
            document = self._document(path)
        except BadInput as error:
            return _Experiment(Document(self._shown(path)), [], error.problems)
        for assignment in overrides:
            document.override(assignment)
        experiment, problems = validate(Experiment, document.values)
        problems += unset_problems(Experiment, document.unset)
        if not _EXPERIMENT_NAME.fullmatch(path.stem):
            problems.append(Problem("a name takes up to 128 letters, digits, '.', '_' and '-'; rename it"))
        read = _Experiment(document, [], document.problems + [document.place(p) for p in problems])
        if experiment:
            read.runs = [
                self._with_parents(run, path, read) for run in self._expand(path.stem, experiment, read)
            ]
            read.note([p for run in read.runs for p in self._run_problems(run, environments(experiment))])
            read.note(_repeats(read.runs) if not read.problems else ())
        return read

    def _expand(self, name: str, experiment: Experiment, read: _Experiment) -> list[Run]:
        read.note(sweep.problems(experiment.sweep))
        if read.problems or not experiment.sweep:
            return [Run(name, experiment, self.root)]
        runs = []
        for swept in sweep.combinations(experiment.sweep):
            values = with_value(read.document.values, ("sweep",), None)
            for key, value in swept.items():
                values = with_value(values, tuple(key.split(".")), value)
            variant, problems = validate(Experiment, values)
            reset = [tuple(key.split(".")) for key, value in swept.items() if value is None]
            problems += unset_problems(Experiment, reset)
            read.problems += [read.document.place(replace(p, key=f"sweep.{p.key}")) for p in problems]
            if variant and not problems:
                runs.append(Run(name, variant, self.root, swept))
        return runs

    def _with_parents(self, run: Run, path: Path, read: _Experiment) -> Run:
        """Links a run to the experiments that its `model`, its `rewards` and its `data` name."""

        def parents_of(keys: Mapping[str, str]) -> dict[str, Parent]:
            found = {location: self._parent(key, location, path, read) for location, key in keys.items()}
            return {location: parent for location, parent in found.items() if parent}

        return replace(
            run,
            parent=self._parent("model", run.experiment.model or "", path, read),
            reward_parents=parents_of(dict.fromkeys(run.experiment.reward_models, "rewards")),
            data_parents=parents_of(run.experiment.generated_data),
        )

    def _parent(self, key: str, location: str, path: Path, read: _Experiment) -> Parent | None:
        """Returns the experiment that the location names, if any, or notes why it can't be had."""
        if not (name := experiment_in(location)):
            return None
        files, chain = self._files("experiments"), [*self._children, path.resolve()]
        if name not in files:
            read.note([Problem(f"there is no experiment '{name}'; {suggest(name, files)}", key)])
            return None
        if (file := files[name][0].resolve()) in chain:
            cycle = " -> ".join(each.stem for each in [*chain[chain.index(file) :], file])
            fix = "start one of them from another model, or from run://NAME/HASH"
            read.note([Problem(f"makes a cycle, {cycle}; {fix}", key)])
            return None
        fix = "start one of them from run://NAME/HASH"
        too_long = Problem(f"makes a pipeline of over {LONGEST_PIPELINE} experiments in a row; {fix}", key)
        if len(chain) >= LONGEST_PIPELINE:
            read.note([too_long])
            return None
        if name not in self._parents:
            self._children.append(chain[-1])
            try:
                found = self._read_experiment(files[name][0], (), lambda _: [])
            finally:
                self._children.pop()
            self._parents[name] = found.problems or Parent(name, tuple(found.runs))
        if isinstance(parent := self._parents[name], Parent):
            if parent.depth < LONGEST_PIPELINE:
                return parent
            read.note([too_long])
            return None
        read.problems += [problem for problem in parent if problem not in read.problems]
        return None

    def _run_problems(self, run: Run, environments: list[str]) -> Iterator[Problem]:
        yield from run.experiment.problems()
        yield from inputs.problems(run.experiment, self.root)
        yield from parents.problems(run)
        yield from checks.standalone_problems(run)
        known = self._files("environments")
        for name in run.experiment.environments:
            if name not in known:
                yield Problem(f"there is no environment '{name}'; {suggest(name, known)}", "environments")
        for name in environments:
            environment, problems = self._read_environment(name)
            if environment and not any(overlap(problem.key, "pools") for problem in problems):
                check = checks.pool_problems if problems else checks.problems
                yield from check(Target(name, environment), run)


def _repeats(runs: list[Run]) -> Iterator[Problem]:
    for one, other in combinations(runs, 2):
        if one.hash == other.hash:
            cause = "the values are equal, or don't change the result"
            yield Problem(
                f"{one.swept_text} and {other.swept_text} are one run: {cause}; remove one", "sweep"
            )
            return
