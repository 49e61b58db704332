"""Builds the one pod that every workload kind wraps. It meets the `restricted` Pod Security level."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Literal

from stacks.config.target import HUB_CACHE, Target
from stacks.workloads import pinned_image
from stacks.workloads.cost import usd_per_hour
from stacks.workloads.mounted_source import LAUNCHER
from stacks.workloads.placement import ZONE_LABEL, Placement, light_placement
from stacks.workloads.volumes import SECRETS
from stacks.workloads.workload import Manifest, Workload
from trainer import variables
from trainer.launch.options import GRACE_SECONDS, SPOT_SECONDS, SSH_KEYS_VARIABLE, SSH_PORT, LauncherOptions
from trainer.runs.folder import run_path
from trainer.supervisor.objects import ROLE_LABEL

USER = 1000
PORT = 29500
SCRATCH = "/scratch"
SSH_KEYS = "/etc/tunestack/ssh"
DEADLINE_MARGIN_SECONDS = 30 * 60  # the kubelet's clock also runs while it pulls the image
AUTOPILOT_SPOT_SECONDS = 25  # the longest grace period that Autopilot allows a pod on Spot

Role = Literal["node", "mpi-launcher", "mpi-worker"]


def literal(text: str) -> str:
    """Escapes text for commands and variables, where Kubernetes expands $(NAME) and reads $$ as $."""
    return text.replace("$", "$$")


def env(values: Mapping[str, str]) -> list[Manifest]:
    # The server drops an empty value, so it isn't sent.
    return [{"name": name} | ({"value": literal(value)} if value else {}) for name, value in values.items()]


def from_field(name: str, path: str) -> Manifest:
    return {"name": name, "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": path}}}


def hardened(container: Manifest) -> Manifest:
    limits = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    return container | {"securityContext": container.get("securityContext", {}) | limits}


def restricted(container: Manifest, **spec: object) -> Manifest:
    """Returns the spec of a restricted pod with this one container."""
    return {
        "restartPolicy": "Never",
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": USER,
            "runAsGroup": USER,
            "fsGroup": USER,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        **{key: value for key, value in spec.items() if value not in (None, {}, [])},
        "containers": [hardened(container)],
    }


def template(
    workload: Workload, container: Manifest, place: Placement, volumes: Sequence[Manifest] = ()
) -> Manifest:
    """Returns a pod on the run's pool, with its storage, a scratch disk and shared memory."""
    storage, target = workload.storage, workload.target
    annotations, trains = dict(storage.annotations), place is workload.placement
    # On Autopilot this buys an extended run time, which Spot refuses. A launcher is never on Spot.
    if not target.environment.autopilot or not trains:
        annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"] = "false"
    spot = trains and "spot" in target.environment.pools[workload.pool].capacities
    grace = AUTOPILOT_SPOT_SECONDS if spot and target.environment.autopilot else GRACE_SECONDS
    mounts = [{"name": "scratch", "mountPath": SCRATCH}, {"name": "shm", "mountPath": "/dev/shm"}]
    mounts += [*storage.mounts, *container.get("volumeMounts", ())]
    spec = restricted(
        container | {"resources": place.resources, "volumeMounts": mounts},
        activeDeadlineSeconds=math.ceil(workload.compute.max_hours * 3600) + DEADLINE_MARGIN_SECONDS,
        terminationGracePeriodSeconds=grace,
        serviceAccountName=target.service_account,
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        nodeSelector=place.node_selector,
        affinity=_one_zone(workload) if trains else None,
        tolerations=place.tolerations,
        volumes=[
            {"name": "scratch", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": place.shm}},
            *storage.volumes,
            *volumes,
        ],
    )
    labels = workload.labels | ({} if trains else {ROLE_LABEL: "light"})
    metadata = {"labels": labels} | ({"annotations": annotations} if annotations else {})
    return {"metadata": metadata, "spec": spec}


def _one_zone(workload: Workload) -> Manifest | None:
    """Returns the affinity that keeps a run's nodes in one zone, since traffic between zones is billed."""
    target, pool = workload.target, workload.target.environment.pools[workload.pool]
    if workload.compute.nodes == 1 or len(pool.zones) == 1 or pool.needs_queue:  # which come in one zone
        return None
    trains = {
        "matchLabels": workload.labels,
        "matchExpressions": [{"key": ROLE_LABEL, "operator": "DoesNotExist"}],
    }
    term = {"labelSelector": trains, "topologyKey": ZONE_LABEL}
    if target.on_gke:
        return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    # Another cluster's nodes may have no zone, and then none would meet a requirement.
    preferred = [{"weight": 100, "podAffinityTerm": term}]
    return {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}


def run_variables(workload: Workload) -> dict[str, str]:
    storage = workload.storage
    return {
        variables.RUN: workload.run.id,
        variables.RECIPE: json.dumps(workload.run.experiment.recipe_keys(), sort_keys=True),
        variables.OUTPUT: storage.output,
        variables.PATHS: json.dumps(storage.paths, sort_keys=True),
        variables.SCRATCH: SCRATCH,
        **({variables.SECRETS: SECRETS} if workload.target.environment.secrets else {}),
        **({variables.PARENT: storage.parent.encode()} if storage.parent else {}),
        **({variables.ACCEPT_WORSE: "1"} if workload.run.experiment.accept_worse else {}),
    }


def notify_variables(target: Target) -> dict[str, str]:
    secret = target.environment.notify
    return {variables.NOTIFY: secret, variables.ENVIRONMENT: target.name} if secret else {}


def hardware_of(workload: Workload) -> str:
    machine, each = workload.node.machine, workload.gpus or f"{workload.placement.cpus:g} CPUs"
    return f"{workload.compute.nodes} x {machine.name if machine else workload.pool}, {each} on each"


def _trainer_variables(workload: Workload) -> dict[str, str]:
    target = workload.target
    digests = {location: found.digest for location, found in workload.run.inputs.items()}
    values = {variables.DIGESTS: json.dumps(digests, sort_keys=True)} if digests else {}
    if workload.run.swept:
        values[variables.SWEPT] = "1"
    if target.on_gke:
        name = variables.OUTPUT_URL if workload.compute.storage == "bucket" else variables.COPY_URL
        values[name] = f"gs://{target.bucket}/{run_path(workload.run.id)}"
        values[variables.HUB_CACHE_URL] = f"gs://{target.bucket}/{HUB_CACHE}"
        values[variables.HARDWARE] = hardware_of(workload)
    if "spot" in target.environment.pools[workload.pool].capacities:
        values[variables.NOTICE] = str(SPOT_SECONDS)
    return values


def pod(
    workload: Workload,
    via: str = "torchrun",
    role: Role = "node",
    *,
    master: str | None = None,
    default_image: str | None = None,
) -> Manifest:
    """Returns the pod that runs the launcher. `master` is node 0's address, if no operator gives it."""
    experiment, compute = workload.run.experiment, workload.compute
    options = LauncherOptions(
        via=via,
        nodes=compute.nodes,
        processes=workload.processes,
        max_hours=compute.max_hours,
        max_restarts=compute.max_restarts,
        attempt=compute.attempt,
        script=experiment.script,
        args=experiment.args,
        worker=role == "mpi-worker",
    )
    light = role == "mpi-launcher"
    place = light_placement(workload.target, workload.pool) if light else workload.placement
    values = run_variables(workload) | notify_variables(workload.target)
    values |= {variables.GPUS: str(0 if light else workload.gpus), variables.CPUS: f"{place.cpus:g}"}
    if experiment.uses_trainer:
        values |= _trainer_variables(workload)
    if (price := usd_per_hour(workload)) is not None:
        values[variables.USD_PER_HOUR] = str(round(price, 6))
    if master:
        values |= {"MASTER_ADDR": master, "MASTER_PORT": str(PORT)}
    if options.mpi:
        values[SSH_KEYS_VARIABLE] = SSH_KEYS
    if workload.kind == "mpijob" and workload.target.environment.supervisor.enabled:
        values[variables.SUPERVISED] = "1"
    foreign_image = workload.has_foreign_image
    own_image = None if foreign_image else workload.target.trainer_image(workload.node.device)
    container: Manifest = {
        "name": "node",  # the name that Kubeflow Trainer requires
        "image": own_image or experiment.image or default_image,
        "command": ["python3", LAUNCHER.mount] if foreign_image else pinned_image.command(workload, options),
        "args": [literal(argument) for argument in options.arguments()],
        "env": env(values | experiment.env_vars),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    if light:
        container["env"].append(from_field(variables.POD_IP, "status.podIP"))
    elif role == "node":
        container["env"].append(from_field(variables.NODE_NAME, "spec.nodeName"))
    if options.worker:
        container["readinessProbe"] = {"tcpSocket": {"port": SSH_PORT}, "periodSeconds": 2}
    if foreign_image:
        container["volumeMounts"] = [{"name": "launcher", "mountPath": LAUNCHER.mount}]
        return template(workload, container, place, [LAUNCHER.volume("launcher", workload.name)])
    return template(workload, container, place)
