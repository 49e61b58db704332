"""Builds the volume and the claim through which pods write to the Filestore share."""

from stacks.config.target import Target
from stacks.workloads.workload import Manifest, kubernetes_object

SHARE = "share"
SERVER = "NFS_SERVER"  # stands for the share's address, which Terraform looks up


def nfs_manifests(target: Target) -> list[Manifest]:
    """Returns the volume, its claim, and a Job that runs as root to make the share writable."""
    share = {"server": SERVER, "path": f"/{SHARE}"}
    # Kubernetes wants a size, but holds an NFS volume to none.
    size, common = {"storage": "1Ti"}, {"accessModes": ["ReadWriteMany"], "storageClassName": target.prefix}
    volume = {
        **common,
        "capacity": size,
        "persistentVolumeReclaimPolicy": "Retain",
        "mountOptions": ["hard", "nconnect=2"],
        "nfs": share,
    }
    claim = {**common, "resources": {"requests": size}, "volumeName": target.prefix}
    # A new share belongs to root, and fsGroup isn't applied to a ReadWriteMany volume.
    chown = {
        "name": "chown",
        "image": "busybox:1.37.0",
        "command": ["chown", "1000:1000", "/share"],
        "volumeMounts": [{"name": SHARE, "mountPath": "/share"}],
        "resources": {"requests": {"cpu": "50m", "memory": "64Mi"}, "limits": {"memory": "64Mi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"], "add": ["CHOWN"]},
        },
    }
    pod = {
        "restartPolicy": "OnFailure",
        "automountServiceAccountToken": False,
        "containers": [chown],
        "volumes": [{"name": SHARE, "nfs": share}],
    }
    beside_the_runs = {"name": target.claim, "namespace": target.namespace}
    return [
        kubernetes_object("v1", "PersistentVolume", target.prefix, spec=volume),
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": beside_the_runs, "spec": claim},
        kubernetes_object("batch/v1", "Job", "chown", spec={"template": {"spec": pod}}),
    ]
