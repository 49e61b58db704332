"""What `check` says of local rows: their lengths, their split, and the settings that follow from them."""

import json

import pytest

from tests.fixtures.configs import LLAMA_8B
from tunestack.plan.forecast import words
from tunestack.plan.forecast.diagnosis import refusals, warnings

SMALL = LLAMA_8B | {"max_position_embeddings": 4096}


@pytest.fixture
def of(workspace, forecast):
    """Forecasts questions of so many words, in a file of this format."""

    def of(lengths, suffix="jsonl", data=(), **keys):
        rows = [{"question": f"{n} " + "a " * length, "answer": "b"} for n, length in enumerate(lengths)]
        lines = (
            map(json.dumps, rows)
            if suffix == "jsonl"
            else map(",".join, [rows[0], *(row.values() for row in rows)])
        )
        workspace.write(f"data/asked.{suffix}", "\n".join(lines))
        return forecast(SMALL, data={"train": f"data/asked.{suffix}", **dict(data)}, **keys)

    return of


@pytest.mark.parametrize(("suffix", "line"), [("jsonl", 1401), ("csv", 1402)])
def test_a_row_that_the_model_cannot_take_is_refused_wherever_it_is(of, suffix, line):
    [problem] = refusals([of([5] * 1400 + [5000] + [5] * 99, suffix)])
    assert (problem.file, problem.line) == (f"data/asked.{suffix}", line)
    assert "set `train.max_length: 4096`" in problem.message


def test_the_memory_follows_the_longest_row_beyond_the_sample_too(of):
    work = of([5] * 1400 + [3000] + [5] * 99).work
    assert work.rows == 1500 and 3000 < work.longest < 3600


def test_a_length_that_the_memory_cannot_take_is_refused_with_one_that_it_can(workspace, forecast):
    workspace.write("data/long.jsonl", json.dumps({"question": "a " * 100_000, "answer": "b"}))
    [problem] = refusals([forecast(data={"train": "data/long.jsonl"}, compute={"pool": "t4"})])
    assert "doesn't fit" in problem.message and "train.max_length: " in problem.message


def test_a_held_out_row_must_fit_whole_whatever_max_length_is(workspace, forecast):
    workspace.write("data/long.jsonl", json.dumps({"question": "a " * 100_000, "answer": "b"}))
    found = forecast(data={"train": "data/rows.jsonl", "eval": "data/long.jsonl"}, train={"max_length": 512})
    [problem] = refusals([found])
    assert found.verdict == "fits" and "is answered whole" in problem.message


def test_the_rows_that_max_length_cuts_are_counted_in_check_and_in_the_review(of):
    found = of([5] * 1400 + [500] * 100, train={"max_length": 256})
    [warning] = warnings(found.workload.target, [found])
    assert "cuts or drops about 100 of 1,500 training rows" in warning.message
    assert "cuts or drops about 100 rows" in words.amount(found)


def test_plain_text_is_counted_in_the_rows_that_it_is_split_into(forecast):
    work = forecast(rows=3, words=999, train={"max_length": 101}).work
    assert (work.rows, work.tokens, work.cut) == (30, 3000, 0)


def test_an_empty_side_is_refused(of):
    [problem] = refusals([of([5] * 3, data={"eval_fraction": 0.001})])
    assert (problem.key, problem.message[:28]) == ("data.eval_fraction", "holds out none of the 3 rows")


def test_the_choice_is_shown_and_decides_the_steps(of):
    found = of([5] * 80, defaults=True)
    chosen = found.work.chosen
    assert found.work.steps == chosen["epochs"] * 80 // chosen["global_batch_size"] > 50
    for text in dict(words.details(found))["Chosen"], words.amount(found):
        assert (
            f"epochs {chosen['epochs']}, global_batch_size {chosen['global_batch_size']}, learning_rate"
            in text
        )


def test_uncounted_rows_may_be_fewer_and_take_more_steps(of, forecast):
    bound = forecast(data={"train": "gs://ours/rows.jsonl", "max_rows": 400}, defaults=True).work
    assert bound.steps >= of([5] * 390, defaults=True).work.steps and not bound.chosen


def test_notes_beside_a_table_are_named(workspace, forecast):
    workspace.write("data/set/faq.csv", "question,answer\na,b\n")
    workspace.write("data/set/notes.txt", "Ask for the March export.")
    [warning] = forecast(data={"train": "data/set"}).work.warnings
    assert "data/set/notes.txt: passed over" in warning.message
