"""Images in the forecast: their tokens, the tower's work, and what `check` finds."""

import json

import pytest
from transformers import AutoTokenizer

from stacks.workloads.workload import Workload
from tests.fixtures.images import SEEING, png, save_seeing
from trainer.datasets.images import RowImage
from trainer.sizing.images import FRAME_TOKENS, image_tokens
from trainer.sizing.parameters import trained_parameters
from trainer.sources.locations import resolve_model
from trainer.tokenize.image_encoder import ImageEncoder
from tunestack.plan.forecast.models import ModelFinder
from tunestack.plan.forecast.run import Forecast

pytestmark = pytest.mark.models


@pytest.mark.parametrize("family", SEEING)
def test_an_images_tokens_are_close_to_those_of_the_familys_processor(workspace, small_tokenizer, family):
    folder = save_seeing(workspace.root / "model", small_tokenizer, family)
    workspace.experiment(model="model")
    settings = ModelFinder(offline=True).of(workspace.load()).processor
    tokenizer = AutoTokenizer.from_pretrained(folder)
    image_encoder = ImageEncoder.find([resolve_model(str(folder))], tokenizer, {}, workspace.root / "kept")
    for size in (64, 64), (300, 100), (90, 200):
        text = image_encoder.expand(image_encoder.token, [RowImage("x", png("red", size))]).text
        real = tokenizer.encode(text).count(tokenizer.image_token_id)
        frames = real if family == "idefics3" else 1  # each of its tiles is one token here
        assert real <= image_tokens(settings, *size) <= 1.2 * real + frames * FRAME_TOKENS + 4


@pytest.fixture
def forecast(workspace, small_tokenizer):
    save_seeing(workspace.root / "model", small_tokenizer, "qwen3_vl")
    (workspace.root / "data/red.png").write_bytes(png("red", (96, 96)))

    def of(files, model="model", **keys):
        rows = [{"question": "What?", "answer": "red", "image": image} for image in files]
        workspace.write("data/rows.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
        workspace.experiment(model=model, environments=["dev"], compute={"pool": "l4"}, **keys)
        return Forecast.of(Workload(workspace.target(), workspace.load(env="dev")), ModelFinder(offline=True))

    return of


def test_images_add_tokens_and_memory(forecast):
    text, frozen = forecast([None] * 4), forecast(["red.png", None] * 2)
    trained = forecast(["red.png", None] * 2, images={"train_tower": True})
    assert frozen.work.row_tokens - text.work.row_tokens == (9 + FRAME_TOKENS) / 2
    towers = [each.fit.need.parts.get("vision tower", 0) for each in (text, frozen, trained)]
    assert 0 == towers[0] < towers[1] < towers[2] and not frozen.fit.footprint.fast
    fewer, more = (
        trained_parameters(each.fit.footprint.settings, each.fit.model.shape) for each in (frozen, trained)
    )
    assert fewer < more
    smaller = forecast(
        ["red.png"], images={"processor": {"size": {"shortest_edge": 1024, "longest_edge": 4096}}}
    )
    assert smaller.work.image_tokens == 4 + FRAME_TOKENS


def test_a_wrong_image_beyond_the_sample_and_a_model_without_eyes_are_named(forecast, workspace, quick_model):
    workspace.write("data/broken.png", "not one")
    missing, broken = forecast(["red.png"] * 1100 + ["blue.png", "broken.png"]).data_problems
    assert (missing.line, broken.line) == (1101, 1102) and "can't be read" in broken.message
    (blind,) = forecast([None, "red.png"], model=str(quick_model)).data_problems
    assert str(blind).startswith("data/rows.jsonl:2: has an image, but")
