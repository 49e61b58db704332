"""An earlier adapter loads completely, or the run ends with the keys that didn't."""

import json
import shutil
import warnings

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from trainer import quiet
from trainer.errors import BadInput
from trainer.model.loading import load_adapter, load_base
from trainer.model.origin import find_origin
from tunestack.commands.results import merge

pytestmark = pytest.mark.slow
TOKENS = torch.tensor([[5, 6, 7]])
WEIGHTS = "adapter_model.safetensors"


@pytest.fixture
def adapter(quick_model, tmp_path):
    """Its folder, in a run that a script has finished, and its logits."""
    config = LoraConfig(
        r=2, target_modules=["q_proj", "up_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(quick_model), config)
    model.save_pretrained(tmp_path / "run/model")
    (tmp_path / "run/run.json").write_text(json.dumps({"format": 1, "script": "train.py", "recipe": {}}))
    (tmp_path / "run/result.json").write_text("{}")
    return tmp_path / "run/model", model(TOKENS).logits


def loaded(folder, **rules):
    origin = find_origin(str(folder), False, **rules)
    return load_adapter(load_base(origin, False), origin)


def rewrite(folder, change):
    weights = {key: value.clone() for key, value in load_file(folder / WEIGHTS).items()}
    save_file(change(weights), folder / WEIGHTS)


def renamed(old, new):
    return lambda weights: {key.replace(old, new): value for key, value in weights.items()}


@pytest.mark.parametrize("place", ["model.language_model.layers", "language_model.model.layers"])
def test_an_adapter_of_the_class_with_a_vision_tower_loads(adapter, place):
    folder, logits = adapter
    rewrite(folder, renamed("model.layers", place))
    torch.testing.assert_close(loaded(folder)(TOKENS).logits, logits)
    with pytest.warns(UserWarning, match="missing adapter keys"):  # as a run that began so resumes
        loaded(folder, loading=1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            renamed("layers.1", "blocks.1"),
            r"it lacks 4 weights: .*layers\.1.*no place for 4 weights: .*blocks\.1",
        ),
        (lambda weights: dict(list(weights.items())[1:]), r"it lacks 1 weight: .*up_proj\.lora_A"),
        (lambda weights: {key: value[:1] for key, value in weights.items()}, "other sizes for 8 weights"),
        (renamed("base_model.model.", ""), "don't begin with base_model"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused_with_its_keys(adapter, change, message):
    rewrite(adapter[0], change)
    with pytest.raises(BadInput, match=message):
        loaded(adapter[0])


def test_an_adapter_that_a_script_saved_without_a_tokenizer_is_merged(adapter):
    folder, logits = adapter
    merge(str(folder.parent))
    merged = AutoModelForCausalLM.from_pretrained(folder.parent / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("name", [WEIGHTS, "adapter_config.json"])
def test_merging_a_cut_adapter_names_the_cause(adapter, name):
    file = adapter[0] / name
    file.write_bytes(file.read_bytes()[:200])
    with pytest.raises(BadInput, match=r"can't be read \(.*\); save or fetch it again"):
        merge(str(adapter[0].parent))


def test_weights_of_a_base_model_that_go_unused_are_named(quick_model, tmp_path, capsys):
    folder = shutil.copytree(quick_model, tmp_path / "model")
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(weights | {"value_head.weight": torch.ones(2)}, folder / "model.safetensors", {"format": "pt"})
    load_base(find_origin(str(folder), False), False, whole=True)
    assert "went unused: value_head.weight" in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ["model.layers.2.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.bias"])
def test_no_run_starts_from_a_model_whose_config_leaves_out_part_of_its_layers(quick_model, tmp_path, name):
    folder = shutil.copytree(quick_model, tmp_path / "model")
    weights = {key: value.clone() for key, value in load_file(folder / "model.safetensors").items()}
    save_file(weights | {name: torch.ones(2)}, folder / "model.safetensors", {"format": "pt"})
    with pytest.raises(BadInput, match=f"has no place for 1 weight of its layers .{name}"):
        load_base(find_origin(str(folder), False), False, whole=True)


def test_the_libraries_warnings_are_not_hidden():
    with warnings.catch_warnings(record=True) as shown:
        quiet.no_chatter()
        warnings.warn("Found missing keys", UserWarning, stacklevel=1)
    assert len(shown) == 1 and "TRANSFORMERS_VERBOSITY" not in quiet.QUIET
