import json
from pathlib import Path

import pytest

from trainer.errors import BadInput

LEAST = "model_name_or_path: org/m\ndataset: tickets\n"
FULL = """\
model_name_or_path: org/m
model_revision: 1.10
stage: sft
finetuning_type: lora
lora_rank: 4
lora_target: q_proj, v_proj
quantization_bit: 4
dataset: tickets,chats
max_samples: 50
cutoff_len: 512
val_size: 0.2
eval_strategy: steps
eval_steps: 20
per_device_train_batch_size: 2
gradient_accumulation_steps: 3
learning_rate: 3e-4
max_steps: 200
warmup_steps: 10
lr_scheduler_type: cosine
weight_decay: 1e-2
bf16: yes
save_steps: 40
report_to: wandb
template: qwen
pissa_init: true
resume_from_checkpoint:
"""
LEFT_BEHIND = {
    "template",
    "pissa_init",
    "resume_from_checkpoint",
    "chats.columns.videos",
    "chats.tags.user_tag",
}


def test_every_key_is_carried_over_or_listed(imported):
    experiment, notes = imported(FULL, devices=4)
    assert experiment == {
        "model": "org/m@1.10",
        "task": "sft",
        "method": "qlora",
        "lora": {"rank": 4, "alpha": 8, "targets": ["q_proj", "v_proj"]},
        "data": {
            "train": [{"path": f"data/{name}", "max_rows": 50} for name in ("tickets.json", "chats.jsonl")],
            "eval_fraction": 0.2,
        },
        "train": {
            "max_length": 512,
            "max_steps": 200,
            "global_batch_size": 24,
            "learning_rate": 3e-4,
            "schedule": "cosine",
            "warmup_ratio": 0.05,
            "precision": "bf16",
            "seed": 42,
        },
        "eval": {"every_steps": 20},
        "checkpoint": {"every_steps": 40},
        "trl": {"report_to": ["wandb"], "weight_decay": 0.01},
    }
    assert {key for key, note in notes.items() if "not carried over" in note} == LEFT_BEHIND
    assert notes["pissa_init"].startswith("peer/train.yaml:25: pissa_init")


def test_no_key_can_be_removed_without_a_trace(imported):
    whole = imported(FULL)
    for line in FULL.splitlines(keepends=True):
        key = line.partition(":")[0]
        defaults = ("stage", "finetuning_type", "eval_strategy")
        if key not in ("model_name_or_path", "dataset", *defaults):
            assert key in whole[1] or imported(FULL.replace(line, ""))[0] != whole[0], key


def test_omitted_keys_keep_the_peers_defaults_not_ours(imported):
    experiment, notes = imported(LEAST)
    assert experiment["lora"] == {"rank": 8, "alpha": 16, "targets": "all-linear"}
    assert experiment["train"] == {
        "max_length": 2048,
        "epochs": 3,
        "global_batch_size": 8,
        "learning_rate": 5e-5,
        "schedule": "linear",
        "warmup_ratio": 0,
        "seed": 42,
    }
    assert "pass --devices" in notes["per_device_train_batch_size"]


def test_a_file_saved_on_windows_imports_the_same(imported):
    assert imported("\ufeff---\r\n" + FULL.replace("\n", "\r\n"))[0] == imported(FULL)[0]


def test_dpo_keeps_its_beta_and_says_when_its_loss_is_not_there(imported):
    experiment, notes = imported(LEAST + "stage: dpo\npref_beta: 0.3\npref_loss: simpo")
    assert (experiment["task"], experiment["trl"]) == ("dpo", {"beta": 0.3})
    assert "not carried over" in notes["pref_loss"]


def test_dataset_info_gives_the_columns_and_the_hubs_split(imported):
    experiment, _ = imported(LEAST.replace("tickets", "renamed"))
    assert experiment["data"]["columns"] == {"prompt": "body", "completion": "reply"}
    experiment, notes = imported(LEAST.replace("tickets", "remote") + "eval_dataset: chats")
    sample = {"path": "hf://org/d?config=en&split=train_sft", "max_rows": 5}
    assert experiment["data"] == {"train": [sample], "eval": "data/chats.jsonl"}
    assert "remote.num_samples" in notes
    assert imported(LEAST.replace("tickets", "tickets,renamed"))[0]["data"]["train"] == [
        "data/tickets.json",
        {"path": "data/tickets.json", "columns": {"prompt": "body", "completion": "reply"}},
    ]


def test_dataset_info_is_found_above_the_file_or_where_it_is_said_to_be(imported):
    beside = {
        "factory/sets/dataset_info.json": '{"tickets": {"file_name": "t.csv"}}',
        "factory/sets/t.csv": "text",
    }
    above, _ = imported(LEAST + "dataset_dir: sets", "factory/examples/lora/a.yaml", beside)
    assert above == imported(LEAST, dataset_dir=Path("factory/sets"))[0]
    assert above["data"]["train"] == "factory/sets/t.csv"


def test_without_dataset_info_the_files_are_guessed_and_it_says_so(imported):
    experiment, notes = imported(LEAST + "dataset_dir: sets", beside={"sets/tickets.jsonl": "{}"})
    assert experiment["data"]["train"] == "sets/tickets.jsonl"
    assert "was not found" in notes["dataset"]


def test_deepspeeds_stage_and_offloading_are_carried_over(imported):
    zero = {"stage": 3, "offload_optimizer": {"device": "cpu", "pin_memory": True}, "overlap_comm": True}
    beside = {"peer/ds.json": "\ufeff" + json.dumps({"zero_optimization": zero})}
    experiment, notes = imported(LEAST + "deepspeed: examples/ds.json", beside=beside)
    assert experiment["compute"] == {"sharding": "zero3", "offload": True}
    assert {
        "zero_optimization.overlap_comm",
        "zero_optimization.offload_optimizer.pin_memory",
    } <= notes.keys()


def test_a_missing_deepspeed_file_is_judged_by_its_name(imported):
    experiment, notes = imported(LEAST + "deepspeed: ds_z2_config.json")
    assert experiment["compute"] == {"sharding": "zero2"} and "was not found" in notes["deepspeed"]


def test_what_check_would_refuse_is_left_behind_with_the_reason(imported):
    experiment, notes = imported(LEAST + "quantization_bit: 4\ndeepspeed: ds_z3.json")
    assert "compute" not in experiment and "can't shard 4-bit weights" in notes["deepspeed"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LEAST + "stage: ppo", "train.yaml:3: stage: there is no task for 'ppo'"),
        (LEAST + "finetuning_type: freeze", "there is no method 'freeze'"),
        (
            LEAST + "learning_rate: fast\ncutoff_len: [1]",
            r"(?s)4: cutoff_len: must be a whole.*3: learning_rate",
        ),
        (LEAST + "learning_rate: .nan", "must be a number"),
        (LEAST + "lora_rank: 0", "3: lora_rank: as lora.rank, it must be greater than 0"),
        (LEAST + "dataset: chats", "is also set on line 2"),
        (LEAST.replace("tickets", "tikets"), "has no 'tikets'; did you mean 'tickets'"),
        ("dataset: tickets", "model_name_or_path: is required"),
        ("colour: blue", "give a LLaMA-Factory or TRL YAML file"),
        ("# nothing", "is empty"),
        ("- a", "must hold lines of the form"),
        ("a: &a [*a]", "an alias holds itself"),
    ],
)
def test_a_file_that_cannot_be_imported_is_bad_input(imported, text, message):
    with pytest.raises(BadInput, match=message):
        imported(text)


def test_a_column_of_images_is_carried_over(imported):
    info = '{"tickets": {"file_name": "tickets.json", "columns": {"images": "scans"}}}'
    experiment, _ = imported(LEAST, beside={"data/dataset_info.json": info})
    assert experiment["data"]["columns"] == {"images": "scans"}


def test_the_settings_of_images_are_carried_over_or_placed(imported):
    beside = {
        "data/dataset_info.json": '{"tickets": {"file_name": "tickets.json", "columns": {"images": "x"}}}'
    }
    text = LEAST + "freeze_vision_tower: false\nimage_max_pixels: 9000\nmedia_dir: scans"
    experiment, notes = imported(text, beside=beside)
    assert experiment["images"] == {"train_tower": True} and "images.processor" in notes["image_max_pixels"]
    assert "move the images from scans/ to data/" in notes["media_dir"]
    experiment, notes = imported(text.replace("/m", "/Qwen3-VL-2B").replace("scans", "data"), beside=beside)
    assert experiment["images"] == {"train_tower": True, "processor": {"max_pixels": 9000}}
    assert not notes.keys() & {"image_max_pixels", "media_dir"}


@pytest.mark.parametrize(
    ("settings", "block", "expected"),
    [
        ("default_system: Be kind.", "data", {"train": "data/tickets.json", "system": "Be kind."}),
        (
            "use_dft_loss: true\nmoe_aux_loss_coef: 0.1",
            "trl",
            {"loss_type": "dft", "router_aux_loss_coef": 0.1},
        ),
        (
            "val_size: 0.1\nload_best_model_at_end: true\n"
            "metric_for_best_model: eval_loss\nearly_stopping_steps: 2",
            "eval",
            {"best": "loss", "patience": 2},
        ),
    ],
)
def test_settings_that_have_other_names_here(imported, settings, block, expected):
    experiment, notes = imported(LEAST + settings)
    assert experiment[block] == expected and list(notes) == ["per_device_train_batch_size"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("default_system: Hi\ntemplate: empty", "data.prompt"),
        ("early_stopping_steps: 2", "nothing to evaluate on"),
        ("load_best_model_at_end: true\nval_size: 0.1\nmetric_for_best_model: bleu", "set eval.best"),
        ("freeze_multi_modal_projector: false", "images.train_tower"),
        ("interleave_probs: 0.5", "`weight`"),
        ("auto_find_batch_size: true", "compute.micro_batch_size"),
        ("stage: pt", "split into rows"),
    ],
)
def test_a_note_names_the_nearest_setting(imported, settings, words):
    assert words in imported(LEAST + settings)[1][settings.partition(":")[0]]
