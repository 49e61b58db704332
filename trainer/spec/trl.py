"""Checks the `trl` block, which passes further arguments to TRL's config, without importing TRL."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from trainer.errors import Problem, suggest
from trainer.spec.tasks import TASKS

ACCEPTED = {name: task.trl_arguments for name, task in TASKS.items()}

_OURS = {
    "checkpoint": "resume_from_checkpoint save_only_model save_steps save_strategy save_total_limit",
    "compute.gradient_checkpointing": "activation_checkpointing gradient_checkpointing",
    "compute.micro_batch_size": "auto_find_batch_size packing padding_free per_device_eval_batch_size "
    "per_device_train_batch_size",
    "compute.sharding": "ddp_backend deepspeed fsdp fsdp_config",
    "data": "assistant_only_loss completion_only_loss dataset_kwargs eos_token pad_token",
    "data.chat_template": "chat_template_path",
    "data.columns": "dataset_text_field",
    "eval.every_steps": "do_eval eval_on_start eval_steps eval_strategy",
    "model": "model_init_kwargs",
    "train.epochs": "num_train_epochs",
    "train.global_batch_size": "generation_batch_size gradient_accumulation_steps steps_per_generation",
    "train.learning_rate": "learning_rate",
    "train.max_length": "max_length truncation_mode",
    "train.max_steps": "max_steps",
    "train.optimizer": "optim",
    "train.precision": "bf16 fp16",
    "train.schedule": "lr_scheduler_kwargs lr_scheduler_type",
    "train.seed": "data_seed seed",
    "train.shuffle": "shuffle_dataset",
    "train.warmup_ratio": "warmup_steps",
    "trust_remote_code": "trust_remote_code",
    "the run folder": "logging_steps logging_strategy output_dir",
}
SET_BY = {argument: key for key, arguments in _OURS.items() for argument in arguments.split()}
_LISTED_IN = "docs/reference/keys.md#trl-arguments"


def typed(task: str, name: str, value: object) -> Any:
    """Returns an accepted argument's value, in the type that TRL expects."""
    return TypeAdapter(ACCEPTED[task][name], config=ConfigDict(allow_inf_nan=False)).validate_python(value)


def problems(task: str, arguments: Mapping[str, object]) -> Iterator[Problem]:
    for name, value in arguments.items():
        key = f"trl.{name}"
        if name in SET_BY:
            yield Problem(_why_ours(name), key)
        elif name not in ACCEPTED[task]:
            nearest = suggest(name, ACCEPTED[task])
            fix = nearest if nearest.endswith("?") else "remove it"
            yield Problem(
                f"isn't supported with task: {task} ({_LISTED_IN} lists those that are); {fix}", key
            )
        else:
            try:
                typed(task, name, value)
            except ValidationError as error:
                yield Problem(f"{error.errors()[0]['msg']}, not {value!r}", key)


def _why_ours(name: str) -> str:
    if name in ("packing", "padding_free"):
        return (
            "can't be set: tunestack packs rows itself on the fast path, and pads them otherwise; remove it"
        )
    if SET_BY[name] == "the run folder":
        return "can't be set: tunestack logs every step and writes all results to the run folder; remove it"
    return f"can't be set here; remove it, and use `{SET_BY[name]}`"
