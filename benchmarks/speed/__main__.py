"""Our trainer and stock TRL in turn, on the same rows, model and batch. See docs/performance.md.

    python -m benchmarks.speed [CASE ...] [--data FILE] [--against SIDE ...]

A case is ROWS-METHOD-RANKS, such as short-lora-1 or long-full-2.
"""

import argparse
import itertools
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.speed import inputs, work
from benchmarks.speed.ours import WITHOUT
from benchmarks.speed.stock import SETTINGS, best_settings

GPU = torch.cuda.is_available()
CASES = ["-".join(case) for case in itertools.product(("short", "long"), ("lora", "full"), "12")]


def options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help="default: all that the machine has ranks for"
    )
    parser.add_argument(
        "--data", help="short conversations, in any shape that tunestack reads; default: random"
    )
    parser.add_argument("--model", default=inputs.RANDOM if GPU else inputs.SMOLLM)
    parser.add_argument("--layers", type=int, help=f"of {inputs.RANDOM}; default: 32, and 8 for full")
    parser.add_argument("--steps", type=int, default=12 if GPU else 4, help="the first is not timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--against", nargs="+", metavar="SIDE", choices=[*SETTINGS, *WITHOUT], help="%(choices)s"
    )
    found = parser.parse_args()
    if unknown := set(found.cases) - set(CASES):
        parser.error(f"no case {unknown.pop()}; choose from {', '.join(CASES)}")
    most = torch.cuda.device_count() if GPU else 2
    found.cases = found.cases or [case for case in CASES if int(case[-1]) <= most]
    return found


def measure(side, recipe, rows, ranks):
    """One run's losses, its steps' seconds, and the largest peak of a rank."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // ranks)),
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE") if ranks > 1 else (), str(ranks)),
    }
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as log:
        Path(scratch, "rows.json").write_text(json.dumps(rows))
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", "benchmarks.speed.rank", side, recipe.model_dump_json(), scratch],
                env=os.environ
                | shared
                | dict.fromkeys(("RANK", "LOCAL_RANK") if ranks > 1 else (), str(rank)),
                stdout=log,
                stderr=log,
            )
            for rank in range(ranks)
        ]
        if any([process.wait() for process in processes]):  # noqa: C419 (waits for all)
            log.seek(0)
            sys.exit(f"{side} failed:\n{log.read()}")
        peak = max(int(file.read_text()) for file in Path(scratch).glob("peak-*"))
        return json.loads(Path(scratch, "steps.json").read_text()) | {"peak": peak}


def compare(case, chosen, folder):
    kind, method, ranks = case.split("-")
    model = inputs.model_folder(chosen.model, chosen.layers or (8 if method == "full" else 32), folder)
    recipe = inputs.recipe_of(model, kind, method, chosen.steps, chosen.data, folder)
    steps = inputs.steps_of(recipe, folder)
    tokens = sum(len(row["input_ids"]) for step in steps[1:] for row in step)
    operations = sum(work.operations(recipe, step) for step in steps[1:])

    runs = {side: [] for side in ["tunestack", *(chosen.against or [best_settings(kind, method, GPU)])]}
    rates = []
    for _ in range(chosen.rounds):
        rates.append(work.matrix_rate(recipe.train.precision) * (int(ranks) if GPU else 1))
        for side, done in runs.items():
            done.append(measure(side, recipe, [row for step in steps for row in step], int(ranks)))

    rate = statistics.median(rates)
    print(
        f"\n{case}: {tokens:,} timed tokens, {recipe.train.precision}, matrix rate {rate / 1e9:,.0f} GFLOPS\n"
    )
    print("| Side | Tokens/s | Share of the matrix rate | Peak, GiB | Our lead, each round | Losses |")
    print("|---|--:|--:|--:|---|---|")
    times = {side: [sum(run["seconds"][1:]) for run in done] for side, done in runs.items()}
    for side, done in runs.items():
        seconds, peak = statistics.median(times[side]), statistics.median(run["peak"] for run in done)
        leads = [theirs / ours for theirs, ours in zip(times[side], times["tunestack"], strict=True)]
        print(
            f"| {side} | {tokens / seconds:,.0f} | {operations / seconds / rate:.0%} | {peak / 2**30:.2f} "
            f"| {statistics.median(leads):.2f} ({' '.join(f'{lead:.2f}' for lead in leads)}) "
            f"| {' '.join(f'{loss:.3f}' for loss in done[0]['losses'])} |",
            flush=True,
        )


if __name__ == "__main__":
    chosen = options()
    with tempfile.TemporaryDirectory() as folder:
        for case in chosen.cases:
            compare(case, chosen, Path(folder))
