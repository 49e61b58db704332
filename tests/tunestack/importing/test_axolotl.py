import pytest

from trainer.errors import BadInput

LEAST = "base_model: org/m\nlearning_rate: 3e-4\n"
ONE_SET = LEAST + "datasets: [{path: org/d, type: chat_template}]\n"


def test_omitted_keys_keep_axolotls_defaults(imported):
    experiment, notes = imported(ONE_SET)
    assert experiment == {
        "model": "org/m",
        "task": "sft",
        "method": "full",
        "data": {"train": "hf://org/d"},
        "train": {
            "max_length": 512,
            "epochs": 1,
            "global_batch_size": 1,
            "learning_rate": 3e-4,
            "schedule": "cosine",
            "warmup_ratio": 0.03,
            "seed": 42,
        },
    }
    assert list(notes) == ["micro_batch_size"]


def test_every_key_is_carried_over_or_listed_under_its_own_name(imported):
    settings = (
        "adapter: qlora\nload_in_4bit: true\nlora_r: 8\nlora_alpha: 4\nlora_target_modules: [q_proj]\n"
        "micro_batch_size: 2\ngradient_accumulation_steps: 3\nbf16: auto\nval_set_size: 0.1\n"
        "saves_per_epoch: 1\nwandb_project: bread\nsample_packing: false\nchat_template: chatml\n"
        "optimizer: muon\nevals_per_epoch: 3\ntrain_on_inputs: true\nplugins: [a.B]\nfsdp: [full_shard]\n"
    )
    experiment, notes = imported(ONE_SET + settings, devices=2)
    assert (experiment["method"], experiment["lora"]) == (
        "qlora",
        {"rank": 8, "alpha": 4, "targets": ["q_proj"]},
    )
    assert experiment["data"] == {"train": "hf://org/d", "eval_fraction": 0.1, "chat_template": "chatml"}
    assert experiment["train"]["global_batch_size"] == 12 and experiment["checkpoint"] == {"every_epochs": 1}
    assert (experiment["trl"], experiment["env_vars"]) == (
        {"report_to": ["wandb"]},
        {"WANDB_PROJECT": "bread"},
    )
    left = {key for key, note in notes.items() if "not carried over" in note}
    assert left == {"optimizer", "evals_per_epoch", "train_on_inputs", "plugins", "fsdp"}
    assert "train.yaml:17: optimizer" in notes["optimizer"]


def test_data_sets_become_a_mixture_with_their_own_columns(imported):
    sets = """datasets:
- {path: data/tickets.json, ds_type: json, type: {field_instruction: body, field_output: reply, format: x}}
- {path: org/d, name: en, split: "sft[:500]", type: chat_template, roles: {user: [customer]}}
- {path: org/books, split: "train[:10%]", type: completion, field: page}
test_datasets:
- {path: json, data_files: data/chats.jsonl, type: chat_template, message_field_training: keep}
"""
    experiment, notes = imported(LEAST + sets)
    assert experiment["data"] == {
        "train": [
            {"path": "data/tickets.json", "columns": {"prompt": "body", "completion": "reply"}},
            {"path": "hf://org/d?config=en&split=sft", "max_rows": 500},
            {"path": "hf://org/books", "columns": {"text": "page"}, "weight": 0.1},
        ],
        "eval": "data/chats.jsonl",
    }
    listed = (
        "datasets.0.type.format datasets.1.roles.user datasets.2.split test_datasets.0.message_field_training"
    )
    assert notes.keys() == {*listed.split(), "micro_batch_size"}


@pytest.mark.parametrize(
    ("settings", "task", "trl"),
    [
        ("rl: ipo\nrl_beta: 0.2", "dpo", {"beta": 0.2, "loss_type": ["ipo"]}),
        (
            "rl: grpo\ntrl: {reward_funcs: [rewards.correct], num_generations: 4}",
            "grpo",
            {"num_generations": 4},
        ),
    ],
)
def test_preference_and_reward_tuning(imported, settings, task, trl):
    experiment, _ = imported(ONE_SET + settings)
    assert (experiment["task"], experiment["trl"]) == (task, trl)


def test_fsdp_is_kept_with_its_offload(imported):
    experiment, _ = imported(ONE_SET + "fsdp_config: {offload_params: true}")
    assert experiment["compute"] == {"sharding": "fsdp", "offload": True}


def test_a_manifest_that_runs_axolotl(imported):
    container = "{name: a, command: [axolotl, train, settings.yml]}"
    job = f"apiVersion: batch/v1\nkind: Job\nspec: {{template: {{spec: {{containers: [{container}]}}}}}}"
    experiment, _ = imported(job, beside={"peer/settings.yml": ONE_SET})
    assert experiment["data"] == {"train": "hf://org/d"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ONE_SET + "rl: orpo", "rl: there is no task for 'orpo'"),
        (LEAST, "datasets: is required"),
        (ONE_SET + "num_epochs: many", "num_epochs: must be a number"),
    ],
)
def test_what_cannot_be_imported_is_refused(imported, text, message):
    with pytest.raises(BadInput, match=message):
        imported(text)


@pytest.mark.parametrize(
    ("kind", "task", "data"),
    [
        (
            "{field_instruction: Ask me, field_input: doc, field_output: reply,"
            " system_prompt: 'Be {brief}. ', format: '[{input}] {instruction} {{x}}: '}",
            "",
            {"columns": {"completion": "reply"}, "prompt": "Be {{brief}}. [{doc}] {Ask me} {{x}}: "},
        ),
        (
            "{field_system: system, format: 'A {instruction}', no_input_format: 'B {instruction}'}",
            "",
            {"prompt": "B {instruction}"},
        ),
        (
            "{field_prompt: q, field_system: role, prompt_format: '{system}|{prompt}|', field_chosen: best}",
            "rl: dpo",
            {"columns": {"chosen": "best"}, "prompt": "{role}|{q}|"},
        ),
    ],
)
def test_a_format_becomes_the_whole_prompt(imported, kind, task, data):
    experiment, _ = imported(f"{LEAST}datasets: [{{path: org/d, type: {kind}}}]\n{task}")
    assert experiment["data"] == {"train": "hf://org/d", "chat_template": "none", **data}


def test_beside_conversations_a_format_is_its_entrys_own(imported):
    sets = "datasets: [{path: org/a, type: {format: 'Do {instruction}'}}, {path: org/b, type: chat_template}]"
    experiment, notes = imported(LEAST + sets)
    assert experiment["data"] == {
        "train": [{"path": "hf://org/a", "prompt": "Do {instruction}"}, "hf://org/b"]
    }
    assert "chat template" in notes["datasets.0.type"]


@pytest.mark.parametrize(
    ("sets", "data"),
    [
        ("datasets: [{path: org/d, type: {system_prompt: Be kind.}}]", {"system": "Be kind."}),
        (
            "datasets: [{path: org/d, type: summarizetldr}]",
            {"columns": {"completion": "summary"}, "prompt": "{article}"},
        ),
        ("pretraining_dataset: org/d", {"columns": {"text": "text"}}),
        ("pretraining_dataset: [{path: org/d, text_column: page}]", {"columns": {"text": "page"}}),
    ],
)
def test_other_kinds_of_data_set(imported, sets, data):
    assert imported(LEAST + sets)[0]["data"] == {"train": "hf://org/d", **data}
