import pytest
from datasets import Dataset
from trl import DPOConfig, DPOTrainer

from tests.fixtures.stock import TRAIN, assert_matches_stock, stock_adapter, stock_config
from tests.fixtures.training import preferences, start, write_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "trl"), [("lora", {}), ("full", {"beta": 0.05, "loss_type": "hinge", "weight_decay": 0.1})]
)
def test_ten_steps_match_stock_trl(quick_model, tmp_path, method, trl):
    rows = preferences(25)
    recipe = {
        "model": str(quick_model),
        "task": "dpo",
        "method": method,
        "data": {"train": write_rows(tmp_path / "pairs.jsonl", rows)},
        "train": TRAIN,
        "compute": {"micro_batch_size": 3},
        "trl": trl,
    }
    run = start(tmp_path / "run", recipe).succeeded()

    config = stock_config(DPOConfig, tmp_path, **trl | {"loss_type": [trl.get("loss_type", "sigmoid")]})
    data, adapter = Dataset.from_list(rows), stock_adapter(method)
    assert_matches_stock(
        run, DPOTrainer(str(quick_model), args=config, train_dataset=data, peft_config=adapter)
    )
