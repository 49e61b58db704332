# A Job on Autopilot: Gemma 2B, fully fine-tuned on plain text with DeepSpeed ZeRO-3 on 4 A100s.
# environments: [autopilot]   # Uncomment to deploy it.
model: google/gemma-2b
method: full
data:
  train: hf://timdettmers/openassistant-guanaco
  eval_fraction: 0.05
train:
  epochs: 3
  global_batch_size: 32
  optimizer: adamw-8bit
  precision: bf16
  seed: 42
eval: {every_steps: 100}
checkpoint: {every_epochs: 1}
compute:
  pool: a100
  kind: job
  sharding: zero3
  attention: flash
  gradient_checkpointing: true
  max_hours: 4
