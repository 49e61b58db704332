# A JobSet: Llama 3 8B with LoRA on 2 nodes of 2 L4s. The model is gated, so dev has the secret HF_TOKEN.
# environments: [dev]   # Uncomment to deploy it. Until then: tunestack render llama-jobset --env dev
model: meta-llama/Meta-Llama-3-8B-Instruct
data:
  train: hf://tatsu-lab/alpaca
  max_rows: 5000
  eval_fraction: 0.05
train: {epochs: 3, global_batch_size: 32, learning_rate: 1e-4, precision: bf16}
compute: {pool: l4, kind: jobset, nodes: 2, max_hours: 8}
