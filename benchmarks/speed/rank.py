"""One rank of one side. It leaves its peak memory in the folder, and the first rank its steps."""

import json
import os
import sys
from pathlib import Path

from benchmarks.speed import ours, stock


def wait_for_turn():
    """Before each step, on the socket that is standard input."""
    os.write(0, b".")
    if not os.read(0, 1):
        os._exit(1)  # the benchmark has gone


if __name__ == "__main__":
    side, recipe, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    steps = (stock if side in stock.SETTINGS else ours).train(side, recipe, folder, wait_for_turn)

    import torch

    # Not ru_maxrss, which starts from the parent's size.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    on_gpu = torch.cuda.is_available()
    peak = torch.cuda.max_memory_allocated() if on_gpu else int(status["VmHWM"].split()[0]) * 1024
    rank = os.environ.get("RANK", "0")
    (folder / f"peak-{rank}").write_text(str(peak))
    if rank == "0":
        (folder / "steps.json").write_text(json.dumps(steps))
