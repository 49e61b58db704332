"""Defines the pod through which a claim is read or written. It only waits; an exec starts `agent` in it."""

from stacks.config.environment import SYSTEM_POOL
from stacks.config.target import Target
from stacks.workloads.placement import GPU, POOL_LABEL, tolerations
from stacks.workloads.pod import restricted
from stacks.workloads.volumes import NFS
from stacks.workloads.workload import Manifest
from trainer.supervisor.objects import ROLE_LABEL

ROLE = "claim"
STOCK_IMAGE = "python:3.11-slim-bookworm"
DEADLINE_SECONDS = 2 * 3600
# It ends after a minute without any other process, so a command that is killed leaves nothing running.
_WAIT = """\
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
alone = 0
while alone < 60:
    time.sleep(1)
    alone = alone + 1 if sum(map(str.isdigit, os.listdir("/proc"))) == 1 else 0
"""


def claim_pod(target: Target, *, writable: bool = False) -> Manifest:
    mount: Manifest = {"name": "claim", "mountPath": NFS} | ({} if writable else {"readOnly": True})
    claim: Manifest = {"claimName": target.claim} | ({} if writable else {"readOnly": True})
    container = {
        "name": ROLE,
        "image": STOCK_IMAGE if target.on_gke else target.trainer_image("cpu"),
        "command": ["python3", "-c", _WAIT],
        "resources": {"requests": {"cpu": "10m", "memory": "64Mi"}, "limits": {"memory": "256Mi"}},
        "volumeMounts": [mount],
    }
    spec = restricted(
        container,
        activeDeadlineSeconds=DEADLINE_SECONDS,
        # With none, the pod would vanish under a kubelet that is still setting it up, which can crash that.
        terminationGracePeriodSeconds=5,
        serviceAccountName=target.service_account,
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        volumes=[{"name": "claim", "persistentVolumeClaim": claim}],
        **_nodes(target),
    )
    metadata = {
        "generateName": f"{target.prefix}-{ROLE}-",
        "namespace": target.namespace,
        "labels": {ROLE_LABEL: ROLE},
    }
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}


def _nodes(target: Target) -> Manifest:
    """Places the pod. Existing pools have the image, but are only preferred, so that no GPU node is added."""
    environment = target.environment
    if target.on_gke:
        return {} if environment.autopilot else {"nodeSelector": {POOL_LABEL: SYSTEM_POOL}}
    selectors = [pool.node_selector for pool in environment.pools.values() if pool.node_selector]
    terms = [
        [{"key": key, "operator": "In", "values": [value]} for key, value in selector.items()]
        for selector in selectors
    ]
    preferred = [{"weight": 100, "preference": {"matchExpressions": term}} for term in terms]
    affinity = {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    return {"tolerations": tolerations([GPU]), "affinity": affinity if terms else {}}
