# GKE Autopilot: Google manages the nodes, and a pool only says what its pods ask for.
project: acme-ml
region: us-central1
mode: autopilot
pools:
  a100: {gpu: a100-40gb, gpus_per_node: 4}
operators: []
secrets: [HF_TOKEN]
