# GKE Standard. Set your own project; every pool scales from zero.
project: acme-ml
region: us-central1
# state_bucket: acme-ml-tfstate   # keep Terraform's state here, so that a team can share it
pools:
  l4: {gpu: l4, gpus_per_node: 2, max_nodes: 4, capacity: spot}
  a100: {gpu: a100-40gb, gpus_per_node: 4, max_nodes: 1}
  cpu: {machine: c3-standard-44, max_nodes: 8}
secrets: [HF_TOKEN]
nfs: {size_gb: 1024}   # Filestore is billed even when idle; remove this line if no run needs it
