"""Carries out `tunestack promote`: checks, compares and stores a model, and only then pins it."""

import math
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from stacks.cloud import buckets
from stacks.cloud.storage import open_storage
from stacks.config.document import Document
from stacks.config.environment import Environment
from stacks.config.promotion import GateDecision, Promotion, promotion_path
from stacks.config.target import Target
from stacks.config.validation import validate
from stacks.workloads.placement import room
from stacks.workloads.serving import checks
from stacks.workloads.serving.server import Server
from stacks.workloads.workload import Workload
from stacks.workspace import Workspace
from trainer import quiet
from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun, quiet_libraries
from trainer.local.staging import scratch_in
from trainer.runs.folder import RUNS, format_json
from trainer.spec.promoted import PromotedModel, digest_in
from trainer.storage.client import PATIENTLY
from tunestack.results.promote.comparison import Baseline, ComparisonOptions
from tunestack.results.promote.editing import with_keys
from tunestack.results.promote.source import candidate
from tunestack.results.promote.transfer import stored, stored_model


@dataclass(frozen=True)
class PromotionRequest:
    """What `tunestack promote` was asked to do."""

    root: Path
    run: str
    source: str | None
    environment: str
    name: str
    pool: str | None
    base: str | None
    compared_by: ComparisonOptions
    accept_worse: bool

    def carry_out(self) -> list[str]:
        """Returns the lines to show."""
        before = Workspace(self.root).target(self.environment)
        keys = self._entry_keys(before.environment)
        target = self._with(keys)
        _require_bucket(before)
        with scratch_in(self.root / RUNS) as scratch:
            run = candidate(self.root, self.run, self.source, self.base, scratch / "source")
            if not self.accept_worse:
                run.require_no_worse()
            quiet_libraries()
            quiet.no_progress_bars()
            from tunestack.results.promote.package import Packager

            on_gpu = bool(target.environment.node(target.environment.pool_of(self.name)).gpu)
            packager = Packager(run, scratch, on_gpu=on_gpu)
            self._fitting(before, keys, packager.draft)  # before the merge, which may take long
            package = packager.package()
            keys = {"model": package.model.pin} | self._fitting(before, keys, package.model)
            promotion, served = self._compared(target, run, package.model, scratch)
            with stored(target, package.model, package.files, scratch):
                self._pin(keys, promotion)
        return list(self._outcome(promotion, served))

    def _entry_keys(self, environment: Environment) -> dict[str, str]:
        is_new = self.name not in environment.serve
        if is_new and not self.pool and len(environment.pools) > 1:
            pools = ", ".join(environment.pools)
            raise BadInput(Problem(f"{self.environment} has several pools; choose from {pools}", "--pool"))
        return {"pool": self.pool or next(iter(environment.pools))} if is_new or self.pool else {}

    @property
    def _file(self) -> Path:
        return Workspace(self.root).environment_file(self.environment)

    def _edited(self, keys: dict[str, str]) -> bytes:
        shown = str(self._file.relative_to(self.root.resolve()))
        return with_keys(self._file.read_bytes(), shown, ("serve", self.name), keys)

    def _with(self, keys: dict[str, str]) -> Target:
        """Returns the environment as it would be with these keys in the name's entry."""
        environment, problems = validate(
            Environment, Document.parse(self._edited(keys), str(self._file)).values
        )
        if not environment or (problems := problems or list(environment.problems(self.environment))):
            raise BadInput(*problems)
        return Target(self.environment, environment)

    def _fitting(self, before: Target, keys: dict[str, str], model: PromotedModel) -> dict[str, str]:
        """Returns the entry's keys. A new entry gets as much of a node as the model needs."""
        target = self._with(keys)
        pool = target.environment.pool_of(self.name)
        gpus, sizes = target.environment.node(pool).gpus, [dict[str, str]()]
        if self.name not in before.environment.serve and not (gpus and target.environment.autopilot):
            sizes += [{"gpus": str(2**power)} for power in range(1, int(math.log2(gpus or 1)) + 1)]
            sizes += [] if gpus else [{"cpus": f"{room(target, pool).cpus:g}"}]
        for size in sizes:
            server = Server(self._with(keys | size), self.name, Promotion(model=model))
            if not (problems := list(checks.fit_problems(server))):
                if problems := [*checks.pool_problems(server.pool), *self._starved(server.target)]:
                    break
                return keys | size
        raise BadInput(*problems)

    def _starved(self, target: Target) -> Iterator[Problem]:
        """Yields the environment's experiments for which the servers would leave no room."""
        runs = []
        with suppress(BadInput):  # A faulty experiment is for `check` to report.
            runs = Workspace(self.root).runs(self.environment)
        for name, run in {run.name: run for run in runs}.items():
            found = checks.run_problems(Workload(target, run))
            yield from (replace(each, file=f"experiment {name}") for each in found)

    def _compared(
        self, target: Target, run: FinishedRun, model: PromotedModel, scratch: Path
    ) -> tuple[Promotion, list[str]]:
        """Compares with the pinned model and, if another one is serving, with that too.

        Also returns the digests of the models that have served.
        """
        earlier = Promotion(model=model)
        with suppress(BadInput):
            earlier = Promotion.read(self.root, self.environment, self.name, model.pin)
        pinned = target.environment.serve[self.name].model
        follows = earlier.follows if pinned == model.pin else pinned
        with open_storage(target) as storage:
            served, baselines = storage.served(self.name), []
            wanted = {digest_in(each): each for each in [*served[-1:], *filter(None, [follows])]}
            for digest in sorted(wanted.keys() - {model.digest}):
                found = stored_model(storage, digest)
                if found or "@" in wanted[digest]:  # The gate refuses for lack of any other's figures.
                    baselines.append(
                        Baseline(found.pin if found else wanted[digest], found, scratch / digest)
                    )
                    baselines[-1].fetch(storage, model)
        if self.compared_by and not baselines:
            message = f"{self.name} has no earlier model to compare with; omit them"
            raise BadInput(Problem(message, "--data, --score and --max-rows"))
        comparisons = {each.pin: each.compare(run, model, self.compared_by) for each in baselines}
        # Fewer or easier rows don't take back a fall that was found.
        falls = {pin: each for pin, each in earlier.comparisons.items() if each.outcome == "worse"}
        comparisons = earlier.comparisons | comparisons | falls
        return Promotion(follows=follows, comparisons=comparisons, model=model), served

    def _pin(self, keys: dict[str, str], promotion: Promotion) -> None:
        """Writes the record and then the environment's file, as that is now, or else neither."""
        record = self.root / promotion_path(self.environment, self.name, promotion.model.pin)
        content = format_json(promotion.model_dump(mode="json", exclude_defaults=True)).encode()
        edited, earlier = self._edited(keys), record.read_bytes() if record.is_file() else None
        with scratch_in(record.parent), ExitStack() as undo:
            undo.callback(
                lambda: record.unlink(missing_ok=True) if earlier is None else _replace(record, earlier)
            )
            _replace(record, content)
            _replace(self._file.resolve(), edited)
            undo.pop_all()

    def _outcome(self, promotion: Promotion, served: list[str]) -> Iterator[str]:
        workspace, pin = Workspace(self.root), promotion.model.pin
        server = Server(workspace.target(self.environment), self.name, promotion)
        decision = GateDecision.of(promotion, server.settings.accept, served)
        yield f"{pin} is pinned as {self.name} in {self.environment}."
        if refusal := decision.refusal(pin):
            yield f"A deploy will refuse it: {refusal}."
        elif decision.comparison:
            yield f"Against {decision.baseline}: {decision.comparison.outcome}."
        files = self._file.relative_to(workspace.root), promotion_path(self.environment, self.name, pin)
        yield f"Commit {files[0]} and {files[1]}; `tunestack plan --env {self.environment}` shows the review."


def _require_bucket(target: Target) -> None:
    if not target.on_gke:
        return
    with buckets.translate_errors(target.bucket):
        if not buckets.bucket(target.bucket).exists(**PATIENTLY):
            without = ", with `serve` taken out of its file" if target.environment.serve else ""
            fix = f"run `tunestack up --env {target.name}` first{without}"
            raise BadInput(f"{target.name} has no bucket to keep the model in yet; {fix}")


def _replace(file: Path, content: bytes) -> None:
    with scratch_in(file.parent) as scratch:
        (new := scratch / file.name).write_bytes(content)
        if file.exists():
            shutil.copymode(file, new)
        new.replace(file)
