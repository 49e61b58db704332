import json

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoTokenizer

from tests.fixtures.families import GEMMA, PHI
from tests.fixtures.rows import Bench, chat
from trainer.chat.tokenizer import load_tokenizer, stop_token_ids
from trainer.errors import BadInput
from trainer.sources.locations import resolve_model
from trainer.spec import Recipe

TURNS = chat("user: Q", "assistant: A")["messages"]


@pytest.fixture
def bench(tmp_path):
    return Bench(tmp_path)


def load(model, chat_template=None, **keys):
    recipe = Recipe(model=str(model), data={"train": "unused", "chat_template": chat_template}, **keys)
    return load_tokenizer(recipe, resolve_model(recipe.model))


def written(tokenizer):
    return tokenizer.apply_chat_template(TURNS, tokenize=False)


@pytest.mark.parametrize(
    ("family", "template", "expected"),
    [
        ("gpt2", None, "User: Q\n\nAssistant: A<|endoftext|>\n"),
        ("base", None, "<s>User: Q\n\nAssistant: A</s>\n"),
        ("mistral", "plain", "<s>User: Q\n\nAssistant: A</s>\n"),
        ("qwen", "chatml", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"),
        ("base", "chatml", "<s><|im_start|>user\nQ</s>\n<|im_start|>assistant\nA</s>\n"),
        ("phi", "{% for m in messages %}{{ m.content }}|{% endfor %}", "Q|A|"),
    ],
)
def test_the_template_that_training_uses_is_saved_with_the_tokenizer(bench, family, template, expected):
    load(bench.model(family), template).save_pretrained(bench.folder / "saved")
    saved = AutoTokenizer.from_pretrained(bench.folder / "saved")
    assert written(saved) == expected
    assert len(saved) == len(AutoTokenizer.from_pretrained(bench.model(family)))


def test_a_template_file_saved_on_windows_is_the_same_template(bench):
    name = bench.file("phi.jinja", "\ufeff" + PHI.replace("\n", "\r\n"))
    assert load(bench.model("gpt2"), str(bench.folder / name)).chat_template == PHI


def test_only_a_template_file_is_a_location():
    def locations(template):
        return dict(Recipe(model="m", data={"train": "a", "chat_template": template}).locations())

    assert locations("t.jinja")["data.chat_template"] == "t.jinja"
    assert all("data.chat_template" not in locations(template) for template in ("none", "chatml", PHI))


@pytest.mark.parametrize("template", ["{% for m in messages %}", "{{ bos_token }}", "{{ 1 / 0 }}"])
def test_a_broken_template_is_bad_input(bench, template):
    with pytest.raises(BadInput, match=r"data.chat_template: can't write a conversation"):
        load(bench.model("phi"), template)


def test_generation_stops_at_eos_and_at_the_end_of_a_turn(bench):
    tokenizer = load(bench.model("gemma"))
    assert tokenizer.convert_ids_to_tokens(stop_token_ids(tokenizer)) == ["<eos>", "<end_of_turn>"]


@pytest.mark.parametrize(
    ("weights", "stops", "method", "end"),
    [
        ("alike", ["<eos>"], "lora", "<eos>"),
        ("zero", ["<eos>"], "qlora", "<eos>"),
        ("alike", ["<eos>"], "full", "<end_of_turn>"),
        ("alike", ["<eos>", "<end_of_turn>"], "lora", "<end_of_turn>"),
        ("trained", ["<eos>"], "lora", "<end_of_turn>"),
    ],
)
def test_an_adapters_turns_end_in_a_token_that_the_model_can_produce(bench, weights, stops, method, end):
    folder = bench.model("gemma")
    ids = AutoTokenizer.from_pretrained(folder).get_vocab()
    head = torch.randn(len(ids), 64, generator=torch.Generator().manual_seed(0))
    if weights != "trained":
        head[ids["<end_of_turn>"]] = head[ids["<start_of_turn>"]] + 0.01 if weights == "alike" else 0
    save_file({"a": torch.ones(3), "lm_head.weight": head.bfloat16()}, folder / "2.safetensors")
    shards = {"model.embed_tokens.weight": "1.safetensors", "lm_head.weight": "2.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    (folder / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [ids[stop] for stop in stops]})
    )
    assert load(folder, method=method).chat_template == GEMMA.replace("<end_of_turn>", end)


@pytest.mark.slow
def test_a_real_base_models_unused_chat_token_is_found_without_loading_it():
    assert written(load("HuggingFaceTB/SmolLM2-135M", "chatml")).endswith("A<|endoftext|>\n")
    assert written(load("HuggingFaceTB/SmolLM2-135M-Instruct")).endswith("A<|im_end|>\n")


def test_a_model_without_a_tokenizer_is_bad_input(bench):
    bench.file("bare/config.json", '{"model_type": "gpt2"}')
    with pytest.raises(BadInput, match="has no usable tokenizer"):
        load(bench.folder / "bare")


def test_a_tokenizers_own_code_runs_only_if_asked_for(bench, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(bench.folder / "modules"))
    folder, trace = bench.model("phi"), bench.folder / "ran"
    (folder / "own.py").write_text(
        f"open({str(trace)!r}, 'w').close()\n"
        "from transformers import PreTrainedTokenizerFast\nclass Own(PreTrainedTokenizerFast): pass\n"
    )
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(BadInput, match="set trust_remote_code: true"):
        load(folder)
    assert not trace.exists()
    assert type(load(folder, trust_remote_code=True)).__name__ == "Own"
