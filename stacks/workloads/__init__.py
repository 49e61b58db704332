"""From an experiment to its manifests, as pure functions, and the stack that deploys them."""
