"""A card's snippet gives the scored model, and its vLLM command fits the run."""

import json
import re
import shlex
from contextlib import chdir
from dataclasses import replace

import pytest
import torch
from transformers import AutoTokenizer

from tests.fixtures.finished import finished_run, user
from tests.fixtures.trl_templates import trl_tokenizer
from trainer.card import vllm
from trainer.card.card import card_for
from trainer.card.saved import Adapter, Prompting, SavedModel
from trainer.chat.vllm_parsers import parser_options
from trainer.model.origin import find_origin
from trainer.model.trained import load_to_generate, saved_model, set_up_generation
from trainer.spec import Settings

CONFIG = {"r": 16, "base_model_name_or_path": "/my models/base", "target_modules": ["q_proj"]}
PLAIN = Adapter(CONFIG, {"model_type": "llama"})
SAVED = SavedModel(Settings(), "bf16", None, PLAIN, Prompting({}), chat=True, vision=False)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["lora", "qlora"])
def test_the_snippet_loads_asks_and_stops_as_scoring_does(make_model, tmp_path, method):
    base = make_model("llama", hidden_size=64)
    (base / "generation_config.json").write_text('{"eos_token_id": 1, "repetition_penalty": 5.0}')
    finished_run(tmp_path, base, method)
    tokenizer, arguments = AutoTokenizer.from_pretrained(tmp_path / "model"), {"mood": 'a "```" one'}
    tokenizer.chat_template = "{{ mood }}" + tokenizer.chat_template
    tokenizer.save_pretrained(tmp_path / "model")
    (tmp_path / "questions.json").write_text(json.dumps([{"options": arguments | {"n": n}} for n in (1, 2)]))
    recipe, origin = (
        Settings(method=method, eval={"max_new_tokens": 9}),
        find_origin(str(tmp_path / "model"), False),
    )
    scored = load_to_generate(origin, recipe, "fp32")
    set_up_generation(scored, tokenizer)
    saved = saved_model(recipe, origin, scored, tokenizer, "fp32", tmp_path)
    card, names = card_for(saved, 1).content, {}
    with chdir(tmp_path / "model"):
        exec(re.search(r"```python\n(.*?)\n```", card, re.DOTALL)[1], names)
    asked = tokenizer.apply_chat_template(
        [user("Hello")], add_generation_prompt=True, return_tensors="pt", **arguments
    )
    expected = scored.generate(**asked, max_new_tokens=9, repetition_penalty=1.0)
    assert torch.equal(names["tokens"], expected)
    assert torch.equal(names["model"](expected).logits, scored(expected).logits)
    assert f"eos_token_id=[{tokenizer.eos_token_id}, 1]" in card


def words(saved):
    return shlex.split(vllm.commands(saved).replace("\\\n", ""), comments=True)


@pytest.mark.parametrize(("rank", "allowed"), [(1, 1), (4, 8), (16, 16), (24, 32), (300, 320)])
def test_vllm_gets_a_plain_adapter_with_a_rank_that_it_knows(rank, allowed):
    saved = replace(
        SAVED, adapter=replace(PLAIN, config=CONFIG | {"r": rank}), prompting=Prompting({"a": "'"})
    )
    found = words(saved)
    assert found[:6] == ["vllm", "serve", "/my models/base", "--enable-lora", "--max-lora-rank", str(allowed)]
    assert json.loads(found[found.index("--default-chat-template-kwargs") + 1]) == {"a": "'"}
    pushed = vllm.for_repository(vllm.commands(saved), "acme/router", "acme/base", "abc")
    assert "my models" not in pushed and "serve acme/base --revision abc" in pushed
    assert "tuned=acme/router --tokenizer acme/router --tokenizer-revision main" in pushed


@pytest.mark.parametrize(
    "changes",
    [
        {"adapter": replace(PLAIN, config=CONFIG | {"use_dora": True})},
        {"adapter": replace(PLAIN, config=CONFIG | {"modules_to_save": ["norm"]})},
        {"adapter": replace(PLAIN, config=CONFIG | {"trainable_token_indices": [7]})},
        {"adapter": replace(PLAIN, config=CONFIG | {"r": 1024})},
        {"adapter": replace(PLAIN, config=CONFIG | {"base_model_name_or_path": "gs://b/base"})},
        {"adapter": replace(PLAIN, base_config={"model_type": "qwen3_moe"})},
        {"adapter": replace(PLAIN, stops=[3])},
        {"recipe": Settings(method="qlora")},
        {"precision": "fp32"},
    ],
)
def test_an_adapter_that_vllm_would_refuse_or_change_is_merged_first(changes):
    found = words(replace(SAVED, **changes))
    assert found[:6] == ["tunestack", "merge", "..", "vllm", "serve", "../merged"]
    assert "--enable-lora" not in found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("template", "arguments", "parsers"),
    [
        ("smollm2", {}, []),
        ("qwen2_5", {}, ["hermes"]),
        ("qwen3", {}, ["hermes", "qwen3"]),
        ("qwen3", {"enable_thinking": False}, ["hermes"]),
        ("qwen3_5_think", {}, ["qwen3_coder", "qwen3"]),
        ("llama3_1", {}, ["llama3_json"]),
        ("gptoss", {}, ["openai"]),
        ("gemma4", {}, ["gemma4", "gemma4"]),
    ],
)
def test_vllm_gets_the_parsers_of_what_the_template_makes_a_model_write(template, arguments, parsers):
    assert [option.split()[-1] for option in parser_options(trl_tokenizer(template), arguments)] == parsers
