"""SFT on images: the loss is that of the plain libraries, on any layout, and the result sees too."""

import json
import re

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.fixtures.images import SEEING, picture_rows, save_seeing
from tests.fixtures.training import as_if_killed, assert_same_run, reworded, start, write_rows
from trainer.chat.tokenizer import load_tokenizer
from trainer.local.finished import FinishedRun
from trainer.sources.locations import resolve_model
from trainer.spec import Recipe
from trainer.tokenize import prepare
from trainer.tokenize.image_encoder import HASHES
from tunestack.results import chat, score

pytestmark = pytest.mark.models
TOWER = "vision|visual|projector|connector"


@pytest.fixture(scope="module")
def recipe(small_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pictures")
    rows = write_rows(folder / "rows.jsonl", picture_rows(folder, 5))
    return {
        "model": str(save_seeing(folder / "model", small_tokenizer, "idefics3")),
        "data": {"train": rows, "eval": reworded(rows)},
        # The second step has one row, without an image.
        "train": {
            "epochs": 2,
            "global_batch_size": 4,
            "learning_rate": 3e-3,
            "precision": "fp32",
            "shuffle": False,
        },
        "eval": {"scores": ["exact_match"], "max_new_tokens": 4, "every_steps": 9},
    }


def predictions(run):
    return [json.loads(line) for line in (run.folder / "predictions.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("family", SEEING)
def test_a_familys_loss_is_the_plain_models_on_each_row_alone(small_tokenizer, recipe, tmp_path, family):
    recipe = recipe | {"model": str(save_seeing(tmp_path / "model", small_tokenizer, family))}
    changes = {"train": {"max_steps": 1, "global_batch_size": 5}, "compute": {"micro_batch_size": 5}}
    run = start(tmp_path / "run", recipe, **changes).succeeded()
    assert "the rows have images" in run.output and not [key for key in run.weights if re.search(TOWER, key)]

    tokenizer = load_tokenizer(Recipe(**recipe), resolve_model(recipe["model"]))
    data = prepare(Recipe(**recipe), tokenizer, tmp_path)
    model, loss, labelled = AutoModelForImageTextToText.from_pretrained(recipe["model"]), 0, 0
    for row, written in zip(data.train, picture_rows(tmp_path, 5), strict=True):
        parts = [{"type": "image"}] * len(written["images"]) + [{"type": "text", "text": written["question"]}]
        answer = [{"type": "text", "text": written["answer"]}]
        turns = [{"role": "user", "content": parts}, {"role": "assistant", "content": answer}]
        images = [[Image.open(tmp_path / name) for name in written["images"]]] if row[HASHES] else None
        text = tokenizer.apply_chat_template(turns, tokenize=False)
        inputs = data.image_encoder.processor(
            text=[text], images=images, add_special_tokens=False, return_tensors="pt"
        )
        ids = inputs["input_ids"][0].tolist()
        assert ids[: len(row["input_ids"])] == row["input_ids"][: len(ids)]
        assert (
            tokenizer.decode([label for label in row["labels"] if label >= 0])
            .strip()
            .startswith(written["answer"])
        )
        labels = torch.tensor(row["labels"][1:])
        logits = model(**inputs).logits[0, : len(labels)]
        loss += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        labelled += int((labels >= 0).sum())
    assert run.column("loss") == pytest.approx([loss / labelled], abs=1e-4)


@pytest.mark.parametrize(
    ("method", "train_tower", "sharding"),
    [("lora", False, "zero3"), ("full", True, "zero3"), ("lora", True, "fsdp"), ("lora", True, "ddp")],
)
def test_micro_batches_ranks_and_a_stop_change_nothing(recipe, tmp_path, method, train_tower, sharding):
    recipe = recipe | {
        "method": method,
        "images": {"train_tower": train_tower},
        "checkpoint": {"every_steps": 1, "keep": 9},
    }
    alone = start(tmp_path / "alone", recipe, compute={"micro_batch_size": 4}).succeeded()
    compute = {"sharding": sharding, "micro_batch_size": 1}
    two = start(as_if_killed(alone, tmp_path / "two", 1), recipe, 2, compute=compute).succeeded()
    assert "resuming after step 1" in two.output
    assert_same_run(two, alone)
    assert predictions(two) == predictions(alone)
    parameters = alone.json("run.json")["parameters"]
    if method == "full":
        assert parameters["trained"] == parameters["total"]
    else:
        assert (
            any(w.any() for key, w in alone.weights.items() if re.search(f"({TOWER}).*lora_B", key))
            == train_tower
        )


def test_the_result_keeps_the_processors_settings_and_chat_and_score_see_as_the_run_did(
    recipe, tmp_path, monkeypatch
):
    images = {"processor": {"do_image_splitting": "false"}}
    run = start(tmp_path / "run", recipe, method="full", images=images, train={"epochs": 1}).succeeded()
    assert AutoProcessor.from_pretrained(run.folder / "model").image_processor.do_image_splitting is False
    expected = predictions(run)
    assert (
        expected[0]["prompt"] == "<image>Describe thing. So"
        and len({row["after"] for row in expected[::2]}) > 1
    )

    conversation, said = chat.begin(FinishedRun.at(run.folder), False, None, 4, 0), []
    conversation.attach(tmp_path / picture_rows(tmp_path, 1)[0]["images"][0])
    assert conversation.answer("Describe thing. So", said.append).text == expected[0]["after"]
    conversation.answer("And now?", said.append)  # with the image in its history

    monkeypatch.setenv("TUNESTACK_PATHS", "{}")  # which scoring sets
    score.plan_scoring(run.folder, None, [], None).run()
    assert predictions(run) == expected
