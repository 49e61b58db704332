"""How the time and memory of preparing data grow with its size.

    python benchmarks/data_scale.py [ROWS ...]

Each size is prepared in a process of its own, then opened again from the cache, as a node's other ranks do.
Then it is stored in a run folder, and opened from there without the data, as by a restart.
Fails unless the time per row stays within 25% and the peak memory grows by less than half.
"""

import json
import multiprocessing
import resource
import sys
import tempfile
import time
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZES = (100_000, 1_000_000)


def measure(rows: int) -> tuple[float, ...]:
    """CPU seconds to prepare, to open again and to restart; peak MiB before and after preparing."""
    from trainer.chat.tokenizer import load_tokenizer
    from trainer.runs.folder import RunFolder
    from trainer.sources.locations import resolve_model
    from trainer.spec import Recipe
    from trainer.storage.base import DiskStorage
    from trainer.tokenize import TokenizedDataset, prepare

    def peak() -> float:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
            2**20 if sys.platform == "darwin" else 2**10
        )

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.jsonl")
        with path.open("w") as file:
            for n in range(rows):
                print(json.dumps({"question": f"What is {n} + 7?", "answer": f"It is {n + 7}."}), file=file)
        recipe = Recipe.model_validate({"model": MODEL, "data": {"train": str(path), "eval_fraction": 0.01}})
        tokenizer = load_tokenizer(recipe, resolve_model(MODEL))
        before, seconds = peak(), []
        for _ in range(2):
            start = time.process_time()
            data = prepare(recipe, tokenizer, Path(folder))
            kept = len(data.train)
            seconds.append(time.process_time() - start)
            assert abs(kept / rows - 0.99) < 0.005
        after = peak()

        from trainer.checkpoints.marked import RowStore  # which imports torch
        from trainer.train.choices import RunChoices

        store = RowStore(DiskStorage(RunFolder(Path(folder, "run"))), "rows", Path(folder, "cache"))
        store.put(data.folder, RunChoices(recipe=recipe, steps=1).to_json())
        path.unlink()
        start = time.process_time()
        assert TokenizedDataset.open(store.fetch()[0], recipe, tokenizer, None).train[kept - 1]
        return *seconds, time.process_time() - start, before, after


def main() -> None:
    sizes = sorted(int(size) for size in sys.argv[1:]) or SIZES
    print(
        "| Rows | CPU seconds | From the cache | Restart | Peak MiB | Before reading |\n" + "|---" * 6 + "|"
    )
    per_row, peaks = [], []
    for rows in sizes:
        with multiprocessing.get_context("spawn").Pool(1) as process:
            seconds, again, restart, before, peak = process.apply(measure, (rows,))
        print(
            f"| {rows:,} | {seconds:.1f} | {again:.2f} | {restart:.2f} | {peak:.0f} | {before:.0f} |",
            flush=True,
        )
        per_row.append(seconds / rows)
        peaks.append(peak)
    time_ratio, memory_ratio = per_row[-1] / per_row[0], peaks[-1] / peaks[0]
    print(f"\nTime per row: x{time_ratio:.2f}. Peak memory: x{memory_ratio:.2f}.")
    sys.exit(time_ratio > 1.25 or memory_ratio >= 1.5)


if __name__ == "__main__":
    main()
