"""TRL's own SFTTrainer, under each of the settings that were tried."""

import json
import os
import time

# `rows` is how many a device takes at a time; None is all of its share.
_ONE = {"rows": 1, "attention": "eager", "pad_to_multiple_of": 64, "activation_checkpointing": False}
_PACKED = {**_ONE, "rows": None, "attention": "sdpa", "padding_free": True}
SETTINGS = {
    "trl-defaults": {"rows": None, "attention": None},
    "trl-one-eager": _ONE,
    "trl-one-eager-16": {**_ONE, "pad_to_multiple_of": 16},
    "trl-one-sdpa": {**_ONE, "attention": "sdpa"},
    "trl-one-eager-malloc": _ONE,
    "trl-one-sdpa-malloc": {**_ONE, "attention": "sdpa"},
    "trl-padded": {**_ONE, "rows": None, "attention": "sdpa"},
    "trl-packed": _PACKED,
    "trl-packed-pairs": {**_PACKED, "rows": 2, "attention": "eager"},
    "trl-liger": {**_PACKED, "use_liger_kernel": True},  # needs a GPU, and the package liger-kernel
}


def best_settings(kind, method, gpu):
    if gpu:
        return "trl-packed" if kind == "short" else "trl-padded"
    return "trl-one-eager-malloc" if kind == "short" else "trl-one-sdpa-malloc"


def train(side, recipe, folder, wait_for_turn):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from trainer.recipe import Recipe

    recipe, settings, ranks = (
        Recipe.model_validate_json(recipe),
        dict(SETTINGS[side]),
        os.getenv("WORLD_SIZE"),
    )
    share, bf16 = recipe.train.global_batch_size // int(ranks or 1), recipe.train.precision == "bf16"
    rows, lora = min(settings.pop("rows") or share, share), recipe.method == "lora"
    model = AutoModelForCausalLM.from_pretrained(
        recipe.model,
        dtype=torch.bfloat16 if bf16 and lora else torch.float32,  # trained weights are fp32, as ours are
        attn_implementation=settings.pop("attention"),
    )
    config = SFTConfig(
        str(folder / "trl"),
        use_cpu=not torch.cuda.is_available(),
        bf16=bf16,
        max_steps=recipe.train.max_steps,
        per_device_train_batch_size=rows,
        gradient_accumulation_steps=share // rows,
        train_sampling_strategy="sequential",
        max_length=None,
        learning_rate=recipe.learning_rate,
        lr_scheduler_type="constant",
        optim="adamw_torch_fused",
        seed=recipe.train.seed,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )
    steps = {"losses": [], "seconds": []}

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            wait_for_turn()
            self.began = time.monotonic()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                steps["losses"].append(float(logs["loss"]))
                steps["seconds"].append(time.monotonic() - self.began)

    adapter = LoraConfig(
        task_type="CAUSAL_LM", r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules="all-linear"
    )
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_list(json.loads((folder / "rows.json").read_text())),
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        peft_config=adapter if lora else None,
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model()
    return steps
