"""Converts transformers' TrainingArguments, which all three tools take. Omitted keys keep their defaults."""

import math

from pydantic import ValidationError

from trainer.runs.ranking import LOSS, REWARD
from trainer.spec import trl as trl_block
from tunestack.importing import sharding
from tunestack.importing.draft import Draft
from tunestack.importing.tool_config import Launch, ToolConfig

SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "cosine": "cosine",
    "linear": "linear",
}
PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
NO_HELD_OUT_ROWS = "there is nothing to evaluate on; set data.eval or data.eval_fraction"


def convert(launch: Launch, draft: Draft, learning_rate: float) -> None:
    """Converts the arguments. The task and the data must be set already."""
    config = launch.config
    _model(config, draft)
    if not config.take("do_train", bool, True):
        config.leave("do_train", "an experiment always trains")
    steps, epochs = config.take("max_steps", int, -1), config.take("num_train_epochs", float, 3)
    if steps > 0:
        draft.set("train.max_steps", steps, config, "max_steps")
        if "num_train_epochs" in config.document.values:
            config.leave("num_train_epochs", "max_steps wins over it")
    else:
        draft.set(
            "train.epochs", int(epochs) if epochs == int(epochs) else epochs, config, "num_train_epochs"
        )
    _batch_size(launch, draft)
    draft.carry("train.learning_rate", config, "learning_rate", float, learning_rate)
    _schedule(config, draft, steps)
    _optimizer(config, draft)
    _precision(config, draft)
    draft.carry("train.seed", config, "seed", int, 42)
    _evaluation(config, draft)
    _stopping(config, draft)
    _checkpoints(config, draft)
    draft.carry("compute.gradient_checkpointing", config, "gradient_checkpointing", bool)
    sharding.from_deepspeed(launch, draft)
    trackers = [name for name in config.names("report_to") if name != "none"]
    pass_on("report_to", trackers or None, config, draft)
    for name in trl_block.ACCEPTED[draft.get("task")]:
        pass_on(name, config.values.pop(name, None), config, draft)


def pass_on(name: str, value: object, config: ToolConfig, draft: Draft, origin: str | None = None) -> None:
    """Puts a value into the `trl` block, in TRL's own type."""
    if value is not None:
        try:
            draft.set(f"trl.{name}", trl_block.typed(draft.get("task"), name, value), config, origin or name)
        except ValidationError as error:
            config.leave(origin or name, f"{error.errors()[0]['msg'].replace('Input', 'it')}, not {value!r}")


def hold_out(key: str, config: ToolConfig, draft: Draft) -> None:
    size = config.take(key, float, 0)
    if size >= 1:
        config.leave(key, f"set data.eval_fraction to the share that {size:,.0f} rows are of your data")
    elif size and draft.get("data.eval"):
        config.leave(key, "there is a data set for evaluation already")
    elif size:
        draft.set("data.eval_fraction", size, config, key)


def _model(config: ToolConfig, draft: Draft) -> None:
    if "model_name_or_path" not in config.values:
        config.error("model_name_or_path", "is required; add it")
    model = draft.location(config.take("model_name_or_path", str, ""))
    revision = config.take("model_revision", str, "main")
    draft.set("model", model if revision == "main" else f"{model}@{revision}", config, "model_name_or_path")
    draft.carry("trust_remote_code", config, "trust_remote_code", bool)
    if model.startswith("/") and not draft.find(model):
        config.note("model_name_or_path", "is not on this machine; name its gs:// or nfs:// location")


def _batch_size(launch: Launch, draft: Draft) -> None:
    config, key = launch.config, "per_device_train_batch_size"
    factors = [
        config.take(key, int, 8),
        config.take("gradient_accumulation_steps", int, 1),
        launch.devices or 1,
    ]
    if min(factors) < 1:
        config.error(key, "it and gradient_accumulation_steps must be at least 1")
    size, how = math.prod(factors), "{} per device x {} accumulated x {} device(s)".format(*factors)
    if draft.get("task") == "grpo":  # TRL counts completions, and a row is a prompt
        generations = max(1, config.take("num_generations", int, 8))
        pass_on("num_generations", generations, config, draft)
        size, how = max(1, size // generations), f"{how} / {generations} generations"
    draft.set("train.global_batch_size", size, config, key)
    advice = "" if launch.devices else "; if it ran on more, pass --devices"
    config.note(key, f"train.global_batch_size is {size}: {how}{advice}")


def _schedule(config: ToolConfig, draft: Draft, steps: int) -> None:
    name = config.take("lr_scheduler_type", str, "linear")
    schedule = SCHEDULES.get(name, "cosine" if "cosine" in name else "linear")
    draft.set("train.schedule", schedule, config, "lr_scheduler_type")
    if name not in SCHEDULES:
        config.leave("lr_scheduler_type", f"there is no {name}; train.schedule is {schedule}")
        if "lr_scheduler_kwargs" in config.values:
            config.leave("lr_scheduler_kwargs", f"they belong to {name}")
    ratio, warmup = config.take("warmup_ratio", float, 0), config.take("warmup_steps", float, 0)
    if name == "constant" and (ratio or warmup):
        config.leave(
            "warmup_steps" if warmup else "warmup_ratio", "transformers' constant schedule ignores it"
        )
        ratio = warmup = 0
    if warmup >= 1 and steps <= 0:
        config.leave(
            "warmup_steps", f"set train.warmup_ratio to the share that {warmup:.0f} steps are of the run"
        )
    elif warmup:
        if ratio:
            config.leave("warmup_ratio", "warmup_steps wins over it")
        ratio = warmup / steps if warmup >= 1 else warmup
    draft.set("train.warmup_ratio", ratio, config, "warmup_steps" if warmup else "warmup_ratio")


def _optimizer(config: ToolConfig, draft: Draft) -> None:
    name = config.take("optim", str, "adamw_torch")
    ours = "adamw-8bit" if "8bit" in name else None
    draft.set("train.optimizer", ours, config, "optim")
    if name not in ("adamw_hf", "adamw_torch", "adamw_torch_fused", "adamw_8bit", "adamw_bnb_8bit"):
        config.leave("optim", f"there is no {name}; the optimizer is {ours or 'adamw'}")


def _precision(config: ToolConfig, draft: Draft) -> None:
    for key in ("torch_dtype", "dtype"):
        draft.set("train.precision", PRECISIONS.get(config.take(key, str, "auto")), config, key)
    for key in ("fp16", "bf16", "pure_bf16"):
        if config.take(key, bool, False):
            draft.set("train.precision", key.removeprefix("pure_"), config, key)


def _evaluation(config: ToolConfig, draft: Draft) -> None:
    keys = ("do_eval", "eval_strategy", "evaluation_strategy", "eval_steps")
    if not draft.has_held_out_rows:
        for key in config.values.keys() & keys:
            if str(config.values.pop(key)).lower() not in ("no", "false"):
                config.leave(key, NO_HELD_OUT_ROWS)
        return
    config.maybe("do_eval", bool)
    strategy = config.take("eval_strategy", str, config.take("evaluation_strategy", str, "steps"))
    _interval("eval", "eval_steps", strategy, config, draft)


def _stopping(config: ToolConfig, draft: Draft) -> None:
    keys = "load_best_model_at_end", "early_stopping_patience"
    best, patience = config.take(keys[0], bool, False), config.maybe(keys[1], int)
    metric = config.take("metric_for_best_model", str, "loss").removeprefix("eval_")
    ours = REWARD if draft.get("task") == "grpo" else LOSS
    higher = config.take("greater_is_better", bool, metric == REWARD)
    why = ""
    if not draft.has_held_out_rows:
        why = NO_HELD_OUT_ROWS
    elif (metric, higher) != (ours, ours == REWARD):
        why = f"it goes by '{metric}'; set eval.best to {ours} or a score, and eval.patience to stop early"
    for key, name, value in (keys[0], "best", best and ours), (keys[1], "patience", patience):
        if value and why:
            config.leave(key, why)
        elif value:
            draft.set(f"eval.{name}", value, config, key)
    for key in ("metric_for_best_model", "greater_is_better") if not (best or patience) else ():
        if key in config.document.values:
            config.leave(key, "it has no effect without load_best_model_at_end; see eval.best")


def _checkpoints(config: ToolConfig, draft: Draft) -> None:
    strategy = config.take("save_strategy", str, "steps")
    if strategy == "epoch":
        draft.set("checkpoint.every_epochs", 1, config, "save_strategy")
    elif strategy != "steps":
        config.leave("save_strategy", "a checkpoint is written every ten minutes, to resume from")
    _interval("checkpoint", "save_steps", strategy, config, draft)
    draft.carry("checkpoint.keep", config, "save_total_limit", int)


def _interval(block: str, key: str, strategy: str, config: ToolConfig, draft: Draft) -> None:
    steps = config.maybe(key, float)
    if steps is None:
        return
    if strategy != "steps":
        config.leave(key, f"it has no effect with the strategy '{strategy}'")
    elif steps < 1:
        config.leave(key, f"set {block}.every_steps to a number of steps")
    else:
        draft.set(f"{block}.every_steps", int(steps), config, key)


def lora_options(config: ToolConfig, draft: Draft, dora: str, rslora: str, modules_to_save: str) -> None:
    """The last three arguments are the tool's keys."""
    draft.set("lora.dora", config.maybe(dora, bool) or None, config, dora)
    draft.set("lora.rslora", config.maybe(rslora, bool) or None, config, rslora)
    draft.set("lora.modules_to_save", config.names(modules_to_save) or None, config, modules_to_save)


def lora_targets(config: ToolConfig, modules: list[str]) -> list[str]:
    """Adds the fused experts, which PEFT lists apart. `all-linear` has them already."""
    experts = config.names("lora_target_parameters")
    return modules if modules == ["all-linear"] else modules + experts


def add_tokens(config: ToolConfig, draft: Draft, key: str, commas: bool = False) -> None:
    """Adds a key's tokens to `special_tokens`. Without `commas`, a comma is part of a token."""
    listed = config.names(key) if commas else [str(each) for each in config.take(key, list, [])]
    if listed:
        tokens = dict.fromkeys([*(draft.get("special_tokens") or ()), *listed])
        draft.set("special_tokens", list(tokens), config, key)
