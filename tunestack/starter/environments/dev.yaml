# yaml-language-server: $schema=../schemas/environment.json
project: your-project-id
region: us-central1
# state_bucket: your-project-id-tfstate   # Terraform's state. A team, and the workflows, need it.
pools:   # They scale from zero.
  l4: {gpu: l4, gpus_per_node: 1, max_nodes: 2, capacity: spot}
max_run_usd: 100   # An experiment that could cost more is refused.
# secrets: [HF_TOKEN]   # for gated models
