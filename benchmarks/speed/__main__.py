"""Our trainer and stock TRL, taking turns step by step on the same rows. See docs/performance.md.

    python -m benchmarks.speed [CASE ...] [--data FILE] [--against SIDE ...]

A case is ROWS-METHOD-RANKS, such as short-lora-1 or long-full-2.
"""

import argparse
import itertools
import tempfile
from pathlib import Path
from statistics import mean, median

import torch

from benchmarks.speed import inputs, work
from benchmarks.speed.ours import WITHOUT
from benchmarks.speed.side import Side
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
    parser.add_argument("--steps", type=int, help="the first is not timed; default: 8, and 4 of long rows")
    parser.add_argument(
        "--against", nargs="+", metavar="SIDE", choices=[*SETTINGS, *WITHOUT], help="%(choices)s"
    )
    parser.add_argument(
        "--apart", action="store_true", default=GPU, help="one side at a time, to save memory"
    )
    found = parser.parse_args()
    if unknown := set(found.cases) - set(CASES):
        parser.error(f"no case {unknown.pop()}; choose from {', '.join(CASES)}")
    most = torch.cuda.device_count() if GPU else 2
    found.cases = found.cases or [case for case in CASES if int(case[-1]) <= most]
    return found


def compare(case, chosen, folder):
    kind, method, ranks = case.split("-")
    model = inputs.model_folder(chosen.model, chosen.layers or (8 if method == "full" else 32), folder)
    count = chosen.steps or (8 if kind == "short" else 4)
    recipe = inputs.recipe_of(model, kind, method, count, chosen.data, folder)
    steps = inputs.steps_of(recipe, folder)
    rows, rates = [row for step in steps for row in step], []

    def start(name):
        return Side(name, recipe, rows, int(ranks), Path(tempfile.mkdtemp(dir=folder)))

    names = ["tunestack", *(chosen.against or [best_settings(kind, method, GPU)])]
    runs = {}
    for together in [[name] for name in names] if chosen.apart else [names]:
        sides = [start(name) for name in together]
        for side in sides:
            side.wait()
        for _ in steps:
            rates.append(work.matrix_rate(recipe.train.precision) * (int(ranks) if GPU else 1))
            for side in sides:
                side.step()
        runs |= {side.name: side.result() for side in sides}

    rate = median(rates)
    tokens = [sum(len(row["input_ids"]) for row in step) for step in steps]
    operations = [work.operations(recipe, step) for step in steps]
    print(
        f"\n{case}: {recipe.train.precision}, {mean(tokens):,.0f} tokens a step, {rate / 1e9:,.0f} GFLOPS\n"
    )
    print("| Side | Tokens/s | Share of the matrix rate | Peak, GiB | Our lead (least to most) | Losses |")
    print("|---|--:|--:|--:|---|---|")
    for name, run in runs.items():
        speeds, flops, leads = (
            [above / below for above, below in zip(*pair, strict=True)][1:]
            for pair in [
                (tokens, run["seconds"]),
                (operations, run["seconds"]),
                (run["seconds"], runs["tunestack"]["seconds"]),
            ]
        )
        print(
            f"| {name} | {median(speeds):,.0f} | {median(flops) / rate:.0%} | {run['peak'] / 2**30:.2f} "
            f"| {median(leads):.2f} ({min(leads):.2f} to {max(leads):.2f}) "
            f"| {' '.join(f'{loss:.3f}' for loss in run['losses'])} |",
            flush=True,
        )


if __name__ == "__main__":
    chosen = options()
    with tempfile.TemporaryDirectory() as folder:
        for case in chosen.cases:
            compare(case, chosen, Path(folder))
