"""A next-byte model, trained with data parallelism in MLX over MPI. Each rank takes its share of the text."""

import argparse
import json
import os
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
steps = parser.parse_args().steps

world = mx.distributed.init(strict=True, backend="mpi")
text = mx.array(list(Path(os.environ["TUNESTACK_DATA"]).read_bytes()[:4097]))
inputs, targets = (part[world.rank() :: world.size()] for part in (text[:-1], text[1:]))


def mean_loss(logits: mx.array) -> mx.array:
    return nn.losses.cross_entropy(logits[inputs], targets, reduction="mean")


def over_ranks(value: mx.array) -> mx.array:
    return mx.distributed.all_sum(value, stream=mx.cpu) / world.size()


logits, metrics = mx.zeros((256, 256)), []
for step in range(1, steps + 1):
    loss, gradient = mx.value_and_grad(mean_loss)(logits)
    logits = logits - 50 * over_ranks(gradient)
    mx.eval(logits)
    metrics.append({"step": step, "loss": over_ranks(loss).item(), "processes": world.size()})
print(f"rank {world.rank()}: loss {metrics[0]['loss']:.3f} -> {metrics[-1]['loss']:.3f}")

if world.rank() == 0:
    output = Path(os.environ["TUNESTACK_OUTPUT"])
    (output / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    mx.save(str(output / "logits.npy"), logits)
