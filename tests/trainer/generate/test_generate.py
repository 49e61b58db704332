"""`task: generate` answers as a plain loop does, on any ranks and through interruptions, and filters."""

import json
import os
import shutil
import signal
from functools import partial

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.fixtures.faults import several, signal_self
from tests.fixtures.finished import plain_answer, user
from tests.fixtures.flaky_bucket import flaky_bucket
from tests.fixtures.judge import KEY, OVERLOADED, SECRET, impatient, judge, verdict  # noqa: F401
from tests.fixtures.training import WORDS, start, write_rows
from tests.fixtures.workspace import read_lines
from trainer import variables
from trainer.chat.tokenizer import load_tokenizer
from trainer.sources.locations import resolve_model
from trainer.spec import Recipe
from trainer.tokenize import prepare

pytestmark = pytest.mark.slow
LENGTH, SYSTEM = 8, {"role": "system", "content": "Be brief."}
THINGS = [f"{WORDS[number % 12]} thing {number}" for number in range(30)]
ROWS = [{"id": f"{number:03}", "Thing": thing, "answer": "theirs"} for number, thing in enumerate(THINGS)]


@pytest.fixture(scope="module")
def recipe(teacher, tmp_path_factory):
    prompts = write_rows(tmp_path_factory.mktemp("prompts") / "rows.jsonl", ROWS)
    return {
        "task": "generate",
        "model": str(teacher),
        "data": {"prompts": prompts, "prompt": "Describe {thing}.", "system": SYSTEM["content"]},
        "generate": {"max_new_tokens": LENGTH},
        "train": {"precision": "fp32"},
    }


@pytest.fixture(scope="module")
def whole(recipe, tmp_path_factory):
    return start(tmp_path_factory.mktemp("whole") / "run", recipe).succeeded()


def small_batches(trial_rows=1000):
    from trainer.generate import loop

    loop.FIRST_BATCH, loop.TRIAL_ROWS, loop.SAMPLER_ROWS = 2, trial_rows, 4


def in_batch(number, action, rank=0):
    from trainer.generate import loop

    own, calls = loop.generate_answers, []

    def generate_answers(*arguments, **options):
        calls.append(None)
        if len(calls) == number and int(os.environ["RANK"]) == rank:
            action()
        return own(*arguments, **options)

    loop.generate_answers = generate_answers


def stopped_in_batch(number, how=signal.SIGTERM, rank=0):
    return partial(several, small_batches, partial(in_batch, number, partial(signal_self, how), rank))


def files(run):
    return [(run.folder / name).read_text() for name in ("answers.jsonl", "dataset/rows.jsonl")]


def test_every_row_is_answered_in_order_as_a_plain_loop_answers_it(whole, teacher, recipe):
    model = AutoModelForCausalLM.from_pretrained(teacher)
    tokenizer = load_tokenizer(Recipe.model_validate(recipe), resolve_model(str(teacher)))
    chats = ([SYSTEM, user(f"Describe {thing}.")] for thing in THINGS)
    expected = [plain_answer(model, tokenizer, chat, LENGTH) for chat in chats]
    lines = read_lines(whole.folder / "answers.jsonl")
    assert [{key: line[key] for key in ROWS[0]} for line in lines] == ROWS
    assert [line["predicted_answer"] for line in lines] == expected and len(set(expected)) > 5
    assert not (whole.folder / "checkpoints").exists()


def test_the_data_set_has_the_finished_answers_with_the_prompts_columns_alone(whole):
    lines = read_lines(whole.folder / "answers.jsonl")
    outcomes = [line["predicted_answer_left_out"] or "kept" for line in lines]
    assert {"kept", "cut_off"} <= set(outcomes)
    assert whole.json("result.json")["answers"] == {each: outcomes.count(each) for each in set(outcomes)}
    assert read_lines(whole.folder / "dataset/rows.jsonl") == [
        {"Thing": line["Thing"], "completion": [{"role": "assistant", "content": line["predicted_answer"]}]}
        for line in lines
        if not line["predicted_answer_left_out"]
    ]


def test_a_signal_a_kill_and_a_damaged_save_lose_only_their_rows_on_any_ranks(whole, recipe, tmp_path):
    folder = tmp_path / "run"
    first = start(folder, recipe, ranks=2, fault=stopped_in_batch(3, rank=1)).wait()
    assert first.codes == [75, 75], first.output
    assert first.column("step") == [4, 12]  # The second batch wasn't due, and is saved at the signal.
    every_batch = {"checkpoint": {"every_steps": 1}}
    second = start(folder, recipe, fault=stopped_in_batch(3, signal.SIGKILL), **every_batch).wait()
    assert "continuing after 12 rows" in second.output and second.column("step") == [4, 12, 14, 18]
    (folder / "checkpoints/step-12/answers.jsonl").write_text("{}\n")
    (folder / "run.json").write_text("{")
    last = start(folder, recipe, ranks=3).succeeded()
    assert "step-12 again" in last.output and "continuing after 10 rows" in last.output
    assert files(last) == files(whole) and last.column("step")[-1] == len(ROWS)


def test_saved_answers_are_not_continued_with_other_prompts_or_weights(
    recipe, teacher, quick_model, tmp_path
):
    prompts = write_rows(tmp_path / "rows.jsonl", ROWS)
    shutil.copytree(teacher, model := tmp_path / "model")
    again = partial(
        start,
        tmp_path / "run",
        recipe,
        environment={variables.PATHS: json.dumps({"nfs://rows.jsonl": prompts})},
        model=str(model),
        data={"prompts": "nfs://rows.jsonl"},
    )
    assert again(fault=stopped_in_batch(2)).wait().codes == [75]
    write_rows(tmp_path / "rows.jsonl", ROWS[::-1])
    assert "data.prompts: 'nfs://rows.jsonl' has changed since this run began" in again().refused()
    shutil.copy(quick_model / "model.safetensors", model)
    assert "aren't those that the run began with" in again().refused()
    assert len(read_lines(tmp_path / "run/checkpoints/step-2/answers.jsonl")) == 2


SCORES = """
import json, pathlib

def length(completions, id, **kwargs):
    turns = [each[0] for each in completions]
    with pathlib.Path({log!r}).open("a") as log:
        log.writelines(json.dumps([row, turn]) + "\\n" for row, turn in zip(id, turns))
    return [None if row == "000" else len(turn["text"]) for row, turn in zip(id, turns)]

def never(completions, **kwargs):
    return [0] * len(completions)
"""


def test_the_best_finished_sample_is_taken_and_kept_if_it_passes(recipe, tmp_path):
    (file := tmp_path / "scores.py").write_text(SCORES.format(log=str(tmp_path / "seen")))
    keys = {"score": f"{file}:length", "samples": 4, "min_score": 6}
    run = start(tmp_path / "run", recipe, ranks=2, generate=keys).succeeded()
    seen, lines = read_lines(tmp_path / "seen"), read_lines(run.folder / "answers.jsonl")
    assert lines[0]["predicted_answer_score"] is None and lines[0]["predicted_answer_left_out"]
    outcomes = set()
    for line in lines[1:]:
        drawn = [turn for row, turn in seen if row == line["id"]]
        assert len(drawn) == 4
        if ended := [len(turn["text"]) for turn in drawn if not turn["cut_off"]]:
            assert line["predicted_answer_score"] == len(line["predicted_answer"]) == max(ended)
            assert (line["predicted_answer_left_out"] is None) == (max(ended) >= 6)
        outcomes.add(line["predicted_answer_left_out"])
    assert {None, "low_score"} <= outcomes and len({turn["text"] for _, turn in seen}) > 2 * len(ROWS)


def test_a_score_that_keeps_nothing_ends_the_run_early_with_its_answers_saved(recipe, tmp_path):
    (file := tmp_path / "scores.py").write_text(SCORES.format(log=""))
    run = start(
        tmp_path / "run", recipe, fault=partial(small_batches, 10), generate={"score": f"{file}:never"}
    )
    assert "generate.score: answered 10, and kept 0 for training" in run.refused()
    assert run.column("step")[-1] == 10


def test_a_judge_filters_the_answers_and_its_outage_loses_none_that_it_rated(
    whole,
    recipe,
    judge,  # noqa: F811
    tmp_path,
):
    def rating(material):
        return verdict(rating=10 * ("red" in str(material["prompt"])))

    keys = {"generate": {"score": "judge"}, "eval": {"judge": judge.block}}
    again = partial(start, tmp_path / "run", recipe, environment={SECRET: KEY}, **keys)
    assert "eval.judge" in again(environment={SECRET: "wrong"}).refused()
    assert not (tmp_path / "run/run.json").exists()

    judge.script = lambda material: rating(material) if len(judge.asked) <= 6 else OVERLOADED
    stopped = again(fault=partial(several, small_batches, impatient)).wait()
    assert stopped.codes == [75] and "so the run stopped" in stopped.output, stopped.output
    judge.script, judge.asked = rating, []
    run = again().succeeded()
    assert "continuing after 6 rows" in run.output and len(judge.asked) == len(ROWS) - 6
    lines, unfiltered = (read_lines(each.folder / "answers.jsonl") for each in (run, whole))
    assert [line["predicted_answer_score"] for line in lines] == ["red" in thing for thing in THINGS]
    for line, other in zip(lines, unfiltered, strict=True):
        low = None if line["predicted_answer_score"] else "low_score"
        assert line["predicted_answer_left_out"] == (other["predicted_answer_left_out"] or low)
    assert {1, 0} == {line["predicted_answer_score"] for line in lines}


def test_a_built_in_score_goes_by_the_rows_own_answers_which_the_model_does_not_see(whole, recipe, tmp_path):
    given = read_lines(whole.folder / "answers.jsonl")
    kept = [line for line in given if not line["predicted_answer_left_out"]]
    rows = [
        {"thing": line["Thing"], "gold": line["predicted_answer"] if number % 2 else "something else"}
        for number, line in enumerate(kept)
    ]
    keys = {"generate": {"score": "exact_match"}}
    data = {"prompts": write_rows(tmp_path / "rows.jsonl", rows), "columns": {"completion": "gold"}}
    run = start(tmp_path / "run", recipe, data=data, **keys).succeeded()
    scores = [line["answer_score"] for line in read_lines(run.folder / "answers.jsonl")]
    assert scores == [number % 2 for number in range(len(rows))] and len(rows) > 1

    write_rows(tmp_path / "rows.jsonl", [*rows, {"thing": "a"}, {"gold": "b"}])
    said = start(tmp_path / "other", recipe, data=data, **keys).refused()
    assert f"rows.jsonl:{len(rows) + 1}: its answer is missing" in said
    assert f"rows.jsonl:{len(rows) + 2}: has no 'thing', which data.prompt names" in said


def test_a_conversation_keeps_its_turns_and_tools_and_a_student_trains_only_the_new_answer(teacher, tmp_path):
    turns = [
        {"role": "system", "content": "Be red."},
        user("Hi."),
        {"role": "assistant", "content": "Hello."},
    ]
    rows = [
        {"messages": [*turns, user(f"Describe {thing}."), {"role": "assistant", "content": "hidden"}]}
        for thing in THINGS
    ]
    data = {"prompts": write_rows(tmp_path / "rows.jsonl", rows), "max_rows": 25}
    run = start(tmp_path / "run", {"task": "generate", "model": str(teacher), "data": data}).succeeded()
    kept = read_lines(run.folder / "dataset/rows.jsonl")
    assert len(read_lines(run.folder / "answers.jsonl")) == 25 and "hidden" not in json.dumps(kept)
    assert kept and all(row["prompt"][:3] == turns and len(row["prompt"]) == 4 for row in kept)

    student = Recipe.model_validate({"model": str(teacher), "data": {"train": str(run.folder / "dataset")}})
    tokenizer = load_tokenizer(student, resolve_model(str(teacher)))
    for row, written in zip(prepare(student, tokenizer, cache=tmp_path / "cache").train, kept, strict=True):
        trained = AutoTokenizer.from_pretrained(teacher).decode([each for each in row["labels"] if each >= 0])
        assert "Hello" not in trained and written["completion"][0]["content"] in trained


def test_in_a_bucket_the_answers_go_through_googles_client(whole, recipe, tmp_path):
    with flaky_bucket() as bucket:
        environment = {variables.OUTPUT_URL: "gs://b/runs/x/1", "STORAGE_EMULATOR_HOST": bucket.url}
        again = partial(start, tmp_path / "run", recipe, environment=environment)
        assert again(fault=stopped_in_batch(3)).wait().codes == [75]
        assert "continuing after 6 rows" in again().succeeded().output
        names = bucket.names("runs/x/1/")
        assert [bucket.read(f"runs/x/1/{name}").decode() for name in names] == files(whole)
