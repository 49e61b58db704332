"""GRPO's sampling on a CUDA device, where a step is replayed as a graph. `make gpu-test` runs these."""

import pytest
import torch

from tests.fixtures.families import family_tokenizer
from tests.fixtures.models import save_model
from tests.fixtures.sampling import PROMPTS, generated, sampled
from tests.fixtures.training import start, write_rows
from tests.trainer.fast.test_equivalence import build
from trainer.inference.sampling import sampler

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]

REWARDS = """
def low(completion_ids, **kwargs):
    return [sum(token < 100 for token in tokens) / len(tokens) for tokens in completion_ids]
"""


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2", "mixtral"])
def test_greedy_completions_are_those_of_generate(family, monkeypatch):
    """With several graphs in a batch: rows are dropped, and the cache grows."""
    monkeypatch.setitem(
        sampler.INTERVALS, "cuda", sampler.DecodingIntervals(tokens=4, slots=16, finished=2, share=0.3)
    )
    model, options = build(family, "lora", device="cuda"), {"do_sample": False, "repetition_penalty": 1.5}
    assert sampled(model, PROMPTS, rows=7, **options) == generated(model, PROMPTS, **options)


def test_python_runs_the_model_for_only_a_few_of_the_tokens():
    model, passes = build("llama", "lora", device="cuda"), []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(1))
    assert max(map(len, sampled(model, PROMPTS, max_new_tokens=100, suppress_tokens=list(range(10))))) == 100
    assert len(passes) == 4  # the prompts, a first step, its capture, and the check of that


@pytest.mark.parametrize(("method", "sharding"), [("lora", "ddp"), ("qlora", "ddp"), ("full", "zero3")])
def test_a_simple_reward_rises_in_sixteen_bits(tmp_path, method, sharding):
    (tmp_path / "rewards.py").write_text(REWARDS)
    rows = [{"prompt": f"What is {'very ' * (row % 3)}{row}?"} for row in range(12)]
    recipe = {
        "model": str(save_model(tmp_path / "model", family_tokenizer("qwen"), "llama", hidden_size=64)),
        "task": "grpo",
        "method": method,
        "rewards": [f"{tmp_path}/rewards.py:low"],
        "data": {"train": write_rows(tmp_path / "rows.jsonl", rows)},
        "train": {"max_steps": 30, "global_batch_size": 4, "learning_rate": 1e-2},
        "compute": {"sharding": sharding},
        "trl": {"max_completion_length": 12},
    }
    run = start(tmp_path / "run", recipe, gpu=True).succeeded()
    assert "sampling with" not in run.output  # neither TRL's, nor without graphs
    assert sum(run.column("reward")[-5:]) > sum(run.column("reward")[:5]) + 0.5
