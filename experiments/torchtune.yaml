# A TrainJob that runs torchtune's own LoRA recipe.
# environments: [dev]   # Uncomment to deploy it.
model: meta-llama/Llama-3.2-1B-Instruct
data: {train: hf://tatsu-lab/alpaca}
args: [lr_scheduler.num_warmup_steps=20]
compute: {pool: l4, runtime: torchtune, max_hours: 4}
