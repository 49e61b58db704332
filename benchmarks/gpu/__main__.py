"""The GPU report, in stages of under eight minutes. It needs no network, and installs nothing.

    python -m benchmarks.gpu [STAGE ...] [--tiny]

Each line is printed as it comes, and is appended to $OUT/gpu-report.md if OUT is set.
"""

import argparse
import os
import signal
import sys
from pathlib import Path

from benchmarks.gpu.runner import Report, run_stage
from benchmarks.gpu.stages import STAGES, Sizes


def options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"default: {', '.join(STAGES)}")
    parser.add_argument("--tiny", action="store_true", help="rehearse on tiny models, which needs no GPU")
    found = parser.parse_args()
    if unknown := [stage for stage in found.stages if stage not in STAGES]:
        parser.error(f"no stage {unknown[0]}; choose from {', '.join(STAGES)}")
    return found


def main():
    chosen = options()
    sizes = Sizes.here(chosen.tiny)
    if not (sizes.gpu_bytes or chosen.tiny):
        sys.exit("error: this needs a GPU; to rehearse it on the CPU, add --tiny")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the job is ended too
    report = Report(Path(out, "gpu-report.md") if (out := os.environ.get("OUT")) else None)
    passed = [
        run_stage(stage, sizes.in_words, STAGES[stage](sizes), report) for stage in chosen.stages or STAGES
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
