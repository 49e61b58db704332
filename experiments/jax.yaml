# Your own JAX program, on two nodes. Here: tunestack run jax --python PYTHON_THAT_HAS_JAX
# environments: [dev]   # Uncomment to deploy it.
script: experiments/train_jax.py
args: [--steps, 60]
data: {train: data/tickets.jsonl}
compute: {pool: l4, runtime: jax, nodes: 2, max_hours: 1}
