"""TRL's own SFTTrainer, and Unsloth's, under each of the settings that were tried."""

import json
import os
import time

UNSLOTH = "UNSLOTH_PYTHON"  # names the Python of an environment that has it; its pins and ours conflict
MOST_TOKENS = 8192  # of long rows, that a side takes at a time. It recomputes a longer row's activations.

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
    # These need a GPU.
    "trl-liger": {**_PACKED, "attention": "varlen", "use_liger_kernel": True},
    "trl-liger-padded": {**_ONE, "rows": None, "attention": "sdpa", "use_liger_kernel": True},
    "unsloth": {"rows": None, "gradient_checkpointing": False, "padding_free": True},
    "unsloth-padded": {"rows": None, "gradient_checkpointing": False, "padding_free": False},
}


def best_settings(kind, gpu):
    if not gpu:
        return ["trl-one-eager-malloc" if kind == "short" else "trl-one-sdpa-malloc"]
    peers = ["trl-liger", *(["unsloth"] if os.getenv(UNSLOTH) else [])]
    return peers if kind == "short" else [f"{peer}-padded" for peer in peers]


def register_varlen():
    """Gives transformers FlashAttention 2 for packed rows from PyTorch, which needs no further package."""
    from functools import lru_cache

    import torch
    from transformers import AttentionInterface

    @lru_cache(1)
    def bounds_of(positions):
        starts = (positions[0] == 0).nonzero()[:, 0]
        bounds = torch.cat([starts, starts.new_full((1,), positions.shape[1])]).int()
        return bounds, bounds, *[int(bounds.diff().max())] * 2

    def attend(_module, query, key, value, _mask, position_ids, scaling, **_):
        tensors = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
        flash = torch.ops.aten._flash_attention_forward
        return flash(*tensors, *bounds_of(position_ids), 0.0, True, False, scale=scaling)[0][None], None

    AttentionInterface.register("varlen", attend)


def _transformers_model(recipe, attention):
    import torch
    from transformers import AutoModelForCausalLM

    from trainer.model.adapters import new_adapter
    from trainer.model.quantisation import quantisation

    register_varlen()
    adapted = recipe.method != "full"
    dtype = torch.bfloat16 if recipe.train.precision == "bf16" and adapted else torch.float32
    model = AutoModelForCausalLM.from_pretrained(
        recipe.model,
        dtype=dtype,  # trained weights are fp32, as ours are
        attn_implementation=attention,
        device_map={"": int(os.getenv("LOCAL_RANK", 0))} if torch.cuda.is_available() else None,
        quantization_config=quantisation(dtype) if recipe.method == "qlora" else None,
    )
    # The same layers at the same ranks as ours, which for a mixture isn't what PEFT would choose.
    return {"model": model, "peft_config": new_adapter(recipe.lora, model) if adapted else None}


def _unsloth_model(recipe):
    from unsloth import FastLanguageModel

    length = recipe.train.max_length
    options = {"use_gradient_checkpointing": length > MOST_TOKENS and "unsloth", "max_seq_length": length}
    four_bits, full = recipe.method == "qlora", recipe.method == "full"
    model, _ = FastLanguageModel.from_pretrained(
        recipe.model, load_in_4bit=four_bits, full_finetuning=full, float32_mixed_precision=full, **options
    )
    if not full:
        rank, alpha = recipe.lora.rank, int(recipe.lora.alpha)
        model = FastLanguageModel.get_peft_model(model, r=rank, lora_alpha=alpha, **options)
    return {"model": model}


def train(side, recipe, folder, turns):
    if unsloth := side.startswith("unsloth"):
        os.environ.update(UNSLOTH_DISABLE_STATISTICS="1", UNSLOTH_COMPILE_LOCATION=str(folder / "compiled"))
        import unsloth  # which patches the libraries below
    import torch
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import SFTConfig, SFTTrainer

    from trainer.spec import Recipe

    recipe, settings = Recipe.model_validate_json(recipe), dict(SETTINGS[side])
    share = recipe.train.global_batch_size // int(os.getenv("WORLD_SIZE", 1))
    rows = min(settings.pop("rows") or share, share)
    if (length := recipe.train.max_length) > MOST_TOKENS // 4:
        rows = min(rows, max(1, MOST_TOKENS // length))
    if length > MOST_TOKENS:
        settings["gradient_checkpointing" if unsloth else "activation_checkpointing"] = True
    turns.wait()
    model = _unsloth_model(recipe) if unsloth else _transformers_model(recipe, settings.pop("attention"))
    config = SFTConfig(
        str(folder / "trl"),
        use_cpu=not torch.cuda.is_available(),
        bf16=recipe.train.precision == "bf16",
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
        router_aux_loss_coef=0.0,  # as ours has it
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        **settings,
    )

    class Clock(TrainerCallback):
        def on_step_begin(self, *_, **__):
            turns.begin_step()
            self.began = time.monotonic()

        def on_log(self, *_, logs, **__):
            if "loss" in logs:
                turns.end_step(float(logs["loss"]), time.monotonic() - self.began)

    trainer = SFTTrainer(
        **model,
        args=config,
        train_dataset=Dataset.from_list(json.loads((folder / "rows.json").read_text())),
        processing_class=AutoTokenizer.from_pretrained(recipe.model),
        callbacks=[Clock()],
    )
    trainer.train()
    trainer.save_model()
