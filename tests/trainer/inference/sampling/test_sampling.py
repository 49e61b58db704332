"""Our sampler against transformers' `generate`, which TRL samples with."""

from collections import Counter

import pytest
import torch
from transformers import GenerationConfig

from tests.fixtures.sampling import PROMPTS, STOPS, generated, sampled, sampler_of
from tests.trainer.fast import test_equivalence as equivalence
from tests.trainer.fast.test_equivalence import build
from trainer.distributed import interruption
from trainer.fast.forward import speed_up
from trainer.inference.sampling import cache, sampler
from trainer.inference.sampling.sampler import NextTokenChooser
from trainer.sizing.memory import SamplingSize
from trainer.sizing.model_shape import like_llama
from trainer.spec.families import FAMILIES

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", [name for name, family in FAMILIES.items() if family.fast])
def test_each_token_is_drawn_from_the_plain_models_logits(family, monkeypatch):
    monkeypatch.setattr(cache, "PROMPT_TOKENS", 64)
    steps, logits, append, draw = [], [], cache.DecodingBatch.append, NextTokenChooser.__call__

    def note(rows, tokens):
        steps.append((rows.tokens[: rows.size].clone(), rows.positions[: rows.size].clone()))
        append(rows, tokens)

    monkeypatch.setattr(cache.DecodingBatch, "append", note)
    monkeypatch.setattr(
        NextTokenChooser, "__call__", lambda *given: (logits.append(given[2]), draw(*given))[1]
    )
    sampled(build(family, "lora", "native"), PROMPTS, max_new_tokens=8)
    assert len(logits[-1]) < len(logits[0])
    plain = build(family, "lora")
    for step in 0, -1:
        tokens, positions = steps[step]
        expected = plain(input_ids=tokens).logits[range(len(tokens)), positions]
        torch.testing.assert_close(logits[step], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("rows", "eager"), [(1, False), (4, True), (99, False)])
def test_neither_the_batches_nor_a_gpus_pace_change_a_completion(rows, eager, monkeypatch):
    monkeypatch.setitem(
        sampler.INTERVALS, "cpu", sampler.DecodingIntervals(tokens=5, slots=16, finished=2, share=0.3)
    )
    model, options = build("mistral", "full"), {"do_sample": False, "repetition_penalty": 1.5}
    assert sampled(model, PROMPTS, rows=rows, eager=eager, **options) == generated(model, PROMPTS, **options)


def distance(first, second):
    """Pearson's statistic for two samples of one size, in standard deviations above its mean."""
    first, second = Counter(map(tuple, first)), Counter(map(tuple, second))
    cells = [(first[each], second[each]) for each in first | second]
    return (sum((a - b) ** 2 / (a + b) for a, b in cells) - len(cells)) / (2 * len(cells)) ** 0.5


@pytest.mark.parametrize(
    ("options", "other"),
    [
        ({"temperature": 0.2}, {"temperature": 0.25}),
        ({"top_k": 4, "repetition_penalty": 3.0}, {"repetition_penalty": 1.0}),
        ({"top_p": 0.3, "temperature": 0.7}, {"top_p": 0.2}),
        ({"min_p": 0.5, "suppress_tokens": STOPS}, {"min_p": 0.4}),
    ],
    ids=str,
)
def test_completions_have_the_distribution_of_generates(options, other):
    model, prompts = build("llama", "lora"), [[15, 26, 37]] * 1500
    options = options | {"max_new_tokens": 3}
    torch.manual_seed(0)
    expected = generated(model, prompts, **options)
    assert len(set(map(tuple, expected))) > 10
    assert distance(sampled(model, prompts, **options), expected) < 3
    assert distance(sampled(model, prompts, **options | other), expected) > 3


def test_a_prompt_is_computed_once_and_a_finished_row_no_further():
    model, computed = build("llama", "lora"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    completions = sampled(model, PROMPTS)
    assert len(set(map(len, completions))) > 3
    assert computed[0] == sum(map(len, set(map(tuple, PROMPTS))))
    assert sum(computed[1:]) == sum(len(completion) - 1 for completion in completions)


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_a_start_that_prompts_share_is_computed_once(family):
    model, computed = build(family, "lora"), []
    system = PROMPTS[1][:20]
    prompts = [[*system, 11, 12, 13], [*system, 11, 14], system, [*system, 15, 12], [16, *system[1:5]]]
    expected = generated(model, prompts, do_sample=False)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    assert sampled(model, prompts, do_sample=False) == expected
    assert computed[0] == 20 + 3 + 1 + 2 + 5


@pytest.mark.parametrize("method", ["lora", "full"])
def test_in_bf16_a_small_update_counts_and_no_weight_changes(method, monkeypatch):
    model, logits = build("llama", method), []
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            parameter.data = parameter.data.bfloat16()
        elif "lora_B" in name:
            parameter.data.zero_()
    draw = NextTokenChooser.__call__
    monkeypatch.setattr(
        NextTokenChooser, "__call__", lambda *given: (logits.append(given[2].float()), draw(*given))[1]
    )
    ids = torch.randint(97, (64, 8), generator=torch.Generator().manual_seed(0))
    ids = torch.tensor(sorted(ids.tolist()))

    def scores():
        """The sampler's logits after the prompts, and those that training computes."""
        with torch.autocast("cpu", torch.bfloat16):
            sampled(model, ids.tolist(), dtype=torch.bfloat16, max_new_tokens=1)
            return logits.pop(), model(input_ids=ids).logits[:, -1].float()

    ours_before, before = scores()
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=3e-4)
    before[:, 0].mean().backward()
    optimizer.step()
    weights = {name: value.clone() for name, value in model.state_dict().items()}
    ours_after, after = scores()
    learned = (after - before)[:, 0].mean().item()
    assert learned < -0.01
    assert (ours_after - ours_before)[:, 0].mean().item() == pytest.approx(learned, rel=0.2)
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)


@pytest.mark.parametrize("family", ["gemma2", "granite"])
def test_our_head_scores_a_token_at_the_temperature_that_drew_it(family):
    model, inputs = build(family, "full"), equivalence.batch()
    labels = inputs.pop("labels")
    logits = model(**inputs).logits[:, :-1] / 0.6
    expected = -torch.nn.functional.cross_entropy(logits.mT, labels[:, 1:], reduction="none")
    speed_up(model, "native", native=True, own_head=True, temperature=0.6)
    torch.testing.assert_close(model(**inputs, labels=labels, fused_lm_head=True).log_probs, expected)


def test_what_ours_does_not_cover_is_named():
    model = build("llama", "full")
    assert sampler_of(model, top_p=0.9, num_beams=1).why_not(100) is None
    assert "min_new_tokens, num_beams" in sampler_of(model, min_new_tokens=2, num_beams=2).why_not(100)
    assert "eos_token_id" in sampler_of(model, eos_token_id=[50]).why_not(100)
    model.generation_config = GenerationConfig(no_repeat_ngram_size=2)  # which `generate` would apply too
    assert "no_repeat_ngram_size" in sampler_of(model).why_not(100)
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    stretched = sampler_of(build("llama", "full", rope_parameters=rope, max_position_embeddings=128))
    assert stretched.why_not(50) is None
    assert "after 128 tokens" in stretched.why_not(120)


@pytest.mark.parametrize(("in_pass", "tokens"), [(1, 0), (3, 2)], ids=["in the prompts", "in the answers"])
def test_a_signal_ends_sampling_at_once(monkeypatch, in_pass, tokens):
    monkeypatch.setattr(cache, "PROMPT_TOKENS", 1)
    model, passes = build("llama", "full"), []

    def count(*_):
        passes.append(None)
        if len(passes) == in_pass:
            interruption.requested.set()

    model.register_forward_hook(count)
    try:
        completions = sampled(model, [[5, 6, 7], [8, 9], [10]], rows=2, do_sample=False)
        assert (len(passes), max(map(len, completions))) == (in_pass, tokens)
    finally:
        interruption.requested.clear()


def test_a_batch_is_as_large_as_its_cache_allows():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    shape = like_llama(sizes | {"num_attention_heads": 32, "num_key_value_heads": 8})
    size = SamplingSize(shape, width=2, room=16 * 2**30)
    rows = size.rows(1024, own=True)  # Llama 3.1 8B caches 128 KiB a token
    assert 120 <= rows < 128
    assert size.need(rows, 1024, own=True) <= 16 * 2**30 < size.need(rows + 1, 1024, own=True)
    assert size.rows(1024, own=False) < rows
    assert SamplingSize(shape, width=2).rows(1024, own=True) == 1
