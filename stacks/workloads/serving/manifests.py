"""Builds a server's Kubernetes objects: a Deployment, its private Service, and who may call that."""

from stacks.config.target import ENVIRONMENT_LABEL
from stacks.workloads import pinned_image, volumes
from stacks.workloads.placement import placed_on
from stacks.workloads.pod import AUTOPILOT_SPOT_SECONDS, SCRATCH, env, from_field, hardened, restricted
from stacks.workloads.serving.engines import FINISH_SECONDS, MODEL, OWN_FILES, engine, needs_token, own_files
from stacks.workloads.serving.server import CHECK, PORT, Server
from stacks.workloads.workload import Manifest
from trainer import variables
from trainer.runs.replicas import server_path
from trainer.spec.promoted import promoted_path
from trainer.supervisor import objects

DRAIN_SECONDS = 15  # in which the Service's clients stop sending to a replica that is about to go
PRICE_KEY = "usd_per_hour"
PASSED = f"{SCRATCH}/passed"


def manifests(server: Server) -> list[Manifest]:
    own = {objects.SERVER_LABEL: server.name}

    def manifest(api_version: str, kind: str, name: str = server.name, **body: object) -> Manifest:
        metadata = {"name": name, "namespace": server.target.namespace, "labels": _labels(server)}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}

    namespaces = sorted({server.target.namespace, *server.settings.clients})
    clients = {
        "matchExpressions": [{"key": "kubernetes.io/metadata.name", "operator": "In", "values": namespaces}]
    }
    policy = {
        "podSelector": {"matchLabels": own},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"namespaceSelector": clients}], "ports": [{"port": PORT, "protocol": "TCP"}]}],
    }
    service = {"type": "ClusterIP", "selector": own, "ports": [{"name": "http", "port": PORT}]}
    budget = {
        "selector": {"matchLabels": own},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    rollout = {"maxSurge": 1, "maxUnavailable": 0} if server.surges else {"maxSurge": 0, "maxUnavailable": 1}
    spec = {
        "replicas": server.settings.replicas,
        "selector": {"matchLabels": own},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": rollout},
        "template": template(server),
    }
    deployment = manifest("apps/v1", "Deployment", spec=spec)
    deployment["metadata"]["annotations"] = {objects.PIN: server.model.pin}
    if not server.target.environment.autopilot:
        deployment["metadata"]["annotations"][objects.POOL_NODES] = str(server.pool.max_nodes)
    # In a file, since a change of the pod's own text would replace it.
    price = "" if server.node.usd_per_hour is None else f"{server.node.usd_per_hour:.6f}"
    return [
        manifest("networking.k8s.io/v1", "NetworkPolicy", spec=policy),
        manifest("v1", "ConfigMap", server.release, data={PRICE_KEY: price} | own_files(server)),
        manifest("v1", "Service", spec=service),
        manifest("policy/v1", "PodDisruptionBudget", spec=budget),
        deployment,
    ]


def template(server: Server) -> Manifest:
    """Returns a replica's pod. It is ready only while both containers are: the engine, and its check."""
    target, environment = server.target, server.target.environment
    place = placed_on(target, server.pool.name, server.resources, server.gpus)
    model, model_mount = volumes.read_only_folder(target, "model", promoted_path(server.model.pin), MODEL)
    storage, storage_mount = volumes.own_storage(target)
    shared = [{"name": "scratch", "mountPath": SCRATCH}, {"name": "own", "mountPath": OWN_FILES}, model_mount]
    hurried = environment.autopilot and server.on_spot

    answering = engine(server)
    answering["volumeMounts"] += [*shared, {"name": "shm", "mountPath": "/dev/shm"}]
    answering |= {
        "name": objects.ENGINE,
        "workingDir": SCRATCH,
        "ports": [{"name": "http", "containerPort": PORT}],
        "resources": place.resources,
        "readinessProbe": _health(periodSeconds=2, failureThreshold=10),
        # The supervisor ends a start that hangs. A liveness probe only takes over from this one.
        "startupProbe": _health(periodSeconds=2, failureThreshold=objects.SERVER_START_SECONDS // 2),
        "livenessProbe": _health(periodSeconds=20, failureThreshold=6),
        "lifecycle": {"preStop": {"sleep": {"seconds": DRAIN_SECONDS // 3 if hurried else DRAIN_SECONDS}}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    options = {
        "name": server.name,
        "pin": server.model.pin,
        "model": MODEL,
        "records": f"{storage_mount['mountPath']}/{server_path(server.name)}",
        "price": f"{OWN_FILES}/{PRICE_KEY}",
        "passed": PASSED,
        "port": PORT,
    }
    checking = {
        "name": objects.CHECK,
        "image": target.trainer_image(server.node.device),
        "command": pinned_image.module_command(target, "trainer.serve"),
        "args": [f"--{key}={value}" for key, value in options.items()],
        "env": [
            *env({"HOME": SCRATCH, "HF_HUB_OFFLINE": "1", "NVIDIA_VISIBLE_DEVICES": "void"}),
            from_field(variables.NODE_NAME, "spec.nodeName"),
        ],
        "resources": placed_on(target, server.pool.name, CHECK, 0).resources,
        "readinessProbe": {
            "exec": {"command": ["test", "-e", PASSED]},
            "periodSeconds": 2,
            "timeoutSeconds": 10,
        },
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [*shared, storage_mount],
    }
    spec = restricted(
        answering,
        restartPolicy="Always",
        terminationGracePeriodSeconds=AUTOPILOT_SPOT_SECONDS
        if hurried
        else DRAIN_SECONDS + FINISH_SECONDS + 15,
        serviceAccountName=target.server_account,
        automountServiceAccountToken=False,
        enableServiceLinks=False,
        nodeSelector=place.node_selector,
        tolerations=place.tolerations,
        volumes=[
            {"name": "scratch", "emptyDir": {}},
            {"name": "shm", "emptyDir": {"medium": "Memory", "sizeLimit": place.shm}},
            {"name": "own", "configMap": {"name": server.release}},
            *([model] if model else []),
            storage,
            *([volumes.server_secrets_volume(target)] if needs_token(server) else []),
        ],
    )
    spec["containers"].append(hardened(checking))
    if server.share < 1 and not environment.autopilot:  # or each would keep a node of its own up
        servers = {"matchExpressions": [{"key": objects.SERVER_LABEL, "operator": "Exists"}]}
        beside = {"labelSelector": servers, "topologyKey": "kubernetes.io/hostname"}
        preferred = [{"weight": 100, "podAffinityTerm": beside}]
        spec["affinity"] = {"podAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}}
    annotations = {
        objects.PIN: server.model.pin,
        objects.ATTEMPT: str(server.settings.attempt),
        objects.NODE_SHARE: str(server.share),
        **({} if server.model.is_chat else {objects.COMPLETES_TEXT: "true"}),
        "kubectl.kubernetes.io/default-container": objects.ENGINE,
        **(volumes.fuse_sidecar(target) if target.on_gke else {}),
        **({} if environment.autopilot else {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}),
    }
    return {"metadata": {"labels": _labels(server), "annotations": annotations}, "spec": spec}


def _labels(server: Server) -> dict[str, str]:
    return {objects.SERVER_LABEL: server.name, ENVIRONMENT_LABEL: server.target.name}


def _health(**timing: int) -> Manifest:
    return {"httpGet": {"path": "/health", "port": PORT}, "timeoutSeconds": 10, **timing}
