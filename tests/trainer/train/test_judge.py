"""Real runs that a scripted judge scores and rewards, through its failures."""

# ruff: noqa: F811

import os
import re
import signal
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer
from typer.testing import CliRunner

from tests.fixtures.judge import (  # noqa: F401
    KEY,
    OVERLOADED,
    SECRET,
    by_length,
    completion,
    error,
    impatient,
    judge,
    verdict,
)
from tests.fixtures.training import chats, start, write_rows
from tests.fixtures.workspace import read_lines
from trainer import variables
from trainer.local.finished import FinishedRun
from trainer.local.gguf.held_out import HeldOutRows
from tunestack.cli import app

pytestmark = pytest.mark.slow
STEADY = "def steady(completions, **_):\n    return [2] * len(completions)\n"


@pytest.fixture
def recipe(quick_model, judge, tmp_path):
    rows = chats(10)
    files = {"train": rows[:6], "eval": rows[6:]}
    return {
        "model": str(quick_model),
        "data": {key: write_rows(tmp_path / f"{key}.jsonl", each) for key, each in files.items()},
        "train": {"max_steps": 3, "global_batch_size": 2, "learning_rate": 3e-2, "precision": "fp32"},
        "eval": {"scores": ["judge"], "judge": judge.block, "max_new_tokens": 6},
    }


def started(folder, recipe, ranks=1, key=KEY, **changes):
    return start(folder, recipe, ranks, {SECRET: key}, **changes)


def test_a_wrong_key_is_named_before_the_model_is_looked_for(recipe, tmp_path):
    said = started(tmp_path / "run", recipe, key="sk-wrong", model=str(tmp_path / "absent")).refused()
    assert "eval.judge.secret" in said and "sk-wrong" not in said and "absent" not in said


def test_an_outage_after_training_costs_only_the_score_which_score_makes_up_for(
    recipe, judge, tmp_path, monkeypatch
):
    folder = tmp_path / "run"
    judge.script = lambda material: OVERLOADED if (folder / "model").exists() else verdict(rating=2)
    run = started(folder, recipe, fault=impatient).succeeded()
    result = run.json("result.json")
    assert run.weights and result["scores"] == {"judge": {"before": 0.2, "after": None}}
    assert "answered 503" in result["score_errors"]["judge"] and "`tunestack score`" in run.output
    assert {"role": "system", "content": "Be brief."} in judge.asked[0]["prompt"] and judge.asked[0][
        "reference"
    ]

    judge.asked.clear()
    judge.script = lambda m: completion("Hm.") if "thing 7" in str(m["prompt"]) else verdict("Apt.", rating=9)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variables.PATHS, "{}")
    done = CliRunner().invoke(app, ["score", str(folder)], catch_exceptions=False)
    assert "up to 8 answers, with their rows, go to the judge, wise-1 at 127.0.0.1" in done.stderr
    assert len(judge.asked) == 4  # The untrained answers' verdicts are the run's.
    result = run.json("result.json")
    assert result["unreadable"] == {"before": 0, "after": 1} and "score_errors" not in result
    assert (
        result["scores"]["judge"]["after"] is None and "0 can't be read before training and 1" in done.stdout
    )
    first, second, *_ = (line["judge"] for line in read_lines(folder / "predictions.jsonl"))
    assert (first["after"], first["after_reason"]) == (0.9, "Apt.")
    assert (second["after"], second["unreadable"]) == (None, True)
    assert not any(KEY.encode() in file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert "127.0.0.1" not in (folder / "model/README.md").read_text()

    def exported():
        """What `export` says of a file that answers every row with nothing."""
        stored = HeldOutRows(FinishedRun.at(folder))
        reply = {"tokens_evaluated": 0, "tokens": [2], "stop_type": "eos"}
        server, prompts = SimpleNamespace(complete=lambda *_: reply), [None] * len(stored.questions)
        return "\n".join(
            stored.compare(server, AutoTokenizer.from_pretrained(folder / "model"), prompts, None)
        )

    said = exported()
    assert "judge: 0.9000 for the file, 0.9000 for the run" in said and "1 of the file's verdicts" in said
    monkeypatch.delenv(SECRET)
    assert f"judge: the file has no score: error: eval.judge.secret: {SECRET} has no value" in exported()


def test_a_signal_to_a_rank_that_waits_for_the_judges_rank_saves_the_step(recipe, judge, tmp_path):
    judge.script = lambda material: by_length(material) if len(judge.asked) <= 4 else OVERLOADED
    keys = {"best": "judge", "every_steps": 1}
    run = started(tmp_path / "run", recipe, 2, eval=keys)
    run.wait_until(lambda: len(judge.asked) > 4)
    os.kill(run.processes[1].pid, signal.SIGTERM)
    assert run.wait().codes == [75, 75] and "stopped after step 1; start it again" in run.output
    assert (run.folder / "checkpoints/step-1/complete.json").exists()


def test_as_a_reward_it_survives_an_outage_and_a_revoked_key(recipe, judge, tmp_path):
    (tmp_path / "rewards.py").write_text(STEADY)
    prompts = [{"prompt": f"Describe thing {row}."} for row in range(8)]
    files = {"train": prompts[:6], "eval": prompts[6:]}
    recipe = recipe | {
        "task": "grpo",
        "rewards": [f"{tmp_path}/rewards.py:steady", "judge"],
        "data": {key: write_rows(tmp_path / f"{key}.jsonl", each) for key, each in files.items()},
        "eval": {"judge": judge.block},
        "trl": {"max_completion_length": 6, "num_generations": 4, "reward_weights": [1, 3]},
    }
    folder, seen = tmp_path / "run", {}

    def until(count, failure):
        """Each prompt's first answer has no verdict, and no answer has to a held-out and a trained prompt."""

        def script(material):
            prompt = str(material["prompt"])
            if prompt not in seen and len(seen) >= count:
                return failure
            first = seen.setdefault(prompt, material["answer"]) == material["answer"]
            return completion("Hm.") if first or re.search("thing [37]", prompt) else verdict(rating=5)

        judge.script = script

    until(4, OVERLOADED)  # two held-out prompts, and two a step
    run = started(folder, recipe, fault=impatient).wait()
    assert run.codes == [75] and "was given 0 s, so the run stopped after step 1" in run.output

    revoked = error(401, "Incorrect API key provided.", "invalid_api_key")
    until(6, revoked)
    judge.before_all = lambda _: (
        len(seen) >= 6 and len({str(m["prompt"]) for m in judge.asked}) > 6 and revoked
    )
    assert "eval.judge.secret" in started(folder, recipe).refused()
    assert (folder / "checkpoints/step-2/complete.json").exists()

    until(8, None)
    judge.before_all = lambda _: None
    run = started(folder, recipe).succeeded()
    # As a 0, an unreadable verdict would lower the reward, and set its completion apart from the others.
    assert run.column("reward") == [3.5] * 3 and run.column("grad_norm") == [0] * 3
    assert sorted(run.column("unreadable_rewards")) == [0.25, 0.25, 0.625]
    result = run.json("result.json")
    assert (result["eval_unreadable_rewards_before"], result["judge_weight"]) == (0.625, 3)
    assert "eval_reward_after" not in result and result["verdict"]["outcome"] == "not measured"
    assert "held-out reward, 62.5% can't be read before" in run.output
    assert not any("reference" in each for each in judge.asked)
