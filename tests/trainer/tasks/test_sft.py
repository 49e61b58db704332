"""One process, LoRA: the numbers against plain transformers and stock TRL, and what the run leaves behind."""

import json

import pytest
from peft import AutoPeftModelForCausalLM, LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

from tests.fixtures.training import assert_same_run, chats, plain_loss, start, write_rows
from trainer import variables
from trainer.spec import Recipe
from trainer.tokenize import prepare

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def recipe(quick_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    rows = chats(23)
    return {
        "model": str(quick_model),
        "data": {
            "train": write_rows(folder / "a.jsonl", rows[:20]),
            "eval": write_rows(folder / "b.jsonl", rows[20:]),
        },
        "train": {
            "epochs": 2,
            "global_batch_size": 4,
            "learning_rate": 1e-2,
            "precision": "fp32",
            "shuffle": False,
            "warmup_ratio": 0,
        },
    }


@pytest.fixture(scope="module")
def data(recipe, tmp_path_factory):
    tokenizer = AutoTokenizer.from_pretrained(recipe["model"])
    return prepare(Recipe.model_validate(recipe), tokenizer, tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def run(recipe, tmp_path_factory):
    return start(
        tmp_path_factory.mktemp("runs") / "lora", recipe, trl={"report_to": "tensorboard"}
    ).succeeded()


def test_the_first_losses_are_what_plain_transformers_computes(run, data, quick_model):
    model = AutoModelForCausalLM.from_pretrained(quick_model)
    assert run.metrics[0]["loss"] == pytest.approx(plain_loss(model, data.train[:4]), abs=1e-4)
    assert run.json("result.json")["eval_loss_before"] == pytest.approx(
        plain_loss(model, data.eval[:]), abs=1e-4
    )


def test_ten_steps_match_stock_trl(run, data, quick_model, tmp_path):
    config = SFTConfig(
        tmp_path,
        use_cpu=True,
        bf16=False,
        activation_checkpointing=False,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        train_sampling_strategy="sequential",
        learning_rate=1e-2,
        lr_scheduler_type="cosine",
        seed=0,
        logging_steps=1,
        save_strategy="no",
    )
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    stock = SFTTrainer(str(quick_model), config, train_dataset=data.train, peft_config=lora)
    stock.train()
    expected = [line["loss"] for line in stock.state.log_history if "loss" in line]
    assert len(expected) == 10
    assert run.column("loss") == pytest.approx(expected, abs=1e-3)


def test_plain_peft_loads_the_adapter_that_was_trained(run, data):
    result = run.json("result.json")
    model = AutoPeftModelForCausalLM.from_pretrained(run.folder / "model")
    assert plain_loss(model, data.eval[:]) == pytest.approx(result["eval_loss_after"], abs=1e-4)
    assert result["eval_loss_after"] < result["eval_loss_before"] - 0.5
    assert "library_name: peft" in (run.folder / "model/README.md").read_text()


def test_metrics_hold_each_step_and_an_evaluation_for_each_epoch(run, data):
    assert run.column("step") == list(range(1, 11))
    assert run.json("run.json")["steps"] == 10
    assert [line["step"] for line in run.metrics if "eval_loss" in line] == [5, 10]
    assert run.metrics[0]["tokens"] == sum(map(len, data.train[:4]["input_ids"]))
    assert max(run.column("learning_rate")) == pytest.approx(1e-2)
    assert all(seconds > 0 for seconds in run.column("seconds"))


def test_held_out_prompts_are_answered_before_and_after(run):
    samples = run.json("result.json")["samples"]
    assert [sample["reference"] for sample in samples] == [
        row["messages"][2]["content"] for row in chats(23)[20:]
    ]
    assert all(sample["before"] != sample["after"] for sample in samples)
    assert "Describe thing 20." in run.output


def test_tensorboard_gets_the_losses(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run.folder / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(run.column("loss"))


def test_without_a_compiler_the_run_is_the_same_and_says_that_it_is_slower(run, recipe, tmp_path):
    other = start(tmp_path / "run", recipe, environment={"CXX": str(tmp_path / "absent")}).succeeded()
    assert "ours need g++" in other.output
    assert other.json("run.json")["attention"] == "sdpa"
    assert_same_run(other, run)


def test_an_argument_that_needs_padded_rows_takes_the_plain_path(recipe, tmp_path):
    run = start(tmp_path / "run", recipe, trl={"neftune_noise_alpha": 5}).succeeded()
    assert "plain path, which is slower: trl.neftune_noise_alpha" in run.output
    assert not run.json("run.json")["fast_path"]


def test_a_finished_run_is_left_alone(run, recipe):
    assert start(run.folder, recipe).succeeded().output == ""


def test_a_loss_that_is_not_finite_ends_the_run_without_a_result(recipe, tmp_path):
    run = start(tmp_path / "run", recipe, train={"learning_rate": 1e30}, checkpoint={"every_steps": 1})
    assert "lower train.learning_rate" in run.refused()
    assert not (run.folder / "result.json").exists() and not (run.folder / "model").exists()
    json.dumps(run.metrics, allow_nan=False)


def test_a_missing_gpu_is_an_error(recipe, tmp_path):
    run = start(tmp_path / "run", recipe, environment={variables.GPUS: "64"}).wait()
    assert run.codes == [1]
    assert "given 64 GPU(s)" in run.output
    assert not run.folder.exists()


def test_an_argument_that_trl_refuses_is_bad_input(recipe, tmp_path):
    assert "error: trl: " in start(tmp_path / "run", recipe, trl={"router_aux_loss_coef": 0.1}).refused()


def test_a_misspelt_layer_is_refused_with_the_nearest(recipe, tmp_path):
    run = start(tmp_path / "run", recipe, lora={"targets": "q_proj, vproj"})
    assert "no layer 'vproj' to adapt; did you mean 'v_proj'?" in run.refused()
