"""Whether a result is better than its start, and the likely cause if it isn't."""

from functools import partial
from statistics import fmean

import pytest

from tests.fixtures.training import chats, start, write_rows
from trainer.runs.causes import FLATTERED, curve_of
from trainer.runs.verdict import Verdict, with_verdict, worse
from trainer.supervisor.objects import ENDED_WORSE
from trainer.tasks.state import ROWS_ONE_BY_ONE

UP, DOWN, RIGHT, WRONG = (0, 1), (1, 0), (1, 1), (0, 0)
FAILS_ONCE = """
CALLS = []
def calls(completions, **_):
    CALLS.append(1)
    assert len(CALLS) != 2
    return [len(CALLS)] * len(completions)
"""
LOOPS = {"loops": True}
THINKING = {"content": "", "reasoning_content": "Let me see", "cut_off": True}


def rows(count, change, score="exact_match", **keys):
    line = {"prompt": "Which team?", "reference": "billing", "before": "", "after": ""} | keys
    return [line | {score: {"before": change[0], "after": change[1]}} for _ in range(count)]


def both(first, second):
    return [one | other for one, other in zip(first, second, strict=True)]


def cut(text):
    return {"content": text, "cut_off": True}


def held_out(before, after, p_value, by="loss", count=50):
    test = {"by": by, "rows": count, "better": 30, "worse": 20, "p_value": p_value, "total": after - before}
    return {f"eval_{by}_before": before, f"eval_{by}_after": after, "held_out_test": test}


def curve(training, evaluated=(), key="loss"):
    lines = [{"step": step, key: value} for step, value in enumerate(training, 1)]
    for line, value in zip(lines, evaluated, strict=False):
        line["eval_loss"] = value
    return {"curve": curve_of(lines)}


def judge(lines, result):
    names = [name for name in ("exact_match", "contains", "json") if lines and name in lines[0]]
    means = {
        name: {when: fmean(line[name][when] for line in lines) for when in ("before", "after")}
        for name in names
    }
    return with_verdict({"steps": 10, "scores": means} | result, lines)


CASES = {
    "six rows gain": (rows(6, UP) + rows(9, WRONG), {}, "better: exact_match rose from 0.0000 to 0.4000"),
    "five rows gain": (rows(5, UP) + rows(9, WRONG), {}, "no clear change: too few rows to tell"),
    "five rows in all": (rows(5, UP), {}, "no clear change: at least 6 rows"),
    "six rows lose": (rows(6, DOWN), held_out(2, 1, 0), "worse: training pulls against exact_match"),
    "trained rows gain": (rows(9, UP, trained=True) + rows(9, WRONG), {}, "no clear change: on 9 rows"),
    "choosing rows gain": (rows(9, UP, chooses=True) + rows(9, WRONG), {}, "no clear change: on 9 rows"),
    "one row has many questions": (rows(9, UP, row=1) + rows(9, WRONG), {}, "no clear change: on 10 rows"),
    "flattered gains": (rows(9, UP), {"held_out": {"flattered": True}}, "not measured: also chose the step"),
    "flattered losses": (rows(9, DOWN), {"held_out": {"flattered": True}}, "worse: fell from 1.0000"),
    "the rows changed": (rows(9, UP), {"rows_changed_after_step": 4}, "not measured: have been trained on"),
    "two scores disagree": (
        both(rows(9, UP), rows(9, DOWN, "contains")),
        {},
        "worse: contains fell from 1.0000 to 0.0000 on 9 rows (p = 0.004), though exact_match rose",
    ),
    "a second score is barely up": (both(rows(6, WRONG), rows(6, UP, "json")), {}, "no clear change: stayed"),
    "a second score is clearly up": (both(rows(7, WRONG), rows(7, UP, "json")), {}, "better: json rose"),
    "the start was still thinking": (
        rows(9, UP, before_message=THINKING) + rows(5, UP),
        {},
        "not measured: 9 untrained answers ran out of room",
    ),
    "so an earlier release's text shows": (rows(9, UP, before="<think>Hm"), {}, "not measured: out of room"),
    "the others suffice": (rows(9, UP, before_message=THINKING) + rows(6, UP), {}, "better: on 15 rows"),
    "the start had begun well": (rows(9, UP, before_message=cut("bil")), {}, "not measured: out of room"),
    "the start was wrong already": (rows(9, UP, before_message=cut("Well, it")), {}, "better: rose"),
    "it could have come later": (
        rows(9, UP, "contains", before_message=cut("Well, it")),
        {},
        "not measured: raise eval.max_new_tokens",
    ),
    "the start was looping": (
        rows(9, UP, "contains", before_message=cut("so so") | LOOPS),
        {},
        "better: rose",
    ),
    "the result runs on": (
        rows(9, DOWN, after_message=THINKING),
        {},
        "worse: 9 of 9 trained answers ran out",
    ),
    "the result loops": (rows(9, DOWN, after_message=THINKING | LOOPS), {}, "worse: repeat themselves"),
    "another score failed": (rows(9, UP), {"score_errors": {"mine": ""}}, "not measured: score mine failed"),
    "it was perfect": (rows(9, RIGHT), curve([1, 1]), "no clear change: every answer was right before"),
    "it learned nothing": (rows(9, WRONG), curve([2, 2.1, 2]), "no clear change: it learned little"),
    "only its loss fell": (rows(9, WRONG), held_out(2, 1, 0), "no clear change: no answer scores yet"),
    "only its loss can show harm": (rows(9, WRONG), held_out(2, 9, 0), "worse: no score could fall below 0"),
    "the loss fell": (
        [],
        held_out(2, 1, 0.01),
        "better: held-out loss fell from 2.0000 to 1.0000 on 50 rows",
    ),
    "the loss barely moved": ([], held_out(2, 1.9999, 0), "no clear change: held-out loss fell"),
    "the loss is noisy": ([], held_out(2, 1.9, 0.3), "no clear change: too few rows to tell"),
    "it diverged": ([], held_out(2, 7, 0) | curve([2, 30, *[7] * 18]), "worse: training diverged"),
    "it overfits": (
        [],
        held_out(2, 3, 0) | curve([2, 1, 0.1], [1.8, 1.5, 3]),
        "worse: the held-out loss fell to 1.5000 at step 2, and then rose to 3.0000",
    ),
    "its rows are unlike": ([], held_out(2, 3, 0) | curve([2, 1]), "worse: hurts the held-out ones"),
    "the accuracy rose": ([], held_out(0.5, 0.9, 0, "accuracy"), "better: held-out accuracy rose"),
    "the reward fell": (
        [],
        held_out(0.5, 0.1, 0, "reward") | curve([0.5, 0.1], key="reward"),
        "worse: the reward in training fell",
    ),
    "no rows are held out": ([], {}, "not measured: it has no held-out rows"),
    "all were trained on": (
        rows(9, UP, trained=True),
        {"held_out": {"rows": 9, "trained": 9}},
        "not measured: all 9 held-out rows were trained on",
    ),
    "an earlier release's loss": (
        [],
        {"eval_loss_before": 2, "eval_loss_after": 3},
        "not measured: held-out loss rose from 2.0000 to 3.0000, but the run has no values by row",
    ),
}


@pytest.mark.parametrize(("lines", "result", "expected"), CASES.values(), ids=CASES)
def test_the_verdict_follows_from_the_reported_rows(lines, result, expected):
    result = judge(lines, result)
    verdict, (outcome, _, words) = Verdict.of(result), expected.partition(": ")
    assert verdict.outcome == outcome and words in " ".join(verdict.lines), verdict
    assert bool(worse(result)) == (outcome == "worse")
    assert bool(verdict.advice) == (outcome != "better")


def test_steps_after_the_kept_one_explain_nothing():
    lines = [{"step": step, "loss": loss, "eval_loss": loss} for step, loss in enumerate([3, 1, 9], 1)]
    assert curve_of(lines, kept=2) == curve_of(lines[:2]) != curve_of(lines)


@pytest.mark.slow
def test_a_real_run_says_that_it_is_worse_and_why(quick_model, tmp_path):
    """It has more held-out rows than are tallied one by one, and a learning rate that wrecks the model."""
    held_out = chats(8 + ROWS_ONE_BY_ONE + 12)[8:]
    recipe = {
        "model": str(quick_model),
        "method": "full",
        "data": {
            "train": write_rows(tmp_path / "rows.jsonl", chats(8)),
            "eval": write_rows(tmp_path / "held-out.jsonl", held_out),
        },
        "train": {"max_steps": 4, "global_batch_size": 8, "learning_rate": 1.0, "precision": "fp32"},
        "eval": {"every_steps": 4},
    }
    (message := tmp_path / "termination-log").touch()
    run = start(tmp_path / "run", recipe, 2, fault=partial(end_message_goes_to, message)).succeeded()
    result = run.json("result.json")
    test = result["held_out_test"]
    assert (test["rows"], test["better"] + test["worse"]) == (112, 104 + 1)  # The last batch counts once.
    assert "training diverged" in worse(result) and message.read_text() == ENDED_WORSE
    assert "verdict: worse than its start: held-out loss rose" in run.output
    assert (
        "**Verdict: worse than its start:** held-out loss rose"
        in (run.folder / "model/README.md").read_text()
    )


def end_message_goes_to(file):
    from trainer.train import result

    result.TERMINATION_LOG = file


@pytest.mark.slow
def test_plain_text_never_stops_and_a_score_that_fails_at_a_step_is_counted(quick_model, tmp_path):
    (tmp_path / "own.py").write_text(FAILS_ONCE)
    texts = [{"text": f"Thing {n} is red, round and warm."} for n in range(12)]
    recipe = {
        "model": str(quick_model),
        "data": {
            "train": write_rows(tmp_path / "rows.jsonl", texts[:4]),
            "eval": write_rows(tmp_path / "held-out.jsonl", texts[4:]),
        },
        "train": {"max_steps": 2, "global_batch_size": 4},
        "eval": {"best": f"{tmp_path}/own.py:calls", "every_steps": 1, "max_new_tokens": 24},
    }
    run = start(tmp_path / "run", recipe).succeeded()
    result = run.json("result.json")
    assert result["cut_off"]["before"] > 2 and result["verdict"]["evidence"].endswith(FLATTERED)
    assert result["best"]["step"] == 2 and "failed at 1 of the evaluations" in run.output
