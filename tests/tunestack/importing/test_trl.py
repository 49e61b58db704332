import json

import pytest

LEAST = "model_name_or_path: org/m\ndataset_name: org/d\n"


@pytest.mark.slow
@pytest.mark.parametrize("task", ["sft", "dpo", "kto", "reward", "grpo"])
def test_omitted_keys_keep_the_installed_trls_defaults(imported, task):
    import trl

    config = getattr(trl, "RewardConfig" if task == "reward" else f"{task.upper()}Config")
    rewards = "reward_funcs: [rewards.correct]" * (task == "grpo")
    experiment, _ = imported(f"{LEAST}use_peft: true\n{rewards}", f"{task}.yaml")
    train, lora, model = experiment["train"], experiment["lora"], trl.ModelConfig
    assert experiment["task"] == task
    assert (train["learning_rate"], train["epochs"], train["seed"], train["schedule"]) == (
        config.learning_rate,
        config.num_train_epochs,
        config.seed,
        config.lr_scheduler_type,
    )
    assert (
        train["global_batch_size"] * getattr(config, "num_generations", 1)
        == config.per_device_train_batch_size
    )
    assert (lora["rank"], lora["alpha"], lora["dropout"]) == (
        model.lora_r,
        model.lora_alpha,
        model.lora_dropout,
    )


def test_without_use_peft_all_weights_are_trained(imported):
    experiment, notes = imported(LEAST + "lora_r: 4")
    assert experiment["method"] == "full" and "lora" not in experiment
    assert "use_peft is off" in notes["lora_r"]


def test_the_data_sets_config_splits_and_text_column(imported):
    keys = "dataset_config: en\ndataset_test_split: dev\neval_strategy: epoch\ndataset_text_field: body"
    assert imported(LEAST + keys)[0]["data"] == {
        "train": "hf://org/d?config=en",
        "eval": "hf://org/d?config=en&split=dev",
        "columns": {"text": "body"},
    }


def test_a_handbook_recipe_keeps_its_mixture_and_template(imported):
    template = "{% for m in messages %}\n  {{ '<|x|>\n' + m['content'] }} \n{% endfor %}"
    experiment, notes = imported(
        f"model_name_or_path: org/m\nchat_template: {json.dumps(template)}\nmax_seq_length: 99\n"
        "dataset_mixture:\n  datasets:\n  - {id: org/a, config: default, split: train_sft}\n"
        "  - {id: org/b, weight: 0.5}\n  test_split_size: 0.1\n  seed: 0\n"
    )
    assert experiment["data"] == {
        "train": ["hf://org/a?split=train_sft", {"path": "hf://org/b", "weight": 0.5}],
        "eval_fraction": 0.1,
        "chat_template": template,
    }
    assert experiment["train"]["max_length"] == 99
    assert "dataset_mixture.seed" in notes


def test_the_handbooks_earlier_mixer(imported):
    text = "model_name_or_path: org/m\nbeta: 0.01\n"
    text += "dataset_mixer: {org/a: 1.0}\ndataset_splits: [train_p, test_p]"
    experiment, _ = imported(text)
    assert (experiment["task"], experiment["trl"]) == ("dpo", {"beta": 0.01})
    assert experiment["data"] == {"train": "hf://org/a?split=train_p", "eval": "hf://org/a?split=test_p"}


def test_local_files_in_a_mixture(imported):
    text = "model_name_or_path: org/m\ndatasets:\n- {path: json, data_files: data/chats.jsonl}"
    assert imported(text)[0]["data"] == {"train": "data/chats.jsonl"}


def test_grpos_batch_is_counted_in_prompts(imported):
    keys = "reward_funcs: [correct]\nnum_generations: 4\nper_device_train_batch_size: 16\ntemperature: 0.7"
    experiment, _ = imported(LEAST + keys, devices=2)
    assert experiment["train"]["global_batch_size"] == 8
    assert experiment["trl"] == {"num_generations": 4, "temperature": 0.7}
    assert experiment["rewards"] == ["rewards.py:correct"]


def test_variables_are_carried_over_but_never_a_secret(imported):
    experiment, notes = imported(LEAST + "env: {WANDB_PROJECT: 007, HF_TOKEN: hunter2, RANK: 0, HF_HOME: /x}")
    assert experiment["env_vars"] == {"WANDB_PROJECT": "007"}
    assert {"env.HF_TOKEN", "env.RANK", "env.HF_HOME"} <= notes.keys() and "hunter2" not in str(notes)


@pytest.mark.parametrize(
    "line",
    [
        "lr_scheduler_type: polynomial",
        "optim: adafactor",
        "warmup_steps: 100",
        "packing: true",
        "eval_steps: 10",
        "save_steps: 0.1",
        "report_to: [comet_ml]",
        "max_length: null",
        "do_train: false",
    ],
)
def test_a_value_with_no_counterpart_is_listed(imported, line):
    assert "not carried over" in imported(LEAST + line)[1][line.partition(":")[0]]


@pytest.mark.parametrize(
    ("settings", "length"),
    [
        ("", 1024),
        ("max_length: null", None),
        ("reward_funcs: [correct]", None),
        ("reward_funcs: [correct]\nmax_prompt_length: 300", 300),
    ],
)
def test_rows_are_cut_only_where_trl_cuts_them(imported, settings, length):
    assert imported(LEAST + settings)[0]["train"].get("max_length") == length
