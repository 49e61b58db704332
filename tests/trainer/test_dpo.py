import pytest
from datasets import Dataset
from peft import LoraConfig
from trl import DPOConfig, DPOTrainer

from tests.fixtures.training import preferences, start, write_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("method", "trl"), [("lora", {}), ("full", {"beta": 0.05, "loss_type": "hinge", "weight_decay": 0.1})]
)
def test_ten_steps_match_stock_trl(quick_model, tmp_path, method, trl):
    rows = preferences(20)
    recipe = {
        "model": str(quick_model),
        "task": "dpo",
        "method": method,
        "data": {"train": write_rows(tmp_path / "pairs.jsonl", rows)},
        "train": {
            "epochs": 2,
            "global_batch_size": 4,
            "learning_rate": 1e-3,
            "precision": "fp32",
            "shuffle": False,
        },
        "compute": {"micro_batch_size": 3},
        "trl": trl,
    }
    run = start(tmp_path / "run", recipe).succeeded()

    config = DPOConfig(
        tmp_path / "stock",
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        learning_rate=1e-3,
        lr_scheduler_type="cosine",
        warmup_steps=0.03,
        seed=0,
        logging_steps=1,
        save_strategy="no",
        **trl | {"loss_type": [trl.get("loss_type", "sigmoid")]},
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if method == "lora" else None
    stock = DPOTrainer(str(quick_model), args=config, train_dataset=Dataset.from_list(rows), peft_config=lora)
    stock.train()
    expected = [line["loss"] for line in stock.state.log_history if "loss" in line]
    assert len(expected) == 10 and expected[-1] < expected[0] - 0.1
    assert run.column("loss") == pytest.approx(expected, abs=1e-3)
