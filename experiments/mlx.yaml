# Your own MLX program, on two nodes. Here: tunestack run mlx --python PYTHON_THAT_HAS_MLX
# environments: [dev]   # Uncomment to deploy it.
script: experiments/train_mlx.py
args: [--steps, 60]
data: {train: data/tickets.jsonl}
compute: {pool: l4, runtime: mlx, nodes: 2, processes_per_node: 1, max_hours: 1}
