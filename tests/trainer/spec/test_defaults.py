import pytest

from trainer.spec import Settings
from trainer.spec.defaults import choose

KEYS = "epochs", "global_batch_size", "learning_rate"


def chosen(rows, width=576, **keys):
    return choose(Settings.model_validate(keys), rows, width)


@pytest.mark.parametrize(
    ("rows", "epochs", "batch_size"),
    [
        (1, 20, 4),
        (14, 20, 4),
        (160, 3, 4),
        (400, 1, 4),
        (800, 1, 8),
        (1600, 1, 16),
        (10**6, 1, 16),
        (None, 1, 16),
    ],
)
def test_fewer_rows_get_smaller_batches_and_then_more_epochs(rows, epochs, batch_size):
    for task in "sft", "dpo", "kto", "reward":
        values = chosen(rows, task=task)
        assert (values["epochs"], values["global_batch_size"]) == (epochs, batch_size)


def test_small_data_takes_100_to_200_steps():
    settings = Settings()
    for rows in range(17, 3200):
        assert 100 <= settings.with_train(choose(settings, rows, 576)).train.steps(rows) <= 200


@pytest.mark.parametrize(
    ("rows", "train", "expected"),
    [
        (160, {"epochs": 1}, {"global_batch_size": 4, "learning_rate": 1e-3}),
        (160, {"max_steps": 7, "learning_rate": 1e-4}, {"global_batch_size": 4}),
        (160, {"global_batch_size": 16}, {"epochs": 10, "learning_rate": 1e-3}),
        (160, {"global_batch_size": 1}, {"epochs": 1, "learning_rate": 1e-3}),
        (3000, {"global_batch_size": 512}, {"epochs": 1, "learning_rate": 1e-3}),
        (160, dict.fromkeys(KEYS, 1), {}),
    ],
)
def test_only_what_is_omitted_is_chosen_and_it_suits_what_is_stated(rows, train, expected):
    assert chosen(rows, train=train) == expected


@pytest.mark.parametrize(
    ("width", "keys", "rate"),
    [
        (576, {}, 1e-3),
        (2048, {"method": "qlora"}, 5e-4),
        (4096, {}, 3e-4),
        (8192, {}, 2e-4),
        (None, {}, 2e-4),
        (576, {"method": "full"}, 2e-5),
        (576, {"lora": {"alpha": 8}}, 1e-3),
        (576, {"lora": {"alpha": 64}}, 5e-4),
        (576, {"lora": {"rank": 64, "rslora": True}}, 2e-4),
        (576, {"lora": {"modules_to_save": ["lm_head"]}}, 2e-4),
    ],
)
def test_only_a_plain_adapter_of_a_narrow_model_gets_a_higher_rate(width, keys, rate):
    assert chosen(160, width, **keys)["learning_rate"] == rate


@pytest.mark.parametrize(
    ("rows", "rate"), [(100, 5e-5), (4000, 2e-5), (16_000, 5e-6), (10**6, 5e-6), (None, 5e-6)]
)
def test_few_preferences_get_a_higher_rate(rows, rate):
    for task in "dpo", "kto":
        assert chosen(rows, 8192, task=task)["learning_rate"] == rate
        assert chosen(rows, 8192, task=task, method="full")["learning_rate"] == 1e-6


def test_grpo_gets_no_more_steps_for_few_rows():
    assert chosen(30, task="grpo") == dict(zip(KEYS, (1, 16, 1e-5), strict=True))
