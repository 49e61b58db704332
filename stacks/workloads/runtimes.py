"""Lists Kubeflow Trainer's runtimes, and builds both the cluster's shared ones and each run's own."""

from dataclasses import dataclass
from typing import Final, Literal

from stacks.config.target import HUB_TOKEN, Target
from stacks.workloads import volumes
from stacks.workloads.placement import GPU, POOL_LABEL, tolerations
from stacks.workloads.pod import env, restricted
from stacks.workloads.workload import Manifest
from trainer.launch.options import SSH_PORT

API_VERSION = "trainer.kubeflow.org/v1alpha1"
FRAMEWORK_LABEL = "trainer.kubeflow.org/framework"
STEP_LABEL = "trainer.kubeflow.org/trainjob-ancestor-step"
# Other people's TrainJobs may use the shared runtimes, so those go only with Trainer itself.
KEPT_BY_HELM = {"helm.sh/resource-policy": "keep"}
WORKSPACE = "/workspace"  # the initializers write dataset/ and model/ here
WORKSPACE_MOUNT = {"name": "initializer", "mountPath": WORKSPACE}
NO_USER = {"HOME": "/tmp", "USER": "trainer"}  # for images whose only user is root
DEFAULT_DATASET = "hf://tatsu-lab/alpaca"


def _kubeflow_image(name: str) -> str:
    return f"ghcr.io/kubeflow/trainer/{name}:v2.3.0"


@dataclass(frozen=True)
class Runtime:
    """One of Kubeflow Trainer's runtimes: a framework, with its image and how its nodes start."""

    name: str
    framework: str
    policy: Literal["torch", "jax", "mpi"]
    image: str
    # For torchtune: the model, its family and size in torchtune's configs, and its tokenizer's files.
    model: str = ""
    config: str = ""
    tokenizer: tuple[tuple[str, str], ...] = ()

    def tune_command(self, output: str) -> list[str]:
        """Returns the command's paths. The operator adds a recipe and a config that suit the TrainJob."""
        return [
            *("tune", "run", "full_finetune_distributed", "--config", f"{self.config}_full"),
            f"output_dir={output}",
            f"checkpointer.checkpoint_dir={WORKSPACE}/model",
            *(f"tokenizer.{key}={WORKSPACE}/model/{file}" for key, file in self.tokenizer),
        ]


_TUNE: Final = ("torchtune", "torch", _kubeflow_image("torchtune-trainer"))
_LLAMA = (("path", "original/tokenizer.model"),)
_QWEN = (("path", "vocab.json"), ("merges_file", "merges.txt"))

RUNTIMES = (
    Runtime("torch-distributed", "torch", "torch", "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime"),
    Runtime("deepspeed-distributed", "deepspeed", "mpi", _kubeflow_image("deepspeed-runtime")),
    Runtime("jax-distributed", "jax", "jax", "nvcr.io/nvidia/jax:25.10-py3"),
    Runtime("mlx-distributed", "mlx", "mpi", _kubeflow_image("mlx-runtime")),
    Runtime("torchtune-llama3.2-1b", *_TUNE, "meta-llama/Llama-3.2-1B-Instruct", "llama3_2/1B", _LLAMA),
    Runtime("torchtune-llama3.2-3b", *_TUNE, "meta-llama/Llama-3.2-3B-Instruct", "llama3_2/3B", _LLAMA),
    Runtime("torchtune-qwen2.5-1.5b", *_TUNE, "Qwen/Qwen2.5-1.5B-Instruct", "qwen2_5/1.5B", _QWEN),
)


def find(framework: str, model: str | None) -> Runtime | None:
    return next((r for r in RUNTIMES if r.framework == framework and r.model in ("", model)), None)


def as_step(job: Manifest, step: str) -> Manifest:
    """Marks a replicated job as the trainer, or as an initializer."""
    return job | {"template": {"metadata": {"labels": {STEP_LABEL: step}}, **job["template"]}}


def after(job: Manifest, earlier: list[Manifest], status: str) -> Manifest:
    return job | {"dependsOn": [{"name": other["name"], "status": status} for other in earlier]}


def mpi_jobs(workers: Manifest, launcher: Manifest) -> list[Manifest]:
    return [workers, after(as_step(launcher, "trainer"), [workers], "Ready")]


def initializer(target: Target, what: str, uri: str) -> Manifest:
    """Returns the container that downloads the `dataset` or `model`, with the hub token as a variable."""
    script, mounts = f"exec python -m pkg.initializers.{what}", [WORKSPACE_MOUNT]
    if HUB_TOKEN in target.environment.secrets:
        script = f'export ACCESS_TOKEN="`cat {volumes.SECRETS}/{HUB_TOKEN}`"; {script}'
        mounts.append({"name": "secrets", "mountPath": volumes.SECRETS})
    return {
        "name": f"{what}-initializer",
        "image": _kubeflow_image(f"{what}-initializer"),
        "command": ["sh", "-c", script],
        "env": env({"STORAGE_URI": uri} | NO_USER),
        "volumeMounts": mounts,
    }


def spec(runtime: Runtime, jobset: Manifest, *, keys: str, launcher_trains: bool) -> Manifest:
    """Returns a runtime around a JobSet's spec. `keys` is where MPI's SSH keys are mounted."""
    policy: Manifest = {}
    if runtime.policy == "mpi":
        policy = {
            "mpiImplementation": "OpenMPI",
            "numProcPerNode": 1,
            "runLauncherAsNode": launcher_trains,
            "sshAuthMountPath": keys,
        }
        # The workers' sshd never exits, so the launcher's end is the run's.
        jobset = jobset | {"successPolicy": {"operator": "All", "targetReplicatedJobs": ["launcher"]}}
    return {"mlPolicy": {"numNodes": 1, runtime.policy: policy}, "template": {"spec": jobset}}


def cluster_runtimes(target: Target) -> list[Manifest]:
    """Returns the shared runtimes, for TrainJobs that are written by hand or with Kubeflow's SDK."""
    if "kubeflow-trainer" not in target.environment.operators_to_install:
        return []
    return [
        {
            "apiVersion": API_VERSION,
            "kind": "ClusterTrainingRuntime",
            "metadata": {
                "name": runtime.name,
                "labels": {FRAMEWORK_LABEL: runtime.framework},
                "annotations": KEPT_BY_HELM,
            },
            "spec": spec(
                runtime, _plain_jobset(target, runtime), keys="/home/mpiuser/.ssh", launcher_trains=True
            ),
        }
        for runtime in RUNTIMES
    ]


def _plain_jobset(target: Target, runtime: Runtime) -> Manifest:
    def job(name: str, container: Manifest) -> Manifest:
        mounts = [{"name": "shm", "mountPath": "/dev/shm"}, *container.get("volumeMounts", ())]
        secrets = [volumes.secrets_volume(target) for mount in mounts if mount["name"] == "secrets"]
        pod = restricted(
            container | {"volumeMounts": mounts},
            serviceAccountName=target.service_account,
            tolerations=tolerations([POOL_LABEL]),
            volumes=[{"name": "shm", "emptyDir": {"medium": "Memory"}}, *secrets],
        )
        return {"name": name, "replicas": 1, "template": {"spec": {"template": {"spec": pod}}}}

    node: Manifest = {"name": "node", "image": runtime.image}
    if runtime.policy == "mpi":
        sshd = {
            "command": ["/usr/sbin/sshd", "-De", "-f", "/home/mpiuser/.sshd_config"],
            "readinessProbe": {"tcpSocket": {"port": SSH_PORT}},
        }
        jobs = mpi_jobs(job("node", node | sshd), job("launcher", node))
        return {"network": {"publishNotReadyAddresses": True}, "replicatedJobs": jobs}
    node["env"] = env(NO_USER)
    if not runtime.model:
        return {"replicatedJobs": [as_step(job("node", node), "trainer")]}
    sources = {"dataset": DEFAULT_DATASET, "model": f"hf://{runtime.model}"}
    downloads = [initializer(target, what, uri) for what, uri in sources.items()]
    jobs = [as_step(job(container["name"], container), container["name"]) for container in downloads]
    data = ["dataset=torchtune.datasets.alpaca_dataset", f"dataset.source={WORKSPACE}/dataset"]
    node |= {"command": runtime.tune_command(f"{WORKSPACE}/output") + data, "volumeMounts": [WORKSPACE_MOUNT]}
    node["resources"] = {"limits": {GPU: "2"}}
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "40Gi"}}}
    return {
        "volumeClaimPolicies": [{"templates": [{"metadata": {"name": "initializer"}, "spec": claim}]}],
        "replicatedJobs": [*jobs, after(as_step(job("node", node), "trainer"), jobs, "Complete")],
    }
