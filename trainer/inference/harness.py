"""Runs a benchmark with lm-eval on a model that is already loaded. Import it only once lm-eval is found."""

import copy
import hashlib
import logging
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from lm_eval.api import metrics
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED
from lm_eval.evaluator import evaluate
from lm_eval.models.huggingface import HFLM

from trainer.distributed import out_of_memory, ranks
from trainer.internals.lm_eval import hide_progress_bars
from trainer.runs.benchmarks import Measurement
from trainer.runs.schema import number
from trainer.sizing.memory import BENCHMARK_BATCH, SamplingSize
from trainer.sources.benchmarks import Benchmark

BYTES_PER_LOGIT = 12  # lm-eval keeps all of a batch's, their log-softmax, and the last batch's, in up to fp32
# The aggregations whose rows are log-likelihoods, alone or with the row's length.
OF_LIKELIHOODS = metrics.perplexity, metrics.weighted_perplexity, metrics.bits_per_byte
HARMLESS = "`pretrained` model kwarg is not of type", "Passed an already-initialized model"

logging.getLogger(HFLM.__module__).addFilter(lambda record: not str(record.msg).startswith(HARMLESS))


class BenchmarkError(Exception):
    """The reason that a benchmark can't give a figure to test, with the fix."""


@dataclass
class _Borrowed:
    """A model as lm-eval may use it. Given a module, it would tie weights that training has set apart."""

    model: Any
    on_pass: Callable[[], None]

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def device(self) -> torch.device:
        return ranks.device()

    def __call__(self, ids: torch.Tensor) -> Any:
        self.on_pass()
        return self.model(input_ids=ids, use_cache=False)

    def generate(self, **inputs: Any) -> Any:
        with self.model.get_input_embeddings().register_forward_pre_hook(lambda *_: self.on_pass()):
            return self.model.generate(**inputs, synced_gpus=False, disable_compile=True)


class HarnessModel(HFLM):  # type: ignore[misc]
    """lm-eval's model of transformers, with batches that are sized by memory and halved if it runs out."""

    def __init__(self, model: Any, tokenizer: Any, size: SamplingSize, on_pass: Callable[[], None]) -> None:
        """`on_pass` is called before each pass through the model."""
        # It turns the tokenizer's padding on.
        super().__init__(_Borrowed(model.eval(), on_pass), "causal", tokenizer=copy.deepcopy(tokenizer))
        self._size, self._rows = size, 1

    @property
    def batch_size(self) -> int:
        return self._rows

    def loglikelihood(self, requests: list[Any]) -> Any:
        return self._in_batches(super().loglikelihood, requests, self._rows_to_score(requests))

    def loglikelihood_rolling(self, requests: list[Any]) -> Any:
        return self._in_batches(super().loglikelihood_rolling, requests, self._rows_to_score(requests))

    def generate_until(self, requests: list[Any]) -> Any:
        new_tokens = max(each.args[1].get("max_gen_toks", self.max_gen_toks) for each in requests)
        rows = self._size.rows(self._longest(requests) + new_tokens, own=False)
        return self._in_batches(super().generate_until, requests, rows)

    def _longest(self, requests: list[Any]) -> int:
        texts = {"".join(part for part in each.args if isinstance(part, str)) for each in requests}
        return int(min(self.max_length, max(len(self.tok_encode(text)) for text in texts) + 1))

    def _rows_to_score(self, requests: list[Any]) -> int:
        length, size = self._longest(requests), self._size
        return size.room // (
            size.need(1, length, own=False) + length * size.shape.vocabulary * BYTES_PER_LOGIT
        )

    def _in_batches(self, run: Callable[[list[Any]], Any], requests: list[Any], rows: int) -> Any:
        """The longest requests come first, so little is lost by beginning again."""
        self._rows = max(1, min(rows, BENCHMARK_BATCH))
        while True:
            try:
                with out_of_memory.answering(self._rows):
                    return run(requests)
            except out_of_memory.TooManyPrompts as error:
                self._rows //= 2
                print(f"warning: {error}; going on with half as many", file=sys.stderr)


class LoadedBenchmark:
    """A benchmark with its data, which measures a model as lm-eval's command does by default."""

    def __init__(self, benchmark: Benchmark) -> None:
        self._limit = benchmark.limit
        hide_progress_bars()
        _seed()
        with chdir(benchmark.folder) if benchmark.folder else nullcontext(), _without_bytecode():
            self._loaded = benchmark.manager.load(benchmark.name)
        self._tasks, groups = self._loaded["tasks"], self._loaded["groups"]
        parts = [groups[benchmark.name]] if benchmark.name in groups else self._tasks.values()
        self._parts = [each for part in parts for each in _with_figures(part)]

    def measure(self, model: HarnessModel) -> dict[str, Measurement]:
        """Returns one for the benchmark, or for each of its parts if it has no figure as a whole."""
        _seed()
        for task in self._tasks.values():
            task.set_config("num_fewshot", task.get_config("num_fewshot") or 0)
            task.set_fewshot_seed(DEFAULT_OTHER_SEED)
        outcome = evaluate(model, self._loaded, limit=self._limit, bootstrap_iters=0)
        return {part.name: self._measurement(part, outcome) for part in self._parts}

    def _measurement(self, part: "_Part", outcome: dict[str, Any]) -> Measurement:
        stated = {key: each for key, each in outcome["results"][part.name].items() if "," in key}
        figures = {key: float(each) for key, each in stated.items() if isinstance(each, float | np.number)}
        figures = {key: each for key, each in figures.items() if number(each) is not None}
        if not (key := next((key for key in figures if key.partition(",")[0] == part.metric), None)):
            raise BenchmarkError(f"{part.name} has no finite {part.metric}")
        values, digest, higher_is_better = [], hashlib.sha256(), True
        for task in part.tasks:
            of_likelihoods = task.aggregation().get(part.metric) in OF_LIKELIHOODS
            higher_is_better = not of_likelihoods and task.higher_is_better().get(part.metric) is not False
            rows = outcome["samples"][task.task_name]
            rows = [row for row in rows if f"{part.metric},{row['filter']}" == key and part.metric in row]
            weight = (1 if higher_is_better or of_likelihoods else -1) / (
                1 if part.by_size else len(rows) or 1
            )
            values += [weight * float(np.ravel(row[part.metric])[0]) for row in rows]
            digest.update(repr([row["doc_hash"] for row in rows]).encode())
        if None in map(number, values):
            raise BenchmarkError(f"{part.name} has rows without a finite {part.metric}")
        return Measurement(figures, key, higher_is_better, self._limit, values, digest.hexdigest()[:16])


@dataclass(frozen=True)
class _Part:
    """A task or a group for which lm-eval gives figures, with the metric that is tested."""

    name: str
    tasks: list[Any]
    metric: str
    by_size: bool = True
    """Whether its rows count alike, and not its tasks."""


def _with_figures(part: Any) -> Iterator[_Part]:
    """The metric to test is the first that has a value for each row, which a corpus's BLEU or F1 hasn't."""
    is_group = hasattr(part, "get_all_tasks")
    if is_group and not part.has_aggregation:
        yield from (each for member in part for each in _with_figures(member))
        return
    name, tasks = (part.name, part.get_all_tasks()) if is_group else (part.task_name, [part])
    if is_group:
        by_size = {each.metric: each.weight_by_size for each in part.aggregate_metric_list}
    else:
        by_size = dict.fromkeys(part.aggregation(), True)
    for metric in by_size:
        used = {task.aggregation()[metric] for task in tasks if metric in task.aggregation()}
        if used and used <= {metrics.mean, *OF_LIKELIHOODS}:
            yield _Part(
                name, [task for task in tasks if metric in task.aggregation()], metric, by_size[metric]
            )
            return
    raise BenchmarkError(f"no metric of {name} is a mean over rows, so a drop can't be told from noise")


def _seed() -> None:
    """Training draws its own seeds at each step."""
    random.seed(DEFAULT_RANDOM_SEED)
    np.random.seed(DEFAULT_OTHER_SEED)
    torch.manual_seed(DEFAULT_OTHER_SEED)


@contextmanager
def _without_bytecode() -> Iterator[None]:
    """A cache beside a task's Python files would change the hash of its folder."""
    earlier, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        yield
    finally:
        sys.dont_write_bytecode = earlier
