"""Whole runs on a mixture's adapted experts: each task, QLoRA, and a run that began under earlier rules."""

import json
import re
from contextlib import chdir
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fixtures.architectures import save_family
from tests.fixtures.training import (
    as_if_killed,
    chats,
    preferences,
    reworded,
    start,
    write_rows,
)
from tests.trainer.fast.test_quantised_experts import loaded, reference
from tests.trainer.model.test_families import loss_alone
from trainer.local.conversation import conversation_with
from trainer.local.finished import FinishedRun
from trainer.spec import Recipe
from trainer.tokenize import prepare
from tunestack.commands.results import merge


@pytest.fixture(scope="module")
def recipe(small_tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixture")
    rows = write_rows(folder / "rows.jsonl", chats(3))
    return {
        "model": str(save_family(folder / "base", small_tokenizer, "qwen3_moe")),
        "method": "qlora",
        "data": {"train": rows, "eval": reworded(rows)},
        "train": {"max_steps": 3, "learning_rate": 2e-3, "precision": "fp32", "warmup_ratio": 0},
        "checkpoint": {"every_steps": 2},
        "eval": {"scores": ["exact_match"], "max_new_tokens": 2},
    }


def under_earlier_rules():
    from trainer.train import start

    start.LOADING = 2


@pytest.mark.parametrize(
    "is_earlier", [pytest.param(False, marks=pytest.mark.slow), pytest.param(True, marks=pytest.mark.models)]
)
def test_qlora_resumes_chats_and_merges_with_the_experts_that_it_began_with(recipe, tmp_path, is_earlier):
    first = start(tmp_path / "first", recipe, fault=under_earlier_rules if is_earlier else None).succeeded()
    run = start(as_if_killed(first, tmp_path / "run", 2), recipe).succeeded()
    assert "resuming after step 2" in run.output
    torch.testing.assert_close(run.weights, first.weights, atol=1e-5, rtol=0)
    ranks = json.loads((run.folder / "model/adapter_config.json").read_text())["rank_pattern"]
    assert min(ranks.values()) == (32 if is_earlier else 8)

    base, result = recipe["model"], run.json("result.json")
    rows = prepare(Recipe.model_validate(recipe), AutoTokenizer.from_pretrained(base), tmp_path).eval
    merge(str(run.folder))
    before, after = (
        conversation_with(FinishedRun.at(run.folder), each, None, 2, 0) for each in (True, False)
    )
    models = {
        "eval_loss_before": [loaded(base, packs=False) if is_earlier else reference(base), before.model],
        "eval_loss_after": [AutoModelForCausalLM.from_pretrained(run.folder / "merged"), after.model],
    }
    with chdir(run.folder / "model"):
        exec(re.search(r"(?s)```python\n(.*?)\n```", Path("README.md").read_text())[1], names := {})
    models["eval_loss_after"].append(names["model"])
    for key, own in models.items():
        assert [loss_alone(model, rows) for model in own] == pytest.approx([result[key]] * len(own), abs=1e-4)


def with_rounded_experts_and_folding():
    """Has a rank leave the experts to PEFT and transformers, on plain weights that are rounded."""
    from tests.trainer.fast.test_quantised_experts import rounded
    from trainer.model import loading
    from trainer.tasks import assembly

    def load_base(*given, own=loading.load_base, **options):
        options["quantization_config"].quantises_experts = False
        model = own(*given, **options)
        for weight in (each for each in model.parameters() if each.dim() == 3):
            weight.data = rounded(weight.data)
        return model

    loading.load_base, assembly.unfold_experts = load_base, lambda _: None


@pytest.mark.models
@pytest.mark.parametrize("task", ["dpo", "kto", "grpo"])
def test_a_task_on_packed_experts_gives_the_run_of_pefts_folding(recipe, tmp_path, task):
    rows, changes = preferences(6), {"task": task}
    if task == "grpo":
        (tmp_path / "reward.py").write_text(
            "def letters(completions, **_):\n    return [str(each).count('e') for each in completions]\n"
        )
        rows = [{"prompt": row["prompt"]} for row in rows]
        changes["trl"] = {"max_completion_length": 6, "num_generations": 4, "beta": 0.1}
        changes["rewards"] = [f"{tmp_path / 'reward.py'}:letters"]
    data = {"train": write_rows(tmp_path / "rows.jsonl", rows[:4])}
    data["eval"] = write_rows(tmp_path / "held-out.jsonl", rows[4:])
    recipe = recipe | changes | {"data": data, "eval": {}}
    ours = start(tmp_path / "ours", recipe).succeeded()
    folded = start(tmp_path / "folded", recipe, fault=with_rounded_experts_and_folding).succeeded()
    assert any(each.any() for name, each in ours.weights.items() if "experts.lora_B" in name)
    for column in "loss", "grad_norm":
        assert ours.column(column) == pytest.approx(folded.column(column), rel=1e-2, abs=1e-3)
