"""Runs `eval.benchmarks` on the first rank, before training and on the model that was saved."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from trainer.distributed import interruption, ranks
from trainer.distributed.solo import on_first_at_length
from trainer.errors import BadInput, Problem
from trainer.model.plan import ExecutionPlan
from trainer.runs import schema
from trainer.runs.benchmarks import BENCHMARKS_JSON, Measurement
from trainer.runs.folder import RunFolder, Superseded, read_json
from trainer.runs.ranking import block
from trainer.sources.benchmarks import KEY, NO_ROOM_TO_GATHER, Benchmark, find_benchmarks
from trainer.sources.locations import local_path
from trainer.spec import Eval
from trainer.spec.inputs import digest_of, named_files

if TYPE_CHECKING:
    from trainer.inference.harness import LoadedBenchmark

PROGRESS_SECONDS = 60
Measurements = dict[str, Measurement]
Generating = Callable[[], AbstractContextManager[Any]]


class Benchmarker:
    """The callback that benchmarks the model in training. Every rank must make one, and call its methods."""

    def __init__(
        self, settings: Eval, plan: ExecutionPlan, tokenizer: Any, folder: RunFolder, resumes: bool
    ) -> None:
        """Raises BadInput for a benchmark that can't be run, and needs no weights for that."""
        self._plan, self._tokenizer, self._folder = plan, tokenizer, folder
        # Only the first rank has what follows.
        self._benchmarks: list[Benchmark] = []
        self._loaded: dict[str, LoadedBenchmark] = {}
        self._before: dict[str, Measurements] = {}
        self._record: dict[str, Any] = {}
        self._is_asked = bool(settings.benchmarks)
        if self._is_asked and not plan.gather_to_generate:
            raise BadInput(Problem(NO_ROOM_TO_GATHER, KEY))
        if self._is_asked:
            ranks.on_first(lambda: self._find(settings, resumes))

    def measure_untrained(self, generating: Generating, description: Mapping[str, Any]) -> None:
        """Runs those that no earlier start has run on these weights. `description` is run.json's content."""

        def measure(model: Any, meet: Callable[[], None]) -> None:
            for benchmark in self._benchmarks:
                if benchmark.name not in self._before:
                    with _refusing(benchmark):
                        measured = self._measure(benchmark, model, meet, "before training")
                    self._before[benchmark.name] = measured
                    self._record[benchmark.name] |= {"before": _as_json(measured)}
                    self._folder.write(BENCHMARKS_JSON, self._record)

        if self._is_asked and not ranks.on_first(lambda: self._recall(description)):
            with generating() as model:
                on_first_at_length(lambda meet: measure(model, meet))

    def measure_trained(self, generating: Generating) -> dict[str, Any]:
        """Returns the keys of result.json. One that fails is left out, so that it can't cost the model."""

        def measure(model: Any, meet: Callable[[], None]) -> dict[str, Any]:
            changes, errors = dict[str, Any](), {}
            for benchmark in self._benchmarks:
                try:
                    changes |= self._compare(benchmark, model, meet)
                except interruption.Interrupted:
                    raise
                except (Exception, SystemExit) as error:
                    errors[benchmark.name] = _in_words(error)
                    ranks.say(f"warning: {benchmark.name} failed, and the model is saved: {_in_words(error)}")
            self._folder.write(BENCHMARKS_JSON, self._record)
            return {"benchmarks": changes} | ({"benchmark_errors": errors} if errors else {})

        if not self._is_asked:
            return {}
        with generating() as model:
            return on_first_at_length(lambda meet: measure(model, meet))

    def _find(self, settings: Eval, resumes: bool) -> None:
        self._benchmarks = find_benchmarks(settings, local_path)
        for benchmark in self._benchmarks:
            if benchmark.folder or not resumes:  # No outage of the hub may keep a run from resuming.
                with _refusing(benchmark):
                    self._load(benchmark)

    def _load(self, benchmark: Benchmark) -> "LoadedBenchmark":
        from trainer.inference.harness import LoadedBenchmark

        if benchmark.name not in self._loaded:
            self._loaded[benchmark.name] = LoadedBenchmark(benchmark)
        return self._loaded[benchmark.name]

    def _recall(self, description: Mapping[str, Any]) -> bool:
        """Reads what earlier starts have measured, and returns whether that is all."""
        stored = read_json(self._folder.path / BENCHMARKS_JSON)
        for benchmark in self._benchmarks:
            name, folder = benchmark.name, benchmark.folder
            files = folder and digest_of(folder, named_files(folder, is_code=False))
            model = sorted(description["weights"].items()), description["precision"]
            parts = model, files, benchmark.limit, version("lm_eval")
            self._record[name] = {"fingerprint": hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}
            own, before = block(stored, name), block(block(stored, name), "before")
            is_current = own.get("fingerprint") == self._record[name]["fingerprint"]
            if is_current and before and not schema.misfit(before, {str: schema.MEASUREMENT}):
                with suppress(TypeError):  # A key is missing.
                    self._before[name] = {part: Measurement(**each) for part, each in before.items()}
                    self._record[name]["before"] = before
        return len(self._before) == len(self._benchmarks)

    def _compare(self, benchmark: Benchmark, model: Any, meet: Callable[[], None]) -> dict[str, Any]:
        before, after = self._before[benchmark.name], self._measure(benchmark, model, meet, "after training")
        self._record[benchmark.name]["after"] = _as_json(after)
        changes = {part: part in after and each.compared_with(after[part]) for part, each in before.items()}
        if not all(changes.values()):
            raise ValueError("its rows have changed since the starting model answered them")
        return changes

    def _measure(self, benchmark: Benchmark, model: Any, meet: Callable[[], None], when: str) -> Measurements:
        from trainer.inference.harness import HarnessModel

        ranks.say(f"running the benchmark {benchmark.name} {when}")
        shown = time.monotonic()

        def on_pass() -> None:
            nonlocal shown
            meet()
            if time.monotonic() - shown > PROGRESS_SECONDS:
                shown = time.monotonic()
                ranks.say(f"still running the benchmark {benchmark.name}")

        assert self._plan.sampling
        return self._load(benchmark).measure(
            HarnessModel(model, self._tokenizer, self._plan.sampling, on_pass)
        )


@contextmanager
def _refusing(benchmark: Benchmark) -> Iterator[None]:
    try:
        yield
    except (interruption.Interrupted, Superseded):
        raise
    except (Exception, SystemExit) as error:
        message = f"lm-eval can't run '{benchmark.name}': {_in_words(error)}; mend that, or remove it"
        raise BadInput(Problem(message, KEY)) from None


def _in_words(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"


def _as_json(measured: Measurements) -> dict[str, Any]:
    return {part: asdict(each) for part, each in measured.items()}
