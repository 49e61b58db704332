"""Converts the YAML of TRL's command line, and the alignment handbook's recipes, which extend it."""

from tunestack.importing import training_arguments
from tunestack.importing.draft import Draft, carry_variable
from tunestack.importing.entries import Entry, hub_location, set_entries, set_system
from tunestack.importing.tool_config import Launch, ToolConfig

LEARNING_RATES = {"sft": 2e-5, "dpo": 1e-6, "kto": 1e-6, "reward": 1e-4, "grpo": 1e-6}
FILE_LOADERS = ("csv", "json", "parquet", "text")


def convert(launch: Launch, draft: Draft) -> None:
    config = launch.config
    task = launch.task or _task(config, draft)
    draft.set("task", task, config, "")
    _method(config, draft)
    _data(config, draft)
    if not draft.get("data.train"):
        config.error("dataset_name", "is required; name the data to train on")
    for key in ("chat_template", "chat_template_path"):
        template = config.maybe(key, str)
        if template and key == "chat_template_path" and not template.endswith((".jinja", ".j2")):
            config.leave(key, "save that tokenizer's template as a file, and name it as data.chat_template")
        elif template:
            draft.set_template(template, config, key)
    _length(config, draft)
    if task == "grpo":
        draft.carry("train.shuffle", config, "shuffle_dataset", bool)
    if task == "sft":
        _trained_tokens(config, draft)
    set_system(config.maybe("system_prompt", str), "system_prompt", config, draft)
    if task == "grpo":
        rewards(config, draft)
    variables = config.block("env")
    for name in list(variables.values):
        carry_variable(name, variables.take(name, str, ""), variables, name, draft)
    training_arguments.convert(launch, draft, LEARNING_RATES[task])


def _task(config: ToolConfig, draft: Draft) -> str:
    """Guesses the task, which TRL takes from the command and not from the file."""
    name = draft.path.stem.lower()
    if config.values.keys() & {"reward_funcs", "num_generations", "max_completion_length"} or "grpo" in name:
        task = "grpo"
    elif config.values.keys() & {"desirable_weight", "undesirable_weight"} or "kto" in name:
        task = "kto"
    elif "center_rewards_coefficient" in config.values or "reward" in name:
        task = "reward"
    else:
        task = "dpo" if config.values.keys() & {"beta", "max_prompt_length"} or "dpo" in name else "sft"
    config.note("", f"going by its keys and its name, the task is {task}")
    return task


def _length(config: ToolConfig, draft: Draft) -> None:
    """TRL cuts nothing if the length is null. For GRPO it is the prompt's, and has no default."""
    samples = draft.get("task") == "grpo"
    keys = [*(["max_prompt_length"] if samples else []), "max_length", "max_seq_length"]
    key = next((key for key in keys if key in config.values or key in config.document.lines), None)
    length = config.maybe(key, int) if key else None if samples else 1024
    draft.set("train.max_length", length, config, key or "max_length")


def _method(config: ToolConfig, draft: Draft) -> None:
    if not config.take("use_peft", bool, False):
        draft.set("method", "full", config, "use_peft")
        of_adapters = "lora_", "load_in_", "use_dora", "use_rslora"
        for key in [key for key in config.values if key.startswith(of_adapters)]:
            config.leave(key, "use_peft is off, so all weights are trained")
        return
    draft.set("method", "qlora" if config.take("load_in_4bit", bool, False) else "lora", config, "use_peft")
    if draft.get("task") == "reward":  # whose adapter is always one for a classifier
        config.values.pop("lora_task_type", None)
    draft.carry("lora.rank", config, "lora_r", int, 16)
    draft.carry("lora.alpha", config, "lora_alpha", float, 32)
    draft.carry("lora.dropout", config, "lora_dropout", float, 0.05)
    targets = training_arguments.lora_targets(config, config.names("lora_target_modules"))
    if not targets:
        config.note(
            "lora_target_modules", "is omitted, so PEFT chose a few layers; lora.targets is all-linear"
        )
    listed = "all-linear" if targets in ([], ["all-linear"]) else targets
    draft.set("lora.targets", listed, config, "lora_target_modules")
    training_arguments.lora_options(config, draft, "use_dora", "use_rslora", "lora_modules_to_save")


def _data(config: ToolConfig, draft: Draft) -> None:
    strategy = config.values.get("eval_strategy", config.values.get("evaluation_strategy", "no"))
    evaluates = str(strategy).lower() not in ("no", "false")
    train: list[Entry] = []
    held_out: list[str] = []
    mixture = config.block("dataset_mixture") if "dataset_mixture" in config.values else config
    if "datasets" in mixture.values:
        for entry in mixture.blocks("datasets"):
            weight = _weight(entry, "weight")
            train += [{"path": location, **weight} for location in _mixed_in(entry, draft)]
        training_arguments.hold_out("test_split_size", mixture, draft)
    elif "dataset_mixer" in config.values:  # the handbook's earlier form
        mixer, splits = config.block("dataset_mixer"), config.names("dataset_splits") or ["train", "test"]
        for name in list(mixer.values):
            weight = _weight(mixer, name)
            train += [
                {"path": hub_location(name, None, each), **weight} for each in splits if "train" in each
            ]
            held_out += [hub_location(name, None, split, "eval") for split in splits if "train" not in split]
    elif name := config.take("dataset_name", str, ""):
        subset = config.maybe("dataset_config", str) or config.maybe("dataset_config_name", str)
        split = config.take("dataset_train_split", str, "train")
        train = [{"path": _location(name, subset, split, "train", draft)}]
        if evaluates:
            test_split = config.take("dataset_test_split", str, "test")
            held_out = [_location(name, subset, test_split, "eval", draft)]
    entries = {"train": train, "eval": [{"path": location} for location in held_out]}
    set_entries(entries, dict.fromkeys(entries, "dataset_name"), config, draft)
    draft.carry("data.max_rows", config, "max_train_samples", int)


def _weight(config: ToolConfig, key: str) -> Entry:
    """Returns the share of a data set's rows that is sampled."""
    weight = config.take(key, float, 1)
    if weight <= 0:
        config.error(key, "must be above 0; remove the data set to leave it out")
    return {} if weight == 1 else {"weight": weight}


def _mixed_in(entry: ToolConfig, draft: Draft) -> list[str]:
    name = entry.take("id", str, entry.take("path", str, ""))
    if not name:
        entry.error("path", "is required; name the data set")
    if "columns" in entry.values:
        entry.leave("columns", "columns are found by their names; list those to drop in data.ignore_columns")
    if name in FILE_LOADERS:
        files = entry.block("data_files") if isinstance(entry.values.get("data_files"), dict) else entry
        split = entry.take("split", str, "train")
        return [draft.location(file) for file in files.names("data_files" if files is entry else split)]
    name = "/".join(filter(None, (name, entry.maybe("data_dir", str))))
    subset = entry.maybe("config", str) or entry.maybe("name", str)
    return [_location(name, subset, entry.take("split", str, "train"), "train", draft)]


def _location(name: str, subset: str | None, split: str, key: str, draft: Draft) -> str:
    if name.startswith(("/", ".", "gs://")) or draft.find(name):
        return draft.location(name)
    return hub_location(name, subset, split, key)


def _trained_tokens(config: ToolConfig, draft: Draft) -> None:
    column = config.maybe("dataset_text_field", str)
    if column and column != "text":
        draft.set("data.columns", {"text": column}, config, "dataset_text_field")
    if not config.take("completion_only_loss", bool, True):
        config.leave("completion_only_loss", "a prompt is never trained on")
    if not config.take("assistant_only_loss", bool, False) and not column:
        config.note(
            "assistant_only_loss", "is off in TRL; here only the assistant's turns of a chat are trained"
        )


def rewards(config: ToolConfig, draft: Draft) -> None:
    named = []
    for name in config.names("reward_funcs") or ["reward"]:
        module, _, function = name.rpartition(".")
        named.append(f"{module.replace('.', '/') or 'rewards'}.py:{function}")
        if not module:
            config.note("reward_funcs", f"write rewards.py, and define or import {function} in it")
    draft.set("rewards", named, config, "reward_funcs")
