# An MPIJob: bf16 LoRA on four CPU nodes, started by Intel MPI, with the data and the run folder on NFS.
# environments: [dev]   # Uncomment to deploy it, once the data is on the share.
model: Qwen/Qwen2.5-1.5B-Instruct
data:
  train: nfs://data/alpaca.json
  eval_fraction: 0.02
train: {global_batch_size: 128, max_length: 256, learning_rate: 3e-4, precision: bf16}
compute: {pool: cpu, kind: mpijob, mpi: intel, nodes: 4, storage: nfs, max_hours: 12}
