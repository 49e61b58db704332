"""Our trainer and stock TRL, taking turns step by step on the same rows. See docs/internals/performance.md.

    python -m benchmarks.speed [CASE ...] [--data FILE] [--against SIDE ...]

A case is ROWS-METHOD-RANKS, such as short-lora-1 or long-full-2. Long rows have 2,048 tokens; 4k and 16k
are rows of 4,096 and 16,384.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch

from benchmarks.speed import inputs
from benchmarks.speed.case import GPU, Case
from benchmarks.speed.ours import WITHOUT
from benchmarks.speed.stock import SETTINGS

CASES = [case for case in inputs.CASES if GPU or "qlora" not in case]


def options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="default: those of short and long rows")
    parser.add_argument(
        "--data", help="short conversations, in any shape that tunestack reads; default: random"
    )
    parser.add_argument(
        "--model",
        default=inputs.RANDOM if GPU else inputs.SMOLLM,
        help=f"also {', '.join(inputs.RANDOM_MODELS)}",
    )
    parser.add_argument("--layers", type=int, help="of a random model; default: 32, and 8 for full")
    parser.add_argument(
        "--steps", type=int, help="the first is not timed; default: 8, or 4 of long rows; 10 on a GPU"
    )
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
    found.cases = found.cases or [
        case for case in CASES if int(case[-1]) <= most and case.startswith(("short", "long"))
    ]
    return found


if __name__ == "__main__":
    chosen, failed = options(), False
    with tempfile.TemporaryDirectory() as folder:
        for name in chosen.cases:
            case = Case(
                name, Path(folder), chosen.model, chosen.layers, chosen.steps, chosen.data, chosen.against
            )
            case.run(chosen.apart)
            print(case.table(), flush=True)
            failed |= bool(case.failures)
    sys.exit(failed)
