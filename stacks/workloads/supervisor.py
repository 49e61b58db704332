"""Builds the supervisor's CronJob, with its program, its records and its rights in the runs' namespace."""

import json
from collections.abc import Sequence

from stacks.config.run import Run
from stacks.config.target import ENVIRONMENT_LABEL, Target
from stacks.workloads.mounted_source import SUPERVISOR
from stacks.workloads.placement import GPU, POOL_LABEL, tolerations
from stacks.workloads.pod import env, notify_variables, restricted
from stacks.workloads.volumes import SECRETS
from stacks.workloads.workload import Manifest, granted, kubernetes_object, release_name, rule
from trainer import variables
from trainer.supervisor import objects

ROLE = "supervisor"
# Except on Autopilot, the cluster autoscaler adds and keeps no node for a pod whose priority is below -10.
EXPENDABLE = -100


def manifests(target: Target, runs: Sequence[Run]) -> list[Manifest]:
    if not target.environment.supervisor.enabled:
        return []
    name = target.supervisor
    labels = {objects.ROLE_LABEL: ROLE, ENVIRONMENT_LABEL: target.name}

    # `stop` must outlast a raised attempt that a healthy run was spared.
    attempts = {
        release_name(run.id): n for run in runs if run.swept and (n := run.experiment.compute.attempt) > 1
    }
    account = {"kind": "ServiceAccount", "name": name, "namespace": target.namespace}
    job = {
        "backoffLimit": 0,
        "activeDeadlineSeconds": 300,
        "template": {"metadata": {"labels": labels}, "spec": _pod(target, runs)},
    }
    schedule = {
        "schedule": "* * * * *",
        "concurrencyPolicy": "Allow",  # or a pod of its own on a lost node would hold up all later ones
        "startingDeadlineSeconds": 60,
        "successfulJobsHistoryLimit": 1,
        "failedJobsHistoryLimit": 1,
        "jobTemplate": {"metadata": {"labels": labels}, "spec": job},
    }
    priority = kubernetes_object(
        "scheduling.k8s.io/v1", "PriorityClass", name, value=EXPENDABLE, preemptionPolicy="Never"
    )
    return [
        *([priority] if target.on_gke else []),
        kubernetes_object("v1", "ServiceAccount", name),
        *granted("Role", {"name": name}, _rules(target, runs), account),
        kubernetes_object("v1", "ConfigMap", name, data={"attempts": json.dumps(attempts)}),
        kubernetes_object("v1", "ConfigMap", f"{name}-program", data=SUPERVISOR.config_map_data()),
        kubernetes_object("batch/v1", "CronJob", name, spec=schedule),
    ]


def _rules(target: Target, runs: Sequence[Run]) -> list[Manifest]:
    operators = target.environment.operators
    kinds = [resource for operator, resource in objects.WORKLOADS.items() if operator in (None, *operators)]
    notes = rule(objects.CONFIG_MAPS, "get") | {"resourceNames": [target.ended_runs]}
    of_servers = [
        rule(objects.DEPLOYMENTS, "list"),
        rule(objects.DEPLOYMENTS, "update") | {"resourceNames": list(target.environment.serve)},
        rule(objects.REPLICA_SETS, "list", "patch"),
    ]
    return [
        rule(objects.CONFIG_MAPS, "get", "patch") | {"resourceNames": [target.supervisor]},
        *([notes] if any(run.parents for run in runs) else []),
        *(rule(resource, "list", "patch", "delete") for resource in (objects.PODS, *kinds)),
        rule(objects.EVENTS, "list"),
        *([rule((*objects.WORKLOADS["mpi"][:2], "mpijobs/status"), "patch")] if "mpi" in operators else []),
        *([rule(objects.KUEUE_WORKLOADS, "list", "patch", "delete")] if "kueue" in operators else []),
        *(of_servers if target.environment.serve else []),
    ]


def _affinity(target: Target, runs: Sequence[Run]) -> Manifest:
    """Makes the pod wait for a run's node on Autopilot without operators, which has none while idle.

    Not so beside a server, or a run that may need it while it has no node: a child, or one on several nodes,
    which may have given them back.
    """
    needed = target.environment.serve or any(run.parents or run.experiment.compute.nodes > 1 for run in runs)
    if not target.environment.autopilot or target.environment.operators or needed:
        return {}
    of_a_run = {"matchExpressions": [{"key": objects.RUN_LABEL, "operator": "Exists"}]}
    term = {"labelSelector": of_a_run, "topologyKey": "topology.kubernetes.io/region"}
    return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def _pod(target: Target, runs: Sequence[Run]) -> Manifest:
    environment = target.environment
    # Asking for nothing, it fits beside runs that fill their nodes. Autopilot has a least request.
    requests = {"cpu": "50m", "memory": "64Mi"} if environment.autopilot else {"cpu": "0", "memory": "0"}
    container: Manifest = {
        "name": ROLE,
        "image": environment.supervisor.image,
        "command": ["python3", SUPERVISOR.mount, target.supervisor, *environment.operators],
        "resources": {"requests": requests, "limits": {"memory": "512Mi"}},
        "volumeMounts": [{"name": "program", "mountPath": SUPERVISOR.mount}],
    }
    volumes = [SUPERVISOR.volume("program", f"{target.supervisor}-program")]
    # It gets this one secret, in ways that let it start without it.
    if (name := environment.notify) and target.on_gke:
        version = f"projects/{target.project}/secrets/{target.secret_id(name)}/versions/latest"
        container["env"] = env(notify_variables(target) | {variables.NOTIFY_VERSION: version})
    elif name:
        container["env"] = env(notify_variables(target) | {variables.SECRETS: SECRETS})
        container["volumeMounts"].append({"name": "secrets", "mountPath": SECRETS, "readOnly": True})
        secret = {"secretName": target.secrets, "items": [{"key": name, "path": name}], "optional": True}
        volumes.append({"name": "secrets", "secret": secret})
    return restricted(
        container,
        serviceAccountName=target.supervisor,
        priorityClassName=target.supervisor if target.on_gke else None,
        affinity=_affinity(target, runs),
        enableServiceLinks=False,
        terminationGracePeriodSeconds=1,
        # GKE has its system nodes. Another cluster may have none but the pools'.
        tolerations=tolerations(() if target.on_gke else (GPU, POOL_LABEL)),
        volumes=volumes,
    )
