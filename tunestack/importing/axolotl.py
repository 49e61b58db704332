"""Converts Axolotl's YAML, most of whose keys are transformers' under other names."""

from trainer.errors import BadInput
from tunestack.importing import axolotl_datasets, training_arguments, trl
from tunestack.importing.draft import Draft
from tunestack.importing.tool_config import Launch, ToolConfig

TASKS = {None: "sft", "dpo": "dpo", "ipo": "dpo", "kto": "kto", "grpo": "grpo"}
# Its key -> transformers' or TRL's, and its default where that differs.
RENAMED = {
    "base_model": ("model_name_or_path", None),
    "revision_of_model": ("model_revision", None),
    "micro_batch_size": ("per_device_train_batch_size", 1),
    "num_epochs": ("num_train_epochs", 1),
    "lr_scheduler": ("lr_scheduler_type", "cosine"),
    "optimizer": ("optim", None),
    "dpo_beta": ("beta", None),
    "rl_beta": ("beta", None),
    "dpo_label_smoothing": ("label_smoothing", None),
    "dpo_loss_type": ("loss_type", None),
    "dpo_loss_weights": ("loss_weights", None),
    "dpo_use_weighting": ("use_weighting", None),
    "kto_desirable_weight": ("desirable_weight", None),
    "kto_undesirable_weight": ("undesirable_weight", None),
    "wandb_name": ("run_name", None),
}
DEFAULT_WARMUP_RATIO = 0.03
TRACKERS = {
    "wandb_project": "wandb",
    "use_wandb": "wandb",
    "use_tensorboard": "tensorboard",
    "use_mlflow": "mlflow",
}
VARIABLES = "wandb_project", "wandb_entity", "wandb_mode", "mlflow_tracking_uri", "mlflow_experiment_name"


def convert(launch: Launch, draft: Draft) -> None:
    config = launch.config
    method = config.maybe("rl", str)
    if method not in TASKS:
        raise BadInput(
            config.place("rl", f"there is no task for '{method}'; dpo, ipo, kto and grpo can be imported")
        )
    if config.take("process_reward_model", bool, False):
        message = "there is no task that rewards each step of an answer; reward_model can be imported"
        raise BadInput(config.place("process_reward_model", message))
    if not config.take("reward_model", bool, False):
        draft.set("task", TASKS[method], config, "rl")
    elif method or config.take("num_labels", int, 1) != 1:
        raise BadInput(config.place("reward_model", "can be imported only with one label, and without rl"))
    else:
        draft.set("task", "reward", config, "reward_model")
    if "learning_rate" not in config.values:
        config.error("learning_rate", "is required; add it")
    for theirs, (name, default) in RENAMED.items():
        config.rename(theirs, name, default)
    for name, value in config.take("trl", dict, {}).items():
        config.values[f"trl.{name}"] = value
        config.rename(f"trl.{name}", name)
    if method == "ipo":
        config.values["loss_type"] = "ipo"
    if method == "grpo":
        trl.rewards(config, draft)
    _method(config, draft)
    training_arguments.add_tokens(config, draft, "tokens")
    training_arguments.add_tokens(config.block("special_tokens"), draft, "additional_special_tokens")
    _template(config, draft)
    axolotl_datasets.convert(config, draft)
    training_arguments.hold_out("val_set_size", config, draft)
    if not config.take("freeze_mm_modules", bool, True):
        draft.set("images.train_tower", True, config, "freeze_mm_modules")
    draft.carry("train.max_length", config, "sequence_len", int, 512)
    sets_warmup = config.values.keys() & {"warmup_ratio", "warmup_steps"}
    if not sets_warmup and config.values["lr_scheduler_type"] != "constant":
        config.values["warmup_ratio"] = DEFAULT_WARMUP_RATIO
    _switches(config, draft)
    _intervals(config, draft)
    _trackers(config, draft)
    _fsdp(config, draft)
    training_arguments.convert(launch, draft, learning_rate=1e-5)


def _method(config: ToolConfig, draft: Draft) -> None:
    adapter = config.maybe("adapter", str)
    if adapter not in (None, "lora", "qlora"):
        config.error("adapter", f"there is no method '{adapter}'; use lora or qlora, or remove it")
    four_bits = config.take("load_in_4bit", bool, False)
    if config.take("load_in_8bit", bool, False):
        config.leave("load_in_8bit", "the frozen weights keep 16 bits, or 4 with method: qlora")
    if adapter is None:
        draft.set("method", "full", config, "adapter")
        unused = [key for key in config.values if key.startswith(("lora_", "peft_"))]
        for key in [*unused, "load_in_4bit"] if four_bits else unused:
            config.leave(key, "there is no adapter, so all weights are trained")
        return
    draft.set("method", "qlora" if four_bits or adapter == "qlora" else "lora", config, "adapter")
    for key, ours, kind in ("r", "rank", int), ("alpha", "alpha", float), ("dropout", "dropout", float):
        draft.carry(f"lora.{ours}", config, f"lora_{key}", kind)
    targets, linear = config.names("lora_target_modules"), config.take("lora_target_linear", bool, False)
    if linear and (others := [name for name in targets if not name.endswith("_proj")]):
        config.leave("lora_target_modules", f"all-linear can't be combined with {', '.join(others)}")
    targets = training_arguments.lora_targets(config, targets)
    training_arguments.lora_options(config, draft, "peft_use_dora", "peft_use_rslora", "lora_modules_to_save")
    draft.set(
        "lora.targets", "all-linear" if linear or not targets else targets, config, "lora_target_modules"
    )


def _template(config: ToolConfig, draft: Draft) -> None:
    name = config.take("chat_template", str, "tokenizer_default")
    if jinja := config.maybe("chat_template_jinja", str):
        draft.set_template(jinja, config, "chat_template_jinja")
    elif name == "chatml":
        draft.set("data.chat_template", name, config, "chat_template")
    elif name != "tokenizer_default":
        config.leave(
            "chat_template", f"the model's own chat template is used, not '{name}'; see `tunestack data`"
        )


def _switches(config: ToolConfig, draft: Draft) -> None:
    """Converts the switches that take more values than transformers' do."""
    for key in "bf16", "tf32":
        if str(config.values.get(key)).lower() == "auto":
            del config.values[key]
    for key, precision in training_arguments.PRECISIONS.items():
        if config.take(key, bool, False):
            draft.set("train.precision", precision, config, key)
    if str(config.values.get("torch_compile")).lower() == "auto":
        config.leave("torch_compile", "set trl.torch_compile to true or false")
    if str(config.values.get("gradient_checkpointing")).startswith(("offload", "unsloth")):
        config.values["gradient_checkpointing"] = True
        config.note("gradient_checkpointing", "is carried over without its offloading")
    if config.take("train_on_inputs", bool, False):
        config.leave("train_on_inputs", "a prompt is never trained on")
    for key in "sample_packing", "eval_sample_packing":
        if config.take(key, bool, False):
            config.values[key] = True
    if not config.take("shuffle_merged_datasets", bool, True):
        config.leave("shuffle_merged_datasets", "rows are shuffled in each epoch; see train.shuffle")


def _intervals(config: ToolConfig, draft: Draft) -> None:
    if (evaluations := config.take("evals_per_epoch", int, 0)) and not draft.has_held_out_rows:
        config.leave("evals_per_epoch", training_arguments.NO_HELD_OUT_ROWS)
    elif evaluations > 1:
        config.leave("evals_per_epoch", "there is one after each epoch; for more, set eval.every_steps")
    if (saves := config.take("saves_per_epoch", int, 0)) > 1:
        config.leave(
            "saves_per_epoch", "a checkpoint is written every ten minutes; see checkpoint.every_steps"
        )
    elif saves and "save_steps" not in config.values:
        draft.set("checkpoint.every_epochs", 1, config, "saves_per_epoch")


def _trackers(config: ToolConfig, draft: Draft) -> None:
    used = [name for key, name in TRACKERS.items() if str(config.values.get(key, False)).lower() != "false"]
    config.values["report_to"] = list(dict.fromkeys(used))
    for key in VARIABLES:
        draft.carry(f"env_vars.{key.upper()}", config, key, str)
    for key in TRACKERS:
        config.values.pop(key, None)


def _fsdp(config: ToolConfig, draft: Draft) -> None:
    keys = [key for key in ("fsdp", "fsdp_config", "fsdp_version") if key in config.values]
    if keys:
        settings = config.values.get("fsdp_config")
        settings = settings if isinstance(settings, dict) else {}
        offload = str(settings.get("offload_params", settings.get("fsdp_offload_params"))).lower() == "true"
        draft.set("compute.sharding", "fsdp", config, keys[0])
        draft.set("compute.offload", offload or None, config, keys[0])
        for key in keys:
            config.leave(key, "compute.sharding is fsdp; of its settings, only offload_params is used")
