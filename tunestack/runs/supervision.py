"""Checks that the supervisor is doing its work."""

import time

from stacks.cloud.kubernetes_api import CRON_JOBS, Cluster
from trainer.supervisor.objects import PODS, RUN_LABEL, awaited, node_of, timestamp

SILENCE_SECONDS = 300


def warning(cluster: Cluster) -> str | None:
    """Returns a warning if the supervisor hasn't run lately, though runs hold nodes or wait for it."""
    name = cluster.target.supervisor
    jobs = [job for job in cluster.listed(CRON_JOBS, "", needed=False) if job["metadata"]["name"] == name]
    if not jobs:
        return None
    checked = float(cluster.config_map(name).get("checked", 0))
    silent = time.time() - max(checked, timestamp(jobs[0]["metadata"]["creationTimestamp"]))
    if silent < SILENCE_SECONDS:
        return None
    if any(awaited(workload) for _, workload in cluster.run_workloads()):
        undone = "starts a run that waits for its parent"
    elif any(map(node_of, cluster.listed(PODS, RUN_LABEL))):
        undone = "ends a run that is stuck"
    else:
        return None
    return (
        f"the CronJob {name} hasn't run for {silent / 60:.0f} minutes, so nothing {undone}; "
        "check its pods, and that the nodes can pull supervisor.image"
    )
