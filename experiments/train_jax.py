"""A next-byte model, trained with data parallelism in JAX. Each node takes its share of the text."""

import argparse
import json
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=60)
steps = parser.parse_args().steps

rank, ranks = int(os.environ["JAX_PROCESS_ID"]), int(os.environ["JAX_NUM_PROCESSES"])
jax.distributed.initialize(os.environ["JAX_COORDINATOR_ADDRESS"], ranks, rank)

text = np.frombuffer(Path(os.environ["TUNESTACK_DATA"]).read_bytes(), np.uint8)
pairs = np.stack([text[:-1], text[1:]], axis=1)[:4096].astype(np.int32)
by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("rows",)), PartitionSpec("rows"))
batch = jax.make_array_from_process_local_data(by_rows, pairs[rank::ranks])


def mean_loss(logits: jax.Array, batch: jax.Array) -> jax.Array:
    return -jax.nn.log_softmax(logits)[batch[:, 0], batch[:, 1]].mean()


@jax.jit
def train_step(logits: jax.Array, batch: jax.Array) -> tuple[jax.Array, jax.Array]:
    loss, gradient = jax.value_and_grad(mean_loss)(logits, batch)
    return logits - 50 * gradient, loss


logits, metrics = jnp.zeros((256, 256)), []
for step in range(1, steps + 1):
    logits, loss = train_step(logits, batch)
    metrics.append({"step": step, "loss": float(loss), "processes": jax.process_count()})
print(f"rank {rank}: loss {metrics[0]['loss']:.3f} -> {metrics[-1]['loss']:.3f}")

if rank == 0:
    output = Path(os.environ["TUNESTACK_OUTPUT"])
    (output / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    np.save(output / "logits.npy", logits.addressable_data(0))
