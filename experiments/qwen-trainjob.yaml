# A Kubeflow TrainJob: our trainer on the torch runtime, on 2 nodes of 2 L4s.
# environments: [dev]   # Uncomment to deploy it.
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: data/tickets.jsonl
  eval: data/tickets-held-out.jsonl
train: {epochs: 3, global_batch_size: 8}
compute: {pool: l4, kind: trainjob, nodes: 2, max_hours: 1}
