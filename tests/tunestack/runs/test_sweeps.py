import json
import subprocess
import sys

import pytest

from tests.fixtures.run_folders import SWEEP, run_files, save, scored_files
from trainer.errors import BadInput
from trainer.runs.causes import FLATTERED
from trainer.runs.parents import ParentCandidates
from trainer.runs.verdict import UNCLEAR
from tunestack.results.best_run import one_run
from tunestack.runs.same_rows import OTHER_ROWS

FEW, MOST = [1] + [0] * 9, [1] * 9 + [0]
FOOTNOTE = (
    "† Flattered: the rows that give these figures also chose the step or the run, or were trained on. "
    "With over 40 held-out rows, half can choose and the others are reported."
)


@pytest.fixture
def sweep(workspace):
    """The ids of the runs with seeds 1 and 2."""
    workspace.experiment(**SWEEP)
    return [workspace.load("sweep={}", f"train.seed={seed}").id for seed in (1, 2)]


@pytest.fixture
def write(tmp_path):
    return lambda run, *values, **keys: save(tmp_path / "runs" / run, scored_files(run, *values, **keys))


def ranks(tunestack, *names):
    return [(now["run"], now["rank"]) for now in json.loads(tunestack("status", *names, "--json").out)]


def test_a_sweep_is_ranked_by_its_first_score_and_not_by_a_loss(sweep, write, tunestack):
    write(sweep[0], FEW, loss=0.1)
    write(sweep[1], MOST, loss=0.9, steps=8, stopped_early=True, best={"by": "loss", "step": 4})
    lines = [" ".join(line.split()) for line in tunestack("status", "x").out.splitlines()]
    assert [line for line in lines if not line.startswith(("likely cause: ", "to try: "))] == [
        "RUN STATE STEP LOSS HELD-OUT LOSS EXACT_MATCH VERDICT LEFT COST RESTARTS RANK SWEEP",
        f"{sweep[1]} finished 8/8 1.2500 2.0000 -> 0.9000† 0.0000 -> 0.9000† not measured "
        "- - 0 1 train.seed=2",
        f"not measured: exact_match rose from 0.0000 to 0.9000 on 10 rows (p = 0.004), but {FLATTERED}",
        "eval.patience stopped it early; it kept step 4, the best by loss",
        f"{sweep[0]} finished 40/40 0.2500 2.0000 -> 0.1000† 0.0000 -> 0.1000† {UNCLEAR} "
        "- - 0 2 train.seed=1",
        f"{UNCLEAR}, so no better than its start: exact_match rose from 0.0000 to 0.1000 "
        "on 10 rows (p = 1.000)",
        "",
        FOOTNOTE,
        "",
        f"Best by exact_match: {sweep[1]} (train.seed=2).",
        "Its verdict: not measured.",
    ]


def test_a_narrow_lead_is_within_noise_and_other_rows_dont_compare(sweep, write, tunestack):
    write(sweep[0], [1] * 10)
    write(sweep[1], MOST)
    assert f"over {sweep[1]} is within the noise of 10 held-out rows (p = 1.000)" in tunestack("status").out
    write(sweep[1], MOST[1:])
    shown = tunestack("status").out
    assert "may not compare" in shown and "noise" not in shown


def test_a_run_without_the_criterion_has_no_rank(sweep, write, tunestack, tmp_path):
    write(sweep[0], MOST, scores={"exact_match": {"before": 0, "after": float("nan")}})
    write(sweep[1], FEW)
    write("x/0123456789", MOST)  # of the experiment's earlier settings
    assert ranks(tunestack) == [(sweep[1], 1), (sweep[0], None), ("x/0123456789", None)]
    shown = tunestack("status").out
    assert "so far, of 1 in 2 runs" in shown and "without exact_match; `tunestack score` adds it" in shown


def test_without_held_out_rows_no_run_is_called_the_best(write, tunestack):
    for run in "x/a", "x/b":
        write(run, FEW, loss=None, scores={})
    shown = tunestack("status").out
    assert "Best" not in shown and "can't be ranked without held-out loss; set data.eval" in shown


@pytest.mark.parametrize(("evaluation", "best"), [({}, "x/b"), ({"scores": ["exact_match"]}, "x/a")])
def test_without_the_experiment_the_recipes_give_criterion_and_swept_keys(write, tunestack, evaluation, best):
    write("x/a", MOST, loss=0.9, recipe={"eval": evaluation, "lora": {"rank": 4}})
    write("x/b", FEW, loss=0.1, recipe={"eval": evaluation, "lora": {"rank": 8}})
    first, _ = json.loads(tunestack("status", "runs/x", "--json").out)
    assert (first["run"], first["rank"], list(first["swept"])) == (best, 1, ["lora.rank"])


def test_an_unfinished_run_shows_its_latest_evaluation_however_long_ago(tunestack, tmp_path):
    files = run_files("x/a", done=2000)
    evaluated = '{"step": 0, "eval_loss": 0.75, "eval_scores/json": 0.5}\n'
    described = '{"format": 1, "run": "x/a", "recipe": {"data": {"eval_fraction": 0.1}}}'
    save(tmp_path / "a", files | {"metrics.jsonl": evaluated + files["metrics.jsonl"], "run.json": described})
    (now,) = json.loads(tunestack("status", "a", "--json").out)
    assert now["held_out"] == {
        "loss": {"before": None, "after": 0.75},
        "json": {"before": None, "after": 0.5},
    }


def test_in_markdown_users_text_stays_text(write, tunestack):
    for run, values, model in ("x/a", FEW, "plain"), ("x/b", MOST, "a|b`\n@you <b>"):
        write(run, values, recipe={"model": model, "eval": {"scores": ["exact_match"]}})
    *lines, _, first, second = tunestack("status", "--markdown").out.splitlines()
    alike = "finished | 40/40 | 2.0000 → 0.5000†"
    assert first.startswith("- `x/b`: `` not measured: ") and "`no clear change, so no better than" in second
    assert lines == [
        "| Run | Rank | `model` | State | Steps | Held-out loss | `exact_match` | Verdict |",
        "| --- | --- | --- | --- | --- | --- | --- | --- |",
        rf"| `x/b` | 1 | `` a\|b`\n@you <b> `` | {alike} | 0.0000 → 0.9000† | not measured |",
        f"| `x/a` | 2 | `plain` | {alike} | 0.0000 → 0.1000† | no clear change |",
        "",
        FOOTNOTE,
        "",
        r"Best by `exact_match`: `x/b` (`` model=a|b`\n@you <b> ``). Its verdict: not measured.",
    ]
    assert "choose one" in tunestack("status", "--markdown", "--json", code=2).err


def test_run_ends_on_the_ranking_and_names_missing_scores(sweep, tunestack, tmp_path, monkeypatch):
    monkeypatch.setattr("tunestack.commands.run.rehearse", lambda *_, **__: 0)
    folders = [f"out/{run.partition('/')[2]}" for run in sweep]
    save(tmp_path / folders[0], scored_files(sweep[0], MOST, scores={}))
    save(tmp_path / folders[1], scored_files(sweep[1], FEW))
    shown = tunestack("run", "x", "--output", "out")
    assert shown.out.splitlines() == folders
    assert f"{sweep[0]} finished without exact_match; `tunestack score {folders[0]}` adds it" in shown.err
    assert f"2 runs: {sweep[1]} (train.seed=2)." in shown.err


@pytest.mark.slow
def test_status_imports_no_torch(sweep, write, tmp_path):
    for run in sweep:
        write(run, FEW)
    command = [sys.executable, "-X", "importtime", "-m", "tunestack", "status", "--wait", "--markdown"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not {"torch", "transformers", "cdktf"} & set(done.stderr.split())


@pytest.mark.parametrize("name", ["x", "runs/x"])
def test_a_finished_run_is_chosen_as_status_ranks_it(sweep, write, tunestack, tmp_path, name):
    """The runs were made before the file had a score, and one with earlier settings is better than both."""
    for run, values, loss in (sweep[0], FEW, 0.2), (sweep[1], MOST, 0.9), ("x/0123456789", [1] * 10, 0.1):
        save(write(run, values, loss=loss), {"model/config.json": "{}"})
    assert ranks(tunestack, name)[0] == (sweep[1], 1)
    assert one_run(name).name == sweep[1]


def figures(value):
    return {"scores": {"exact_match": {"before": 0, "after": value}}}


def test_the_choosing_rows_rank_a_sweep_and_the_others_give_its_figures(sweep, write, tunestack):
    held_out = {"rows": 60, "choosing": 30, "flattered": False, "scored_fingerprint": "a"}
    write(sweep[0], FEW, held_out=held_out, choosing=figures(0.8), all_rows=figures(0.45))
    write(sweep[1], MOST, held_out=held_out, choosing=figures(0.7), all_rows=figures(0.8))
    best, second = json.loads(tunestack("status", "--json").out)
    assert (best["verdict"]["outcome"], second["verdict"]["outcome"]) == ("no clear change", "better")
    assert (best["run"], best["held_out"]["exact_match"]["after"], best["flattered"]) == (
        sweep[0],
        0.1,
        False,
    )

    write(sweep[1], MOST, held_out=held_out | {"choosing": 0})  # It ran before it was one of a sweep.
    best, _ = json.loads(tunestack("status", "--json").out)
    assert (best["run"], best["flattered"], best["verdict"]["outcome"]) == (sweep[1], True, "not measured")
    assert OTHER_ROWS in tunestack("status").out  # Its figures are of all rows, and the other's of half.


@pytest.mark.parametrize(
    "other", [{"held_out": {"scored_fingerprint": "b"}}, {}], ids=["other rows", "format 1"]
)
def test_runs_that_were_judged_on_different_rows_are_not_ranked(sweep, write, tunestack, tmp_path, other):
    write(sweep[0], FEW, held_out={"rows": 10, "by_hash": True, "scored_fingerprint": "a"})
    write(sweep[1], MOST, **other)
    assert {rank for _, rank in ranks(tunestack)} == {None}
    for shown in tunestack("status").out, tunestack("status", "--markdown").out:
        assert "were judged on different rows, so they aren't ranked" in shown
        assert sorted(sweep) == [sweep[part.count(sweep[1]) > 0] for part in shown.split(OTHER_ROWS)]
    parents = ParentCandidates("run://x", {run: str(tmp_path / "runs" / run) for run in sweep}, "exact_match")
    with pytest.raises(BadInput, match="judged on different rows, so none is the best"):
        parents.choose(tmp_path / "child")


def test_a_result_shows_how_many_rows_were_trained_on(write, tunestack):
    write("x/a", FEW, held_out={"rows": 10, "trained": 3})
    assert "3 of 10 held-out rows were trained on" in tunestack("status").out
