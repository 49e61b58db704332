# `interrupted` is this run, cut off after step 3. `uninterrupted.json` has the losses of all six steps.
model: model
data: {train: rows.jsonl}
lora: {rank: 2}
train: {epochs: 2, global_batch_size: 2, learning_rate: 0.02, precision: fp32}
checkpoint: {every_steps: 3}
