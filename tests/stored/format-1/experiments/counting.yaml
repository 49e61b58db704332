# Each commit's folder has this run as that release finished it, and as it was after step 2.
model: model
data: {train: counting.jsonl, eval_fraction: 0.25}
lora: {rank: 2}
train: {precision: fp32}
checkpoint: {every_steps: 2}
