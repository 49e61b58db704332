"""Explains why another tool's key has no counterpart, and what happens instead."""

from fnmatch import fnmatch

from trainer.spec.trl import SET_BY

_REASONS = {
    "results go to the run folder": "output_dir overwrite_output_dir logging_dir",
    "every step is logged, to metrics.jsonl": "logging_* log_* disable_tqdm",
    "`tunestack report` draws the curves": "plot_loss",
    "a run uploads nothing to the hub; `tunestack push` does": "push_to_hub hub_*",
    "a run resumes from its own checkpoints": "*resume_from_checkpoint* save_only_model",
    "rows are prepared once on each node": (
        "overwrite_cache preprocessing_* dataset_num_proc dataset_processes "
        "tokenized_path dataloader_* streaming dataset_prepared_path"
    ),
    "an unused column is dropped, but a label, mask or weight must be listed in data.ignore_columns": (
        "remove_unused_columns"
    ),
    "each entry of data.train takes a `weight`": "mix_strategy interleave_probs",
    "the entry of data.eval takes `max_rows`": "max_eval_samples",
    "train.seed seeds everything": "seed data_seed",
    "rows are shuffled in each epoch; see train.shuffle": "shuffle_* curriculum_sampling",
    "train.max_length limits the whole row": (
        "max_prompt_len* max_seq_length eval_sequence_len excess_length_strategy"
    ),
    "set train.global_batch_size to the rows of a step": "batch_size",
    "name the column in data.columns": "field field_human field_model dataset_prompt_column",
    "a turn's reasoning is read from reasoning_content, reasoning, thinking or a <think> block": (
        "field_thinking template_thinking_key split_thinking"
    ),
    "give the template's arguments in a row's chat_template_kwargs": "enable_thinking chat_template_kwargs",
    "one template serves all entries; set data.chat_template": "chat_template chat_template_jinja",
    "tools are written as the chat template says; see data.chat_template": "tool_format",
    "set the processor's own settings, such as `size`, in images.processor": (
        "image_*_pixels image_size image_resize_algorithm image_do_* crop_to_patches processor_kwargs"
    ),
    "an image's path starts at its data file's folder, and must stay within it": "media_dir",
    "held-out answers are scored by eval.scores; see also eval.max_new_tokens": (
        "predict_with_generate do_predict compute_accuracy do_causal_lm_eval eval_causal_lm_metrics "
        "max_new_tokens eval_max_new_tokens generate_samples generation_max_*"
    ),
    "add `sft` to trl.loss_type, with this weight in trl.loss_weights": "pref_ftx rpo_alpha",
    "add `bco_pair` to trl.loss_type, with this weight in trl.loss_weights": "pref_bco_weight",
    "a reward model is named in `rewards`, as run://NAME": "reward_model_name_or_path",
    "`tunestack merge` and `tunestack export` do that after the run": "export_* merge_lora",
    "method: qlora decides how the weights are quantized": (
        "quantization_method quantization_type double_quantization bnb_* use_bnb_nested_quant"
    ),
    "list HF_TOKEN under `secrets` in the environment's file": "hf_hub_token hf_use_auth_token",
    "list the tokens in special_tokens": "new_special_tokens_config",
    "it is chosen for the hardware; see `compute`": (
        "per_device_eval_batch_size attn_implementation flash_attn gradient_checkpointing_kwargs ddp_* fsdp* "
        "use_liger_kernel enable_liger_kernel use_unsloth lora_*_kernel *_attention liger_* eval_batch_size"
    ),
    "a batch is counted in rows, not packs; raise train.global_batch_size to keep its tokens": "*packing*",
    "only the assistant's turns are trained": "train_on_prompt",
    "turns end as the chat template says, and the tokenizer's own tokens keep their roles": (
        "eot_tokens bos_token eos_token pad_token unk_token"
    ),
    "the embeddings grow whenever special_tokens needs it": "resize_vocab",
    "to train whole layers beside an adapter, list them in lora.modules_to_save": "unfrozen_parameters",
    "the model's own files say it": "model_type tokenizer_type processor_type",
    "an answer is trained as its column has it, and ends in a stop token": (
        "chosen_format rejected_format completion_format"
    ),
    "to word the prompt, set data.prompt": "format no_input_format prompt_format system_format input_format",
    "for a system prompt, set data.system": "system_prompt",
    "to start from an adapter, name it as `model`": "adapter_name_or_path lora_model_dir",
    "DeepSpeed's settings are derived from compute.sharding and `train`": (
        "stage3_* zero_* zero3_* *_bucket_size allgather_* reduce_scatter overlap_comm contiguous_gradients "
        "sub_group_size round_robin_gradients train_batch_size train_micro_batch_size_per_gpu "
        "optimizer scheduler"
    ),
    "the pod is made from the environment's file and compute.pool": (
        "affinity image imagePull* nodeSelector ports resources* restartPolicy securityContext "
        "serviceAccount* tolerations volume* workingDir"
    ),
    "list secrets under `secrets` in the environment's file, and other variables under env_vars": "envFrom",
}


def reason(key: str) -> str:
    fitting = (why for why, patterns in _REASONS.items() if any(fnmatch(key, p) for p in patterns.split()))
    return next(fitting, f"see {SET_BY[key]}" if key in SET_BY else "tunestack has no such setting")
