import pytest
from transformers import LlamaConfig

from trainer.model import plan
from trainer.spec import Recipe

pytestmark = pytest.mark.slow

RESUME = "the run began in it, so resume on a CPU that has it"


@pytest.mark.parametrize(
    ("fast_bf16", "asked", "earlier", "chosen", "advice"),
    [
        (True, "auto", None, "bf16", None),
        (True, "auto", "fp32", "fp32", None),
        (False, "auto", None, "fp32", None),
        (False, "bf16", None, "bf16", "use auto"),
        (False, "auto", "bf16", "bf16", RESUME),
        (False, "bf16", "bf16", "bf16", RESUME),
    ],
)
def test_precision_follows_the_cpu_and_slow_bf16_gets_advice_that_helps(
    monkeypatch, capsys, fast_bf16, asked, earlier, chosen, advice
):
    monkeypatch.setattr(plan.torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(plan, "has_fast_bf16", lambda: fast_bf16)
    recipe = Recipe(
        model="any", data={"train": "any.jsonl"}, train={"precision": asked}, compute={"fast_path": False}
    )
    assert plan.choose_plan(recipe, LlamaConfig(), earlier).precision == chosen
    warnings = [line for line in capsys.readouterr().err.splitlines() if "bf16" in line]
    assert [line.rpartition("; ")[2] for line in warnings] == ([advice] if advice else [])
