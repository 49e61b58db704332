"""Takes a few steps of one side of the speed benchmark on fake tensors, in a process of its own."""

import json
import multiprocessing
import os
import random
import tempfile
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

from benchmarks.gpu.fake import H100_BYTES, Fake, pretend
from benchmarks.speed import inputs, ours, stock
from trainer.spec import Recipe

STEPS = 2  # the optimizer's state exists from the second on


class _Counted(BaseException):
    pass


class _Counts:
    """Stands where the speed benchmark takes turns, and keeps the last step's figures."""

    def __init__(self, fake):
        self.fake, self.steps, self.found = fake, 0, {}

    def wait(self):
        pass

    def begin_step(self):
        self.found.setdefault("loading", self.fake.peak)
        self.fake.waits, self.fake.peak = 0, self.fake.held

    def end_step(self, *_):
        self.steps += 1
        if self.steps == STEPS:
            self.found |= {"waits": self.fake.waits, "peak": self.fake.peak}
            raise _Counted


def count(side, config, rows, length, ranks=1, memory=H100_BYTES, **settings):
    """Returns a micro-batch's operations, a step's waits, the peak bytes of loading and of a step, and our
    forecast. `memory` is a device's, by which the layout is chosen.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "deepspeed", "trainer.train.run", "trainer.tasks.sft"])
    with ProcessPoolExecutor(1, context) as pool, tempfile.TemporaryDirectory() as folder:
        try:
            arguments = side, config, rows, length, ranks, memory, settings, Path(folder)
            return pool.submit(_count, *arguments).result()
        except BrokenExecutor:  # the trainer has exited
            raise RuntimeError(Path(folder, "log").read_text()) from None


def _count(side, config, rows, length, ranks, memory, settings, folder):
    from transformers import Trainer

    inputs.save_tokenizer(folder / "model")
    (folder / "model/config.json").write_text(json.dumps(config | {"bos_token_id": None, "eos_token_id": 1}))
    draw = random.Random(0)
    texts = (  # each with its end token
        {"text": " ".join(draw.choices(inputs.WORDS, k=length - 1))}
        for _ in range((STEPS + 1) * rows * ranks)
    )
    train = {
        "max_steps": STEPS + 1,
        "global_batch_size": rows * ranks,
        "max_length": length,
        "precision": "bf16",
    }
    data = {"train": inputs.write(folder / "rows.jsonl", texts)}
    recipe = Recipe(model=str(folder / "model"), data=data, **settings | {"train": train})
    if side in stock.SETTINGS:
        steps = inputs.steps_of(recipe, folder)
        (folder / "rows.json").write_text(json.dumps([row for step in steps for row in step]))
    fake, micro_batch = Fake(), Trainer.training_step
    counts = _Counts(fake)

    def counted(trainer, *arguments):
        before = fake.operations
        loss = micro_batch(trainer, *arguments)
        counts.found["operations"] = fake.operations - before
        return loss

    Trainer.training_step = counted
    pretend(fake, ranks, memory)
    with (folder / "log").open("w") as log:
        for stream in 1, 2:
            os.dup2(log.fileno(), stream)
    with fake, suppress(_Counted):
        (stock if side in stock.SETTINGS else ours).train(side, recipe.model_dump_json(), folder, counts)
    return counts.found
