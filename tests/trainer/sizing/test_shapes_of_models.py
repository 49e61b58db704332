"""The forecast, which reads files, and the pod, which builds the class, count the true parameters."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from transformers import AutoConfig

from tests.fixtures.architectures import FAMILIES, family_config, plain_loader
from trainer.model.adapters import new_adapter
from trainer.model.classes import towers
from trainer.model.plan import shape_in_pod
from trainer.sizing.layout import why_plain
from trainer.sizing.parameters import copied_parameters, trained_parameters, under_earlier_rules
from trainer.spec import Lora, Settings, families
from trainer.spec.families import Family
from tunestack.plan.forecast.model_files import FolderModelFiles, measure

pytestmark = pytest.mark.models
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 401,
}
OTHERS = {
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 32,
        "num_key_value_heads": 2,
    },
}
LORAS = (
    {},
    {"dropout": 0.1},
    {"targets": ["q_proj", "down_proj"]},
    {"targets": ["up_proj"]},
    {"dora": True, "modules_to_save": ["lm_head"]},
)


def built(family):
    config = (
        AutoConfig.for_model(family, **SMALL | OTHERS[family])
        if family in OTHERS
        else family_config(family, 401)
    )
    return plain_loader(config).from_config(config)


def stored(folder):
    return measure(json.loads((folder / "config.json").read_text()), FolderModelFiles(folder))


@pytest.mark.parametrize("family", [*FAMILIES, *OTHERS])
def test_the_forecast_counts_a_familys_parameters_exactly(family, tmp_path):
    model = built(family)
    model.save_pretrained(tmp_path, max_shard_size=200_000)
    shape, size = stored(tmp_path)
    assert shape.parameters == model.num_parameters()
    assert size == pytest.approx(4 * model.num_parameters(), rel=1e-3)
    beside = sum(weight.numel() for tower in towers(model).values() for weight in tower.parameters())
    experts = sum(weight.numel() for name, weight in model.named_parameters() if ".experts." in name)
    assert shape.active_parameters == shape.parameters - beside - experts // 2  # two of four are used
    assert trained_parameters(Settings(method="full"), shape) == shape.parameters - beside
    in_pod = shape_in_pod(model.config, False)
    assert vars(in_pod) | {"matrices": None, "linears": None} == vars(shape) | {
        "matrices": None,
        "linears": None,
    }
    for lora in LORAS if family not in ("gpt2", "gpt_neox", "phi3") else LORAS[:2]:
        settings = Settings(lora=lora)
        with torch.device("meta"):
            empty = built(family)
            count, _ = get_peft_model(empty, new_adapter(settings.lora, empty)).get_nb_trainable_parameters()
        assert [trained_parameters(settings, each) for each in (shape, in_pod)] == [count, count], lora


@pytest.mark.parametrize(("family", "copied"), [("mixtral", "adapters"), ("llama4", "weights")])
def test_experts_weights_are_copied_only_where_peft_folds(family, copied):
    settings = Settings(lora={"targets": ["experts.down_proj"], "rank": 2})
    shape = replace(shape_in_pod(family_config("mixtral", 401), False), family=Family.of(family))
    layer = {"adapters": 4 * 8 * (64 + 64), "weights": 4 * 64 * 64}[copied]  # the rank is padded to 8
    assert [copied_parameters(settings, shape, recomputed) for recomputed in (0, 2)] == [3 * layer, 2 * layer]


@pytest.mark.parametrize("divides_rank", [True, False])
def test_an_earlier_adapter_on_experts_is_counted_with_the_ranks_that_it_has(divides_rank):
    with torch.device("meta"):
        empty = built("qwen3_moe")
        adapter = new_adapter(Lora(), empty, divides_rank=divides_rank)
        count, _ = get_peft_model(empty, adapter).get_nb_trainable_parameters()
    assert trained_parameters(Settings(), shape_in_pod(empty.config, False, adapter)) == count
    shape = shape_in_pod(empty.config, False)
    assert (trained_parameters(Settings(), shape) == count) == divides_rank
    assert (trained_parameters(Settings(), under_earlier_rules(Settings(), shape)) == count) != divides_rank


def test_the_manuals_table_says_what_each_tested_family_has():
    manual = (Path(__file__).parents[3] / "docs/reference/models.md").read_text()
    rows = re.findall(r"(?m)^\| [^|]+ \| `(\w+)` \|(.*)\| (yes|no) \| the (config|headers) \|$", manual)
    assert sorted(family for family, *_ in rows) == sorted(FAMILIES)
    for family, has, fast, counted in rows:
        with torch.device("meta"):
            model = built(family)
        names = " ".join(name for name, _ in model.named_parameters())
        parts = {"experts": ".experts." in names, "recurrence": "A_log" in names, "vision": towers(model)}
        assert has.strip() == ", ".join(part for part, present in parts.items() if present), family
        assert (fast == "yes") == (not why_plain(Settings(), Family.of(family))), family
        assert (counted == "config") == bool(Family.of(family).built_like), family
        assert not (parts["recurrence"] and fast == "yes")
    others = re.findall(r"`(\w+)`", re.search(r"(?s)These take the fast path too.*?Any other", manual)[0])
    assert sorted(others) == sorted(
        {name for name, each in families.FAMILIES.items() if each.fast} - set(FAMILIES)
    )
