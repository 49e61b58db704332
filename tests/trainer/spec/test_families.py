"""A new family is one row, and one without a row is taken for its nearest relative."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from trainer.card.vllm import why_merged
from trainer.sizing.layout import Device
from trainer.sizing.memory import Footprint
from trainer.sizing.model_shape import UnknownShape, shape_of
from trainer.spec import Settings
from trainer.spec.families import FAMILIES, Architecture, Family

SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
CONFIG = SIZES | {"vocab_size": 10, "model_type": "vicuna"}


def test_one_row_sizes_a_family_and_gives_it_the_fast_path_a_precision_and_a_way_to_be_served(monkeypatch):
    saved = SimpleNamespace(recipe=Settings(), precision="bf16")
    adapter = SimpleNamespace(config={}, base_config=CONFIG, stops=())
    with pytest.raises(UnknownShape, match="its model_type is vicuna"):
        shape_of(CONFIG)
    assert "this family's layers" in why_merged(saved, adapter)

    row = replace(
        FAMILIES["llama"], name="vicuna", architecture=Architecture(norms=4), overflows_in_fp16=True
    )
    monkeypatch.setitem(FAMILIES, "vicuna", row)
    shape = shape_of(CONFIG)
    assert shape.parameters == shape_of(CONFIG | {"model_type": "llama"}).parameters + 3 * 2 * 8
    assert "model.layers.2.mlp.up_proj" in shape.layer_names()
    assert Footprint(Settings(), shape, 1, "bf16", on_gpu=True).fast
    assert Device(is_gpu=True, has_bf16=False, memory=0).precision_for("auto", shape.family) == "fp32"
    assert why_merged(saved, adapter) is None


@pytest.mark.parametrize(
    ("name", "relative"), [("qwen3_next", "qwen3"), ("qwen3_5_moe", "qwen3_5"), ("granitemoe", "granite")]
)
def test_a_relative_shares_the_architecture_and_nothing_that_needs_a_test_of_its_own(name, relative):
    assert Family.of(name) == Family(name, FAMILIES[relative].architecture)
