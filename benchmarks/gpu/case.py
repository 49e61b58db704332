"""One case of the speed benchmark for the GPU report: each side's speed, our forecast's error, and a profile.

The model stays in the temporary folder, for the next case of the stage.
"""

import argparse
import sys
import tempfile
from pathlib import Path
from statistics import mean, median

from benchmarks.speed import inputs, profile
from benchmarks.speed.case import GPU, Case

GIB = 2**30
OURS = "tunestack"


def options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=inputs.CASES)
    parser.add_argument("--model", choices=inputs.RANDOM_MODELS, required=True)
    parser.add_argument("--layers", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True, help="the first two and the last aren't timed")
    return parser.parse_args(arguments)


def speed_row(case, side):
    if side in case.failures:
        return f"| {side} | failed | | | | | | |"
    run, lead, apart = case.runs[side], "", ""
    if ours := case.runs.get(OURS):
        lead = f"{median(case.leads(side)):.2f}"
        apart = (
            f"{max(abs(own - other) for own, other in zip(ours['losses'], run['losses'], strict=True)):.3f}"
        )
    launches = sum(calls for _, calls, _ in run["profile"]["kernels"])
    return (
        f"| {side} | {median(case.speeds(side)):,.0f} | {lead} | {case.share(side):.0%} "
        f"| {run['peak'] / GIB:.1f} | {launches:,} | {run['profile']['waits']} | {apart} |"
    )


def forecast_line(run):
    """On a GPU, torch doesn't count CUDA's own memory."""
    forecast = sum(run["forecast"].values()) - (run["forecast"]["runtime"] if GPU else 0)
    return f"The forecast of our peak was {forecast / GIB:.1f} GiB ({forecast / run['peak'] - 1:+.1%})."


def main():
    chosen = options()
    print(f"\n### {chosen.case}: {chosen.model} with {chosen.layers} layers\n")
    folder = Path(tempfile.gettempdir())
    case = Case(chosen.case, folder, chosen.model, chosen.layers, chosen.steps, profiled=True)
    print(f"In {case.recipe.train.precision}, with {mean(case.tokens):,.0f} tokens a step.\n")
    print("| Trainer | Tokens/s | Our lead | MFU | Peak, GiB | Launches | Waits | Losses apart |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for side in case.sides:
        case.run_together([side])
        print(speed_row(case, side.name), flush=True)
    if ours := case.runs.get(OURS):
        print(f"\nThe matrix rate was {median(case.rates) / 1e12:.3g} TFLOPS. {forecast_line(ours)}")
        print(f"One of our steps, with {ours['layout']}:\n")
        print(profile.table(ours["profile"]["kernels"], most=16))
    sys.exit(bool(case.failures))


if __name__ == "__main__":
    main()
