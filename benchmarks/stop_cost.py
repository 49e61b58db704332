"""What stopping and a slow bucket cost, with SmolLM2-135M and LoRA under `tunestack run`.

    python -m benchmarks.stop_cost

The store is the Cloud Storage emulator on loopback, with its bandwidth limited. The run has Spot's notice.
Fails unless training waits for less than 2% of the time, and every stop takes less than 15 seconds.
"""

import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.fixtures.flaky_bucket import flaky_bucket
from tests.fixtures.models import SMOLLM
from tests.fixtures.training import chats, write_rows
from tests.fixtures.workspace import Folder, read_lines
from trainer import variables
from trainer.launch.options import SPOT_SECONDS

SLOW, FAST = 2e6, 50e6  # bytes a second
SAVES = 3


class Attempt:
    def __init__(self, workspace: Folder, cloud: Any, bytes_per_second: float, ranks: int = 1) -> None:
        cloud.bytes_per_second = bytes_per_second
        self.setting = f"{bytes_per_second / 1e6:g} MB/s | {ranks}"
        environment = {"STORAGE_EMULATOR_HOST": cloud.url, variables.OUTPUT_URL: "gs://b/run"}
        environment[variables.NOTICE] = str(SPOT_SECONDS)
        layout = f"compute.processes_per_node={ranks}"
        self.process = workspace.start("run", "x", "--output", "run", "--set", layout, **environment)
        self.output = ""
        self.seen: dict[int, float] = {}
        """When each step was shown."""

    def follow(self, text: str, times: int) -> None:
        while self.output.count(text) < times:
            line = self.process.stderr.readline()
            assert line, self.output
            self.output += line
            if step := re.search(r"step (\d+)/", line):
                self.seen[int(step[1])] = time.monotonic()

    def stop(self, when: str) -> float:
        began = time.monotonic()
        self.process.terminate()
        rest = self.process.stderr.read()
        assert self.process.wait() == 75, rest
        seconds = time.monotonic() - began
        saved = "yes" if "saved checkpoint" in rest else "no"
        print(
            f"| {self.setting} | {when} | {seconds:.1f} s | {saved} | {os.getloadavg()[0]:.1f} |", flush=True
        )
        return seconds


def main() -> None:
    os.environ.update(NO_GCE_CHECK="true", GCE_METADATA_HOST="127.0.0.1:9")
    dice = random.Random(0)
    with tempfile.TemporaryDirectory() as temporary, flaky_bucket() as cloud:
        workspace = Folder.create(Path(temporary))
        write_rows(workspace.root / "data/rows.jsonl", chats(200))
        workspace.experiment(model=SMOLLM, train={"max_steps": 10_000}, checkpoint={"every_minutes": 1})
        print("| Store | Ranks | SIGTERM comes | To exit | Saved | Load |\n|---|---|---|---|---|---|")

        attempt = Attempt(workspace, cloud, SLOW)
        attempt.follow("saved checkpoint", SAVES)
        load = os.getloadavg()[1]
        stops = [attempt.stop("between saves")]
        first, last = min(attempt.seen), max(attempt.seen)
        steps = [line["seconds"] for line in read_lines(workspace.root / "run/metrics.jsonl")[first:last]]
        wall = attempt.seen[last] - attempt.seen[first]
        saves = re.findall(r"waited ([\d.]+) s, and the upload took ([\d.]+) s", attempt.output)
        waited, uploads = (sum(map(float, column)) for column in zip(*saves, strict=True))

        for ranks in 1, 1, 2:
            attempt = Attempt(workspace, cloud, FAST, ranks)
            attempt.follow("tokens/s", 1)
            time.sleep(dice.uniform(0, 5))
            stops.append(attempt.stop("in a step"))
        attempt = Attempt(workspace, cloud, FAST)
        attempt.follow("rows", 1)
        stops.append(attempt.stop("while the model loads"))
    print(
        f"\n{SAVES} saves at {SLOW / 1e6:g} MB/s in {wall:.0f} s, of which uploads ran for {uploads:.0f} s; "
        f"{len(steps)} steps; load {load:.1f}.\nTraining waited {waited:.2f} s ({waited / wall:.2%}). "
        f"All time outside the steps: {1 - sum(steps) / wall:.2%}."
    )
    sys.exit(waited / wall >= 0.02 or max(stops) >= SPOT_SECONDS)


if __name__ == "__main__":
    main()
