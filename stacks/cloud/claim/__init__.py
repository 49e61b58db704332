"""Reaches an environment's volume claim from outside the cluster, through a short-lived pod."""
