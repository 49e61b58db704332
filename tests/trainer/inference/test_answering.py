"""A model answers prompts as a plain transformers loop does, in batches that fit."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

from tests.fixtures.sampling import PROMPTS, STOPS, generated
from tests.trainer.fast.test_equivalence import build
from trainer.distributed import interruption, out_of_memory
from trainer.errors import EXIT_BAD_INPUT
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.inference.decoders import Prompt
from trainer.inference.sampling.cache import KeyValueCache
from trainer.spec import Recipe

pytestmark = pytest.mark.slow

ASKED = [Prompt(ids) for ids in PROMPTS]
TOKENS = 12


@pytest.fixture
def answerer_of(quick_model):
    def make(model, rows=None, **recipe):
        """There is room for so many `rows` of the longest prompt."""
        model.generation_config.eos_token_id = STOPS
        plan = AnsweringPlan.of_loaded(model, Recipe(model="m", data={"train": "t"}, **recipe))
        if rows:
            plan = replace(plan, size=replace(plan.size, room=plan.size.need(rows, 30 + TOKENS, own=True)))
        return Answerer(model, AutoTokenizer.from_pretrained(quick_model), plan)

    return make


@pytest.fixture
def caches(monkeypatch):
    """The rows and slots of each cache of our sampler. One with more than `most` rows runs out of memory."""
    seen, real = SimpleNamespace(shapes=[], most=99), KeyValueCache.of

    def of(cache, *arguments):
        if not cache.layers:
            seen.shapes.append((cache.rows, cache.slots))
        elif cache.rows > seen.most:
            raise torch.OutOfMemoryError
        return real(cache, *arguments)

    monkeypatch.setattr(KeyValueCache, "of", of)
    return seen


def one_by_one(model, prompts=PROMPTS, tokens=TOKENS):
    return [generated(model, [prompt], do_sample=False, max_new_tokens=tokens)[0] for prompt in prompts]


@pytest.mark.parametrize(("family", "method"), [("llama", "lora"), ("gemma3", "full"), ("qwen3_moe", "lora")])
def test_our_sampler_gives_the_answers_of_a_plain_loop(answerer_of, caches, family, method):
    model = build(family, method).eval()
    expected = one_by_one(model)
    model.generation_config.update(do_sample=True, temperature=5.0, top_k=20, repetition_penalty=2.0)
    assert answerer_of(model).answer(ASKED, TOKENS) == expected
    assert [rows for rows, _ in caches.shapes] == [len(PROMPTS)]


def test_generate_answers_where_our_sampler_cannot(answerer_of, caches):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    stretched = build("llama", "full", rope_parameters=rope, max_position_embeddings=36).eval()
    expected = one_by_one(stretched, PROMPTS[1:2])
    assert answerer_of(stretched).answer(ASKED[1:2], TOKENS) == expected
    model = build("llama", "lora").eval()
    assert answerer_of(model, trust_remote_code=True).answer(ASKED, TOKENS) == one_by_one(model)
    assert not caches.shapes


def test_an_answer_ends_with_the_models_positions_and_ends_no_other(answerer_of, caches):
    model = build("gpt2", "full", max_position_embeddings=34).eval()
    expected = [one_by_one(model, [prompt], min(TOKENS, 34 - len(prompt)))[0] for prompt in PROMPTS[:5]]
    answerer = answerer_of(model)
    assert answerer.answer(ASKED[:5], TOKENS) == expected and len(expected[1]) == 4
    assert [rows for rows, _ in caches.shapes] == [1, 1, 3]


def test_a_batch_is_sized_by_memory(answerer_of, caches):
    model = build("llama", "full").eval()
    assert answerer_of(model, rows=2).answer(ASKED, TOKENS) == one_by_one(model)
    rows = [rows for rows, _ in caches.shapes]
    assert rows[0] == 2 < max(rows)  # More of the short prompts fit.


def test_running_out_of_memory_halves_the_batch_in_place_down_to_one_prompt(answerer_of, caches):
    model, caches.most = build("llama", "lora").eval(), 3
    answerer = answerer_of(model)
    assert answerer.answer(ASKED, TOKENS) == one_by_one(model)
    assert [rows for rows, _ in caches.shapes][:3] == [10, 5, 2]
    caches.most = 0
    with pytest.raises(torch.OutOfMemoryError) as raised:
        answerer.answer(ASKED, TOKENS)
    assert out_of_memory.ending(raised.value)[0] == EXIT_BAD_INPUT


def test_a_signal_gives_no_unfinished_answer(answerer_of):
    model = build("llama", "full").eval()
    expected, answerer = one_by_one(model), answerer_of(model)
    model.register_forward_hook(lambda *_: interruption.requested.set())
    try:
        with pytest.raises(interruption.Interrupted):
            answerer.answer(ASKED, TOKENS)
        assert answerer.answer(ASKED, TOKENS, stoppable=False) == expected
    finally:
        interruption.requested.clear()
