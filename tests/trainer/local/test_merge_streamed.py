"""A streamed merge gives the weights of a merge in memory, and holds few of them at a time."""

import os
import re
import shutil
import weakref
from contextlib import chdir

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fixtures.architectures import save_family
from tests.fixtures.finished import finished_run, plain_answer, user
from trainer.errors import BadInput
from trainer.local.merge import WholeMerge
from trainer.local.merge import merge as merge_adapter
from trainer.local.merge_files import StackedWeightFiles
from trainer.model.origin import find_origin
from trainer.model.shards import WeightFiles
from trainer.spec import Settings
from tunestack.commands.results import merge

pytestmark = pytest.mark.slow
TOKENS = torch.tensor([[5, 6, 7, 8]])
WHOLE = "loading the whole model"


def merged_like(model, run):
    merge(str(run))
    merged = AutoModelForCausalLM.from_pretrained(run / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, model(TOKENS).logits, atol=1e-3, rtol=0)
    return merged


@pytest.fixture
def sharded(make_model):
    base = make_model("llama", hidden_size=64)
    AutoModelForCausalLM.from_pretrained(base).save_pretrained(base / "sharded", max_shard_size=110_000)
    AutoTokenizer.from_pretrained(base).save_pretrained(base / "sharded")
    return base / "sharded"


def test_no_more_than_two_shards_are_held_and_the_files_follow_the_umask(sharded, tmp_path, monkeypatch):
    model, read, held, peaks = finished_run(tmp_path, sharded), WeightFiles.read, [], []

    def watched(self, key):
        tensor = read(self, key)
        held.append((weakref.ref(tensor), tensor.nbytes))
        peaks.append(sum(size for alive, size in held if alive() is not None))
        return tensor

    monkeypatch.setattr(WeightFiles, "read", watched)
    earlier = os.umask(0o027)
    try:
        merged_like(model, tmp_path)
    finally:
        os.umask(earlier)
    assert len(list(tmp_path.glob("merged/*.safetensors"))) >= 4 and 0 < max(peaks) <= 220_000
    assert {file.stat().st_mode & 0o777 for file in tmp_path.glob("merged/*")} == {0o640}
    assert (tmp_path / "merged").stat().st_mode & 0o777 == 0o750


def test_an_adapter_that_belongs_to_no_run_is_merged(quick_model, tmp_path):
    finished_run(tmp_path / "run", quick_model)
    adapter = (tmp_path / "run/model").rename(tmp_path / "adapter")
    assert merge_adapter(adapter, Settings(), "fp32", tmp_path / "merged") < 1e-3
    assert "Held-out" not in (tmp_path / "merged/README.md").read_text()


def test_a_missing_shard_is_named(sharded, tmp_path):
    finished_run(tmp_path / "run", sharded)
    next(sharded.glob("model-00002*")).unlink()
    with pytest.raises(BadInput, match=r"model-00002.* is missing"):
        merge(str(tmp_path / "run"), tmp_path / "new/merged")
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("family", "old", "new"), [("gpt2", "transformer.", ""), ("gpt_neox", "lm_head.", "embed_out.")]
)
def test_keys_may_differ_between_the_files_and_the_class(make_model, tmp_path, capsys, family, old, new):
    base = make_model(family)
    weights = {key.replace(old, new): w.clone() for key, w in load_file(base / "model.safetensors").items()}
    save_file(weights, base / "model.safetensors", {"format": "pt"})
    merged_like(finished_run(tmp_path, base), tmp_path)
    assert WHOLE not in capsys.readouterr().err
    assert load_file(tmp_path / "merged/model.safetensors").keys() == weights.keys()


def test_adapted_embeddings_leave_the_head_that_was_tied_to_them(quick_model, tmp_path):
    model = finished_run(tmp_path, quick_model, target_modules=["embed_tokens", "q_proj"])
    assert not merged_like(model, tmp_path).config.tie_word_embeddings


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_four_bit_weights_are_rounded_as_transformers_rounds_them(make_model, tmp_path, capsys, family):
    finished_run(tmp_path, make_model(family, hidden_size=64), "qlora")
    merge(str(tmp_path))
    assert WHOLE not in capsys.readouterr().err
    whole = WholeMerge(find_origin(str(tmp_path / "model"), False), Settings(method="qlora")).merge()
    streamed = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(streamed(TOKENS).logits, whole(TOKENS).logits, atol=1e-3, rtol=0)


def test_what_cannot_stream_is_merged_in_memory(make_model, tmp_path, capsys):
    merged_like(finished_run(tmp_path, make_model("llama"), use_dora=True), tmp_path)
    assert re.search(f"{WHOLE}.*sets use_dora", capsys.readouterr().err)


def test_adapted_experts_are_streamed_a_layer_at_a_time(small_tokenizer, tmp_path, capsys, monkeypatch):
    base = save_family(
        tmp_path / "base", small_tokenizer, "mixtral", num_hidden_layers=6, num_local_experts=12
    )
    model, read, held, peaks = finished_run(tmp_path, base), StackedWeightFiles.read, [], []

    def watched(self, key):
        tensor = read(self, key)
        held.extend([weakref.ref(tensor)] if tensor.dim() == 3 else [])
        peaks.append(sum(alive() is not None for alive in held))
        return tensor

    monkeypatch.setattr(StackedWeightFiles, "read", watched)
    merged_like(model, tmp_path)
    assert WHOLE not in capsys.readouterr().err and 0 < max(peaks) <= 4  # of twelve
    keys = {key for file in tmp_path.glob("merged/*.safetensors") for key in load_file(file)}
    assert keys == load_file(base / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("size", "asked", "saved", "said"),
    [
        (3e-2, None, torch.bfloat16, ""),
        (1e-4, None, torch.float32, "so they are saved in fp32"),
        (1e-4, "bf16", torch.bfloat16, "warning: bf16 weights keep only"),
    ],
)
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_a_bf16_run_is_merged_in_fp32_if_bf16_would_lose_its_update(
    small_tokenizer, tmp_path, capsys, family, size, asked, saved, said
):
    base = save_family(tmp_path / "base", small_tokenizer, family)
    AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16).save_pretrained(base)
    model = finished_run(tmp_path, base).float()
    for layer in (each for each in model.modules() if hasattr(each, "lora_B")):
        layer.lora_B["default"].weight.data *= size * 0.2 / layer.get_delta_weight("default").std()
    model.save_pretrained(tmp_path / "model")
    described = tmp_path / "run.json"
    described.write_text(described.read_text().replace("fp32", "bf16"))
    merge_adapter(tmp_path / "model", Settings(), asked, tmp_path / "merged")
    merged, output = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), capsys.readouterr().err
    assert merged.dtype == saved and said in output and ("keep only" in output) == bool(said)
    with torch.no_grad():
        with model.disable_adapter():
            before = model(TOKENS).logits
        effect, kept = ((each(TOKENS).logits - before).flatten() for each in (model, merged.float()))
    assert float(kept @ effect / (effect @ effect)) == pytest.approx(0 if asked else 1, abs=0.2)


@pytest.mark.parametrize("template", [True, False])
def test_the_cards_have_the_scores_and_a_snippet_that_runs(quick_model, tmp_path, capsys, template):
    model = finished_run(tmp_path, quick_model, template=template)
    merge(str(tmp_path))
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    expected = plain_answer(model, tokenizer, [user("Hello")] if template else "Hello", 64)
    for folder in "model", "merged":
        card = (tmp_path / folder / "README.md").read_text()
        capsys.readouterr()
        with chdir(tmp_path / folder):
            exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1].replace("=512", "=64"), {})
        assert capsys.readouterr().out.strip() == expected
        assert "| `exact_match` | 0.0000 | 0.7500 |" in card and ("peft" in card) == (folder == "model")


def test_one_output_for_a_sweep_takes_its_best_run(quick_model, tmp_path, capsys):
    finished_run(tmp_path / "sweep/a", quick_model)
    best = finished_run(
        tmp_path / "sweep/b", quick_model, r=3, result={"scores": {"exact_match": {"after": 1}}}
    )
    shutil.copytree(tmp_path / "sweep/a", tmp_path / "sweep/c", ignore=shutil.ignore_patterns("result.json"))
    merge(str(tmp_path / "sweep"), tmp_path / "merged")
    assert (
        "Using x/b, the best of 2 by exact_match (1.0000, flattered); 1 more had no result"
        in capsys.readouterr().err
    )
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, best(TOKENS).logits, atol=1e-3, rtol=0)
    for run in "ab":
        (tmp_path / "sweep" / run / "result.json").write_text("{}")
    with pytest.raises(BadInput, match="name one: x/a, x/b"):
        merge(str(tmp_path / "sweep"), tmp_path / "other")
