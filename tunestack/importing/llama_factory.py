"""Converts LLaMA-Factory's training YAML."""

import re
from pathlib import Path

from trainer.errors import BadInput
from tunestack.importing import dataset_info, entries, training_arguments
from tunestack.importing.draft import Draft
from tunestack.importing.tool_config import Launch, ToolConfig

TASKS = {"sft": "sft", "pt": "sft", "dpo": "dpo", "kto": "kto", "rm": "reward"}
# By stage: its keys -> TRL's.
LOSS_KEYS = {
    "dpo": {"pref_beta": "beta", "pref_loss": "loss_type", "dpo_label_smoothing": "label_smoothing"},
    "kto": {
        "pref_beta": "beta",
        "kto_chosen_weight": "desirable_weight",
        "kto_rejected_weight": "undesirable_weight",
    },
}
TEMPLATES = {"chatml": "chatml", "default": "plain", "empty": "none"}


def convert(launch: Launch, draft: Draft, dataset_dir: Path | None) -> None:
    config = launch.config
    stage = config.take("stage", str, "sft")
    if stage not in TASKS:
        raise BadInput(
            config.place("stage", f"there is no task for '{stage}'; sft, pt, dpo, kto and rm can be imported")
        )
    draft.set("task", TASKS[stage], config, "stage")
    _method(config, draft)
    for key in "add_tokens", "add_special_tokens", "new_special_tokens":
        training_arguments.add_tokens(config, draft, key, commas=True)
    dataset_info.convert(launch, draft, dataset_dir, plain_text=stage == "pt")
    training_arguments.hold_out("val_size", config, draft)
    template = config.maybe("template", str)
    if template in TEMPLATES:
        draft.set("data.chat_template", TEMPLATES[template], config, "template")
    elif template:
        config.leave(
            "template", f"the model's own chat template is used, not '{template}'; see `tunestack data`"
        )
    entries.set_system(config.maybe("default_system", str), "default_system", config, draft)
    draft.carry("train.max_length", config, "cutoff_len", int, 2048)
    if config.take("mask_history", bool, False):
        draft.set("data.train_on", "last", config, "mask_history")
    if config.take("disable_shuffling", bool, False):
        draft.set("train.shuffle", False, config, "disable_shuffling")
    if config.take("disable_gradient_checkpointing", bool, False):
        draft.set("compute.gradient_checkpointing", False, config, "disable_gradient_checkpointing")
    if stage == "pt":
        config.note("stage", entries.SPLIT_TEXTS)
    for theirs, ours in LOSS_KEYS.get(stage, {}).items():
        training_arguments.pass_on(ours, config.values.pop(theirs, None), config, draft, theirs)
    if config.take("use_dft_loss", bool, False):
        draft.set("trl.loss_type", "dft", config, "use_dft_loss")
    config.rename("moe_aux_loss_coef", "router_aux_loss_coef")
    config.rename("early_stopping_steps", "early_stopping_patience")
    training_arguments.convert(launch, draft, learning_rate=5e-5)
    _convert_images(config, draft)


def _method(config: ToolConfig, draft: Draft) -> None:
    kind = config.take("finetuning_type", str, "lora")
    if kind not in ("lora", "full"):
        config.error("finetuning_type", f"there is no method '{kind}'; use lora or full")
    if kind != "lora":
        draft.set("method", "full", config, "finetuning_type")
        return
    bits = config.maybe("quantization_bit", int)
    draft.set("method", "qlora" if bits else "lora", config, "finetuning_type")
    if bits and bits != 4:
        config.leave("quantization_bit", f"qlora keeps the weights in 4 bits, not {bits}")
    rank = config.take("lora_rank", int, 8)
    draft.set("lora.rank", rank, config, "lora_rank")
    draft.carry("lora.alpha", config, "lora_alpha", float, 2 * rank)
    draft.carry("lora.dropout", config, "lora_dropout", float)
    targets = config.names("lora_target")
    draft.set("lora.targets", "all-linear" if targets in ([], ["all"]) else targets, config, "lora_target")
    training_arguments.lora_options(config, draft, "use_dora", "use_rslora", "additional_target")


COUNTS_PIXELS = re.compile(r"qwen[\d._-]*vl|qwen3[._]5", re.I)  # the models whose processor has such limits
LIMITS = {"image_max_pixels": "max_pixels", "image_min_pixels": "min_pixels"}


def _convert_images(config: ToolConfig, draft: Draft) -> None:
    """Converts them. The model must be set already."""
    trains_tower = not config.take("freeze_vision_tower", bool, True)
    draft.set("images.train_tower", trains_tower or None, config, "freeze_vision_tower")
    key = "freeze_multi_modal_projector"
    if config.maybe(key, bool) == trains_tower:
        state = "trained" if trains_tower else "frozen"
        config.leave(key, f"the projector is {state} with the tower; see images.train_tower")
    if config.take("freeze_language_model", bool, False):
        config.leave("freeze_language_model", "the language model is always trained")
    if COUNTS_PIXELS.search(draft.get("model")):
        limits = {ours: n for theirs, ours in LIMITS.items() if (n := config.maybe(theirs, int))}
        draft.set("images.processor", limits or None, config, "image_max_pixels")
