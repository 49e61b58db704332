"""How the time and memory of preparing data go with its size, and with the number of cores. Needs Linux.

    python benchmarks/data_scale.py [ROWS ...]

Each size is prepared in a process of its own, then opened again from the cache, as a node's other ranks do.
Then it is stored in a run folder, and opened from there without the data, as by a restart.
The smallest is also prepared on one core. Fails unless all cores give the same rows 1.7 times as fast,
the time per row stays within 25%, and the peak memory grows by less than half.
"""

import gc
import json
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (100_000, 1_000_000)
COLUMNS = "Rows", "Cores", "Seconds", "CPU seconds", "Not in workers", "From the cache", "Restart"
COLUMNS += "Peak MiB", "Before reading"


class Measurement(NamedTuple):
    """The cost of preparing one size of data."""

    seconds: float
    cpu_seconds: float
    serial_seconds: float
    """Of those, the main process's, which more cores don't shorten."""
    cached_seconds: float
    restart_seconds: float
    peak_mib: float
    """Of the largest process. Workers share most of theirs with the main one."""
    before_mib: float
    fingerprint: str


def peak() -> float:
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    return max(resource.getrusage(each).ru_maxrss for each in whose) / 2**10


def measure(rows: int, cores: list[int]) -> Measurement:
    os.sched_setaffinity(0, cores)
    from trainer.chat.tokenizer import load_tokenizer
    from trainer.runs.folder import RunFolder
    from trainer.sources.locations import resolve_model
    from trainer.spec import Recipe
    from trainer.storage.base import DiskStorage
    from trainer.tokenize import TokenizedDataset, prepare

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            for n in range(rows):
                print(json.dumps({"question": f"What is {n} + 7?", "answer": f"It is {n + 7}."}), file=file)
        recipe = Recipe.model_validate({"model": MODEL, "data": {"train": str(path), "eval_fraction": 0.01}})
        tokenizer = load_tokenizer(recipe, resolve_model(MODEL))
        gc.freeze()  # as the trainer does
        before, started, times = peak(), time.monotonic(), os.times()
        data = prepare(recipe, tokenizer, Path(folder))
        kept, seconds = len(data.train), time.monotonic() - started
        spent = [now - earlier for now, earlier in zip(os.times()[:4], times[:4], strict=True)]
        start = time.process_time()
        assert len(prepare(recipe, tokenizer, Path(folder)).train) == kept
        assert abs(kept / rows - 0.99) < 0.005
        cached, after = time.process_time() - start, peak()

        from trainer.checkpoints.marked import RowStore  # which imports torch
        from trainer.train.choices import RunChoices

        store = RowStore(DiskStorage(RunFolder(Path(folder, "run"))), "rows", Path(folder, "cache"))
        store.put(data.folder, RunChoices(recipe=recipe, steps=1).to_json())
        path.unlink()
        start = time.process_time()
        assert TokenizedDataset.open(store.fetch()[0], recipe, tokenizer, None).train[kept - 1]
        restart = time.process_time() - start
    return Measurement(seconds, sum(spent), sum(spent[:2]), cached, restart, after, before, data.fingerprint)


def measure_and_show(rows: int, cores: list[int]) -> Measurement:
    with multiprocessing.get_context("spawn").Pool(1) as process:
        found = process.apply(measure, (rows, cores))
    formats = ".1f", ".1f", ".1f", ".2f", ".2f", ".0f", ".0f"
    print(f"| {rows:,} | {len(cores)} | {' | '.join(map(format, found, formats))} |", flush=True)
    return found


def main() -> None:
    sizes, cores = sorted(int(size) for size in sys.argv[1:]) or SIZES, sorted(os.sched_getaffinity(0))
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    alone = measure_and_show(sizes[0], cores[:1])
    found = [measure_and_show(rows, cores) for rows in sizes]
    assert found[0].fingerprint == alone.fingerprint
    speed_up, memory_ratio = alone.seconds / found[0].seconds, found[-1].peak_mib / found[0].peak_mib
    time_ratio = found[-1].cpu_seconds / sizes[-1] / (found[0].cpu_seconds / sizes[0])
    print(f"\n{len(cores)} cores against one: x{speed_up:.2f}.")
    if len(sizes) > 1:
        print(f"Time per row: x{time_ratio:.2f}. Peak memory: x{memory_ratio:.2f}.")
    sys.exit(speed_up < 1.7 or time_ratio > 1.25 or memory_ratio >= 1.5)


if __name__ == "__main__":
    main()
