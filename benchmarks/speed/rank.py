"""One rank of one side. It leaves its peak memory in the folder, and the first rank its steps."""

import json
import os
import sys
from pathlib import Path

from benchmarks.speed import ours, stock
from benchmarks.speed.profile import summary


class Turns:
    """Takes the benchmark's orders from the socket that is standard input, and keeps each step's figures."""

    def __init__(self, folder, profiled_step):
        self.folder, self.profiled_step, self.profile, self.gpu_peak = folder, profiled_step, None, 0
        self.found = {"losses": [], "seconds": []}

    def wait(self):
        os.write(0, b".")
        if not os.read(0, 1):
            os._exit(1)  # the benchmark has gone

    def begin_step(self):
        import torch

        self.wait()
        if gpu := torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        if len(self.found["losses"]) + 1 == self.profiled_step:
            devices = torch.profiler.ProfilerActivity
            self.profile = torch.profiler.profile(activities=[devices.CUDA if gpu else devices.CPU])
            self.profile.start()

    def end_step(self, loss, seconds):
        import torch

        self.gpu_peak = max(self.gpu_peak, torch.cuda.max_memory_allocated())
        self.found["losses"].append(loss)
        self.found["seconds"].append(seconds)
        if self.profile:  # saving a model of this size would take longer than all the steps
            self.profile.stop()
            self.found["profile"] = summary(self.profile, torch.cuda.is_available())
            self.write()
            os._exit(0)

    def write(self):
        # Not ru_maxrss, which starts from the parent's size.
        status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
        peak = self.gpu_peak or int(status["VmHWM"].split()[0]) * 1024
        rank = os.environ.get("RANK", "0")
        (self.folder / f"peak-{rank}").write_text(str(peak))
        if rank == "0":
            (self.folder / "steps.json").write_text(json.dumps(self.found))


if __name__ == "__main__":
    side, recipe, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
    turns = Turns(folder, json.loads(recipe)["train"]["max_steps"] if sys.argv[4:] else None)
    (stock if side in stock.SETTINGS else ours).train(side, recipe, folder, turns)
    turns.write()
