"""Asks Google, the cluster and the hub, without changing anything, what would stop a deploy's runs."""
