"""Builds the container that answers requests: vLLM on a GPU pool, and `transformers serve` on a CPU pool."""

import inspect
import json

from stacks.config.target import HUB_TOKEN
from stacks.workloads import pinned_image
from stacks.workloads.pod import SCRATCH, env, literal
from stacks.workloads.serving.fit import GPU_SHARE
from stacks.workloads.serving.server import PORT, Server
from stacks.workloads.volumes import SECRETS
from stacks.workloads.workload import Manifest
from trainer.serve import adapter_only
from trainer.spec.promoted import BASE
from trainer.spec.vllm import DTYPES, GREEDY, max_lora_rank

VLLM_VERSION = "0.36.0"
VLLM_IMAGE = f"vllm/vllm-openai:v{VLLM_VERSION}"
VLLM_USER = {"runAsUser": 2000, "runAsGroup": 0}  # the one that its image is prepared for, beside root
MODEL = "/mnt/model"  # the promoted model's folder
OWN_FILES = "/etc/tunestack/server"  # those of the server's ConfigMap
MIDDLEWARE = "tunestack_adapter_only"  # a module among them
FINISH_SECONDS = 90  # for the requests that are under way when a replica is told to stop


def engine(server: Server) -> Manifest:
    """Returns the container, without its resources, probes and common mounts."""
    return _vllm(server) if server.gpus else _transformers(server)


def own_files(server: Server) -> dict[str, str]:
    """Returns what the engine reads from OWN_FILES."""
    return {f"{MIDDLEWARE}.py": inspect.getsource(adapter_only)} if server.model.adapter else {}


def needs_token(server: Server) -> bool:
    """Tells whether the engine downloads its base model, and the environment has a token for that."""
    adapter = server.model.adapter
    return bool(adapter and adapter.hub_id) and HUB_TOKEN in server.target.server_secrets


def vllm_arguments(server: Server) -> list[str]:
    """Returns what follows `vllm serve`."""
    model, folder = server.model, f"{MODEL}/{server.model.served}"
    arguments = [folder, "--served-model-name", server.name]
    if adapter := model.adapter:
        arguments = [
            adapter.hub_id or f"{MODEL}/{BASE}",
            "--served-model-name",
            server.name + adapter_only.ALIAS,
        ]
        arguments += ["--revision", adapter.revision] if adapter.revision else []
        arguments += ["--enable-lora", "--max-lora-rank", str(max_lora_rank(adapter.rank))]
        # The adapter's own tokenizer has the chat template that was trained, with the system prompt.
        arguments += ["--lora-modules", f"{server.name}={folder}", "--tokenizer", folder]
        arguments += ["--middleware", f"{MIDDLEWARE}.{adapter_only.AdapterOnly.__name__}"]
    options = {
        "--port": PORT,
        "--dtype": DTYPES[server.precision],
        "--max-model-len": server.max_length,
        "--tensor-parallel-size": server.gpus,
        "--gpu-memory-utilization": GPU_SHARE,
        "--override-generation-config": json.dumps(GREEDY),
        "--shutdown-timeout": FINISH_SECONDS,
    }
    if model.template_arguments:
        options["--default-chat-template-kwargs"] = json.dumps(model.template_arguments)
    arguments += [str(word) for option in options.items() for word in option]
    return [*arguments, *model.parsers, *(["--trust-remote-code"] if model.trust_remote_code else [])]


def _vllm(server: Server) -> Manifest:
    variables = {
        "HOME": SCRATCH,
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "LIBRARY_PATH": "/usr/local/nvidia/lib64",  # Triton links against the driver, which GKE mounts there.
    }
    if server.model.adapter:
        variables |= {"PYTHONPATH": OWN_FILES, adapter_only.NAME: server.name}
    mounts = []
    if needs_token(server):
        variables["HF_TOKEN_PATH"] = path = f"{SECRETS}/{HUB_TOKEN}"
        mounts.append({"name": "secrets", "mountPath": path, "subPath": HUB_TOKEN, "readOnly": True})
    return {
        "image": server.settings.image or VLLM_IMAGE,
        "command": ["vllm", "serve"],
        "args": list(map(literal, vllm_arguments(server))),
        "env": env(variables),
        "securityContext": VLLM_USER,
        "volumeMounts": mounts,
    }


def _transformers(server: Server) -> Manifest:
    model = server.model
    arguments = [f"{MODEL}/{model.served}", server.name, "--host", "0.0.0.0", "--port", str(PORT)]
    arguments += ["--device", "cpu", "--dtype", DTYPES[server.precision]]
    arguments += ["--max-model-len", str(server.max_length)]
    if model.template_arguments:
        arguments += ["--chat-template-kwargs", json.dumps(model.template_arguments)]
    arguments += ["--trust-remote-code"] if model.trust_remote_code else []
    threads = max(1, round(server.resources.cpus))
    return {
        "image": server.target.trainer_image("cpu"),
        "command": pinned_image.module_command(server.target, "trainer.serve.cpu_engine"),
        "args": list(map(literal, arguments)),
        "env": env(
            {
                "HOME": SCRATCH,
                "HF_HUB_OFFLINE": "1",
                "HF_HUB_DISABLE_UPDATE_CHECK": "1",
                "OMP_NUM_THREADS": str(threads),
            }
        ),
        "volumeMounts": [],
    }
