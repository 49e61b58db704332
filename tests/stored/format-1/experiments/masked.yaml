# 84e6d50 trained these rows' masked turns, and passed over their label. Its folder ends after step 2.
model: model
data: {train: masked.jsonl, eval_fraction: 0.25}
lora: {rank: 2}
train: {global_batch_size: 3, precision: fp32}
eval: {every_steps: 1}
checkpoint: {every_steps: 2}
