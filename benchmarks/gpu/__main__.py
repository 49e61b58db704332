"""Runs the GPU's tests, benchmarks and profile, and prints the tables for docs/internals/gpu.md.

It downloads nothing.

python -m benchmarks.gpu [CASE ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path
from statistics import median

import torch

from benchmarks.speed import inputs, profile
from benchmarks.speed.case import Case

CASES = "short-lora-1", "long-lora-1", "short-qlora-1", "short-full-1"
GIB = 2**30
TESTS = "tests/trainer"


def start_tests():
    """Each test starts processes that take about a GiB of the GPU."""
    workers = min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[1] // (6 * GIB))
    files = [str(file) for file in Path(TESTS).rglob("test_*.py") if "mark.gpu" in file.read_text()]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", f"-n={workers}", *files]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=os.environ | {"OMP_NUM_THREADS": "2"}
    )


def speed_rows(case):
    for side, run in case.runs.items():
        ours, kernels = case.runs["tunestack"], run["profile"]["kernels"]
        apart = max(abs(own - other) for own, other in zip(ours["losses"], run["losses"], strict=True))
        yield (
            f"| {case.name} | {side} | {median(case.speeds(side)):,.0f} | {median(case.leads(side)):.2f} "
            f"| {case.share(side):.0%} | {run['peak'] / GIB:.1f} | {sum(calls for _, calls, _ in kernels):,} "
            f"| {run['profile']['waits']} | {apart:.3f} |"
        )
    yield from (f"| {case.name} | {side} | failed | | | | | | |" for side in case.failures)


def forecast_row(case):
    """Without CUDA's own memory, which torch doesn't count."""
    peak, parts = case.runs["tunestack"]["peak"], case.runs["tunestack"]["forecast"]
    forecast = sum(parts.values()) - parts["runtime"]
    return f"| {case.name} | {peak / GIB:.1f} | {forecast / GIB:.1f} | {forecast / peak - 1:+.1%} |"


def layers_for(name):
    """All 32 on a GPU of 80 GB, and a quarter of those if all weights are trained."""
    layers = min(32, torch.cuda.mem_get_info()[1] * 32 // (79 * GIB))
    return max(1, layers // 4) if "full" in name else layers


def report(names, folder):
    began, tests = time.monotonic(), start_tests()
    cases = [Case(name, folder, inputs.RANDOM, layers_for(name)) for name in names]  # they start up meanwhile
    outcome = tests.communicate()[0]
    print(outcome if tests.returncode else "", file=sys.stderr)
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "triton", "trl", "liger-kernel"))
    print(f"{torch.cuda.get_device_name()}, with {libraries}. The tests: {outcome.splitlines()[-1]}\n")
    print("| Case | Trainer | Tokens/s | Our lead | MFU | Peak, GiB | Launches | Waits | Losses apart |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for case in cases:
        case.run(apart=True)
        print(
            "\n".join(speed_rows(case) if "tunestack" in case.runs else [f"| {case.name} | failed |"]),
            flush=True,
        )
    if finished := [case for case in cases if "tunestack" in case.runs]:
        print(f"\nThe matrix rate was {median(finished[0].rates) / 1e12:.0f} TFLOPS.\n")
        print("| Case | Peak, GiB | Forecast, GiB | Error |\n|---|--:|--:|--:|")
        print("\n".join(map(forecast_row, finished)))
        print(f"\nOne step of {finished[0].name}:\n")
        print(profile.table(finished[0].runs["tunestack"]["profile"]["kernels"], most=16))
    print(f"\nThis took {(time.monotonic() - began) / 60:.1f} minutes.")
    return tests.returncode or any("tunestack" not in case.runs for case in cases)


if __name__ == "__main__":
    if not torch.cuda.is_available():
        sys.exit("error: this needs a GPU; benchmarks.gpu.operations and benchmarks.gpu.memory don't")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(report(sys.argv[1:] or CASES, Path(scratch)))
