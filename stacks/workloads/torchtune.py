"""Builds and checks a run on torchtune, whose overrides are made from the experiment's keys.

Kubeflow Trainer completes its command only if that is exactly `tune run`, so it has no launcher.
"""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from pathlib import PurePosixPath

from stacks.config.experiment import Experiment
from stacks.workloads import jobset, pod, runtimes
from stacks.workloads.placement import light_placement
from stacks.workloads.runtimes import WORKSPACE, WORKSPACE_MOUNT, Runtime
from stacks.workloads.workload import Manifest, Workload
from trainer.errors import Problem
from trainer.location import HubPath, Location
from trainer.runs.folder import FORMAT, TORCHTUNE

# What `overrides` carries over. Any other key of the recipe is refused.
_KEYS = {
    *("model", "method", "lora.rank", "lora.alpha", "lora.dropout", "data.train", "data.columns"),
    *("train.epochs", "train.global_batch_size", "train.max_length", "train.learning_rate"),
    *("train.precision", "train.shuffle", "train.seed"),
    *("compute.micro_batch_size", "compute.gradient_checkpointing"),
}
_OPERATOR_SETS = ("output_dir", "tokenizer.path", "tokenizer.merges_file", "checkpointer.checkpoint_dir")
_OTHER_DATA = {"dataset", "dataset._component_", "dataset.source", "dataset.data_files"}
_FORMATS = {".json": "json", ".jsonl": "json", ".csv": "csv", ".parquet": "parquet"}
_PLAIN = re.compile(r"[\w./:@ -]+")  # OmegaConf reads meaning into other characters


def runtime_name(workload: Workload, runtime: Runtime) -> str:
    """Returns a name from which the operator can read the model, after a first word."""
    word = f"r{hashlib.sha256(workload.name.encode()).hexdigest()[:12]}"
    return runtime.name.replace("torchtune", word)


def overrides(workload: Workload) -> list[str]:
    experiment = workload.run.experiment
    train, compute, data = experiment.train, experiment.compute, experiment.data
    assert data
    rows = compute.micro_batch_size or 1
    values: dict[str, object] = {"dataset": "torchtune.datasets.alpaca_dataset"}
    if data.columns.prompt:
        values["dataset"] = "torchtune.datasets.instruct_dataset"
        values["dataset.column_map"] = json.dumps(
            {"input": data.columns.prompt, "output": data.columns.completion}
        )
    if path := workload.storage.paths.get(data.sources("train")[0].path):
        values |= {"dataset.source": _FORMATS[PurePosixPath(path).suffix.lower()], "dataset.data_files": path}
    else:
        values["dataset.source"] = f"{WORKSPACE}/dataset"
    values |= {
        "dataset.train_on_input": False,
        "epochs": int(train.epochs or 1),
        "batch_size": rows,
        "gradient_accumulation_steps": train.batch_size // (rows * workload.processes),
        "tokenizer.max_seq_len": train.max_length or "null",
        "optimizer.lr": experiment.learning_rate,
        "dtype": "fp32" if train.precision == "fp32" else "bf16",
        "shuffle": train.shuffle,
        "seed": train.seed,
    }
    if compute.gradient_checkpointing is not None:
        values["enable_activation_checkpointing"] = compute.gradient_checkpointing
    if experiment.method == "full":
        values["optimizer_in_bwd"] = False  # It rules out gradient accumulation.
    else:
        values |= {
            "model.lora_attn_modules": "[q_proj,k_proj,v_proj,output_proj]",  # makes the operator choose LoRA
            "model.apply_lora_to_mlp": True,
            "model.lora_rank": experiment.lora.rank,
            "model.lora_alpha": experiment.lora.alpha,
            "model.lora_dropout": experiment.lora.dropout,
            # Its LoRA configs warm up for 100 steps, so a short run would never reach its learning rate.
            "lr_scheduler.num_warmup_steps": 0,
        }
    if experiment.method not in ("full", "lora"):
        values["model.quantize_base"] = True
    return [*(f"{key}={value}" for key, value in values.items()), *experiment.args]


def step_sizes(workload: Workload) -> tuple[int, int] | None:
    """Returns the rows in flight, and those of a step. None if `args` leave that, or the data, unknown."""
    values = dict(override.partition("=")[::2] for override in overrides(workload))
    own = {argument.partition("=")[0] for argument in workload.run.experiment.args}
    sizes = values["batch_size"], values["gradient_accumulation_steps"]
    if own & _OTHER_DATA or not all(re.fullmatch(r"[1-9]\d{0,5}", size) for size in sizes):
        return None
    in_flight = int(sizes[0]) * workload.processes
    return in_flight, in_flight * int(sizes[1])


def train_job(workload: Workload, trainer: Manifest) -> Manifest:
    arguments = [pod.literal(override) for override in overrides(workload)]
    spec: Manifest = {"trainer": trainer | {"command": ["tune", "run"], "args": arguments}}
    if not workload.target.environment.supervisor.enabled:  # This deadline also counts the wait for a node.
        spec["activeDeadlineSeconds"] = math.ceil(workload.compute.max_hours * 3600)
    return spec


def jobs(workload: Workload, runtime: Runtime) -> list[Manifest]:
    """Returns the jobs. Initializers share the trainer's pod, or a claim could bind far from the GPUs."""
    experiment, target, output = workload.run.experiment, workload.target, workload.storage.output
    assert experiment.data
    container = {
        "name": "node",
        "image": runtime.image,
        "command": runtime.tune_command(f"{output}/{TORCHTUNE}"),
        "env": pod.env(runtimes.NO_USER | experiment.env_vars),
        "volumeMounts": [WORKSPACE_MOUNT],
    }
    template = pod.template(
        workload, container, workload.placement, [{"name": "initializer", "emptyDir": {}}]
    )
    downloads = [runtimes.initializer(target, "model", f"hf://{runtime.model}")]
    downloads += [
        runtimes.initializer(target, "dataset", source.path)
        for source in experiment.data.sources("train")
        if isinstance(Location.parse(source.path), HubPath)
    ]
    template["spec"]["initContainers"] = [pod.hardened(download) for download in downloads]
    node = runtimes.as_step(jobset.replicated_job("node", template), "trainer")

    record = {"format": FORMAT, "run": workload.run.id, "recipe": experiment.recipe_keys()}
    finish = {
        "name": "finish",
        "image": downloads[0]["image"],
        "command": ["sh", "-ec", 'for name in run result; do printenv RECORD > "$OUTPUT/$name.json"; done'],
        "env": pod.env({"RECORD": json.dumps(record), "OUTPUT": output}),
    }
    finish_job = jobset.replicated_job(
        "finish", pod.template(workload, finish, light_placement(target, workload.pool))
    )
    return [node, runtimes.after(finish_job, [node], "Complete")]


def problems(experiment: Experiment) -> Iterator[Problem]:
    """Yields what torchtune or the operator's webhook would refuse, in any environment."""
    if not runtimes.find("torchtune", experiment.model):
        models = ", ".join(runtime.model for runtime in runtimes.RUNTIMES if runtime.model)
        yield Problem(f"has no torchtune runtime; choose from {models}", "model")
    if experiment.script:
        yield Problem("torchtune runs its own recipes; remove it, or use runtime: torch", "script")
    if experiment.compute.nodes > 1:
        yield Problem("torchtune trains these models on one node; set it to 1", "compute.nodes")
    for block, value in experiment.recipe_keys().items():
        for key in (f"{block}.{name}" for name in value) if isinstance(value, dict) else (block,):
            if key not in _KEYS:
                yield Problem(
                    "isn't passed to torchtune; remove it, and put torchtune's own key in args", key
                )
    if (experiment.train.epochs or 1) % 1:
        yield Problem("torchtune takes a whole number", "train.epochs")
    if experiment.train.precision == "fp16":
        yield Problem("torchtune has no fp16; choose bf16 or fp32", "train.precision")
    for argument in experiment.args:
        if argument.partition("=")[0] in _OPERATOR_SETS:
            yield Problem(f"'{argument}' sets a path that the operator manages; remove it", "args")
        elif argument.count("=") != 1 and not argument.startswith("~"):
            yield Problem(f"'{argument}' must have the form key=value, with one =", "args")
    if (data := experiment.data) and data.train:
        source = Location.parse(data.sources("train")[0].path)
        if isinstance(source, HubPath):
            readable = bool(re.fullmatch(r"[\w.-]+/[\w.-]+", source.path))
        else:
            readable = PurePosixPath(source.path).suffix.lower() in _FORMATS
        if len(data.train) > 1 or not readable:
            yield Problem(
                f"torchtune takes one hf://ORG/NAME, or one {', '.join(_FORMATS)} file", "data.train"
            )
        columns = data.columns.model_dump(exclude_none=True)
        if columns and set(columns) != {"prompt", "completion"}:
            yield Problem("torchtune takes prompt and completion, or none for Alpaca's", "data.columns")
        if isinstance(data.columns.completion, tuple):
            yield Problem("torchtune takes one column, not a list", "data.columns.completion")
        for text in (source.text, *(name for name in columns.values() if isinstance(name, str))):
            if not _PLAIN.fullmatch(text):
                yield Problem(f"torchtune would misread '{text}'; use only letters, digits and ./_-", "data")


def pool_problems(workload: Workload) -> Iterator[Problem]:
    experiment, gpu = workload.run.experiment, workload.node.gpu
    if not gpu:
        yield Problem("torchtune's configs need a GPU; choose a pool that has one", "compute.pool")
    elif not gpu.bf16 and experiment.train.precision == "auto":
        yield Problem(f"torchtune trains in bf16, which a {gpu.name} lacks; set fp32", "train.precision")
    if workload.target.environment.pools[workload.pool].needs_queue:
        fix = "choose another pool, or set this one's max_nodes to 1"
        yield Problem(f"gets its nodes through Kueue, which can't run torchtune; {fix}", "compute.pool")
    together = (experiment.compute.micro_batch_size or 1) * workload.processes
    if experiment.train.batch_size % together:
        yield Problem(
            f"torchtune needs a multiple of {together}, the rows in flight", "train.global_batch_size"
        )
    quantized = "model.quantize_base=true" in (override.lower() for override in overrides(workload))
    if quantized and (workload.processes > 1 or "Qwen" in str(experiment.model)):
        yield Problem("torchtune has QLoRA only for Llama, on one GPU; use lora", "method")
