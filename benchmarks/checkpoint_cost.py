"""The share of a run that goes into saving on a slow boot disk, with and without room in host memory.

    python -m benchmarks.checkpoint_cost

It is a scale model of a large full fine-tune, in which two seconds stand for the default ten minutes.
The disk is throttled so that a checkpoint takes seven of those minutes. The shares are run.json's, and
include the saving of the model. Fails unless both runs with default settings stay under 5%.
"""

import os
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from statistics import mean

from tests.fixtures.families import family_tokenizer
from tests.fixtures.models import save_model
from tests.fixtures.training import chats, start, write_rows

SCALE = 2 / 600
DISK_SECONDS = 7 * 60 * SCALE  # for a checkpoint
# Whether host memory has room, the `checkpoint` block, and the seconds of training.
CASES = {
    "No room, every_minutes: 10": (False, {"every_minutes": 10 * SCALE}, 8),
    "Room, default": (True, {}, 40),
    "No room, default": (False, {}, 58),
}


class SlowFile:
    """A file whose writes take as long as a disk of this many bytes a second would."""

    def __init__(self, file, rate):
        self.file, self.rate, self.free_at = file, rate, time.monotonic()

    def write(self, content):
        self.free_at += self.file.write(content) / self.rate
        time.sleep(max(0, self.free_at - time.monotonic()))

    def __getattr__(self, name):
        return getattr(self.file, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()


def scale_down(has_room, rate, seconds):
    """Gives a rank the slow disk and the shorter times, and ends its training after so many seconds."""
    from trainer.checkpoints import host_memory
    from trainer.checkpoints.staging import StagingFolder
    from trainer.model import export
    from trainer.sizing import saving
    from trainer.train.loop import TrainingLoop

    def save_model(model, weights, folder, own=export._save_model):
        own(model, weights, folder)
        time.sleep(sum(file.stat().st_size for file in folder.iterdir()) / rate)

    def on_step_end(loop, args, state, control, own=TrainingLoop.on_step_end, **context):
        own(loop, args, state, control, **context)
        control.should_training_stop = loop.clock.seconds["training"] + loop.clock.seconds["saving"] > seconds

    on_disk = StagingFolder._on_disk
    StagingFolder._on_disk = lambda folder, name: SlowFile(on_disk(folder, name), rate)
    export._save_model, TrainingLoop.on_step_end = save_model, on_step_end
    saving.DEFAULT_MINUTES *= SCALE
    saving.BRIEF_SECONDS *= SCALE
    if not has_room:
        host_memory.room = lambda: 0


def main():
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    shares = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        model = save_model(folder / "model", family_tokenizer("qwen"), "llama", hidden_size=512)
        size = 3 * (model / "model.safetensors").stat().st_size
        recipe = {
            "model": str(model),
            "method": "full",
            "data": {"train": write_rows(folder / "rows.jsonl", chats(200))},
            "train": {"max_steps": 10**6, "precision": "fp32"},
        }
        print(f"A checkpoint of {size / 1e6:.0f} MB, on a disk of {size / DISK_SECONDS / 1e6:.0f} MB/s.\n")
        print("| Memory and interval | Saves | Mean pause, s | Training, s | Saving, s | Share | Load |")
        print("|---|--:|--:|--:|--:|--:|--:|")
        for number, (name, (has_room, checkpoint, seconds)) in enumerate(CASES.items()):
            fault = partial(scale_down, has_room, size / DISK_SECONDS, seconds)
            run = start(folder / str(number), recipe, fault=fault, checkpoint=checkpoint).succeeded()
            billed = run.json("run.json")["billed_seconds"]
            pauses = list(map(float, re.findall(r"training waited ([\d.]+) s", run.output)))
            share = billed["saving"] / (billed["training"] + billed["saving"])
            shares += [] if checkpoint else [share]
            print(
                f"| {name} | {len(pauses)} | {mean(pauses or [0]):.2f} | {billed['training']:.1f} "
                f"| {billed['saving']:.2f} | {share:.1%} | {os.getloadavg()[0]:.1f} |",
                flush=True,
            )
    sys.exit(max(shares) >= 0.05)


if __name__ == "__main__":
    main()
