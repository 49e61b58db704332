"""`predict` answers as a plain transformers loop does, and asks as a run's held-out rows were asked."""

import csv
import json
import shutil
import signal
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from tests.fixtures.finished import finished_run, plain_answer, user
from tests.fixtures.images import picture_rows, save_seeing
from tests.fixtures.training import write_rows
from tests.fixtures.trl_templates import trl_tokenizer
from tests.fixtures.workspace import read_lines
from trainer.chat.default_system import with_default_system
from trainer.chat.tokenizer import load_tokenizer
from trainer.datasets.prompts import PromptReader
from trainer.errors import BadInput
from trainer.inference import prediction
from trainer.inference.answering import Answerer
from trainer.local.conversation import Conversation
from trainer.local.finished import FinishedRun
from trainer.local.prompted import PromptedModel
from trainer.sources.locations import resolve_model
from trainer.spec import Recipe
from trainer.tokenize import prepare
from trainer.tokenize.image_encoder import ImageEncoder
from tunestack.cli import app

pytestmark = pytest.mark.slow
SYSTEM, LENGTH = "Be brief.", 10
THINGS = [f"{'red ' * (number % 5)}thing {number}" for number in range(11)]
DESCRIBE = "--prompt", "Describe {thing}."


def predict(model, *options, data="rows.csv", output="out.jsonl", tokens=LENGTH):
    words = ["predict", model, "--data", data, "--output", output, "--max-new-tokens", tokens, *options]
    return CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)


def answers(file="out.jsonl"):
    return [row["answer"] for row in read_lines(Path(file))]


def restate(run, **keys):
    described = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(described | {"recipe": described["recipe"] | keys}))


@pytest.fixture(autouse=True)
def rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(prediction, "SAMPLER_ROWS", 4)
    Path("rows.csv").write_text("id,thing\n" + "".join(f"{n:03},{each}\n" for n, each in enumerate(THINGS)))


@pytest.fixture(scope="module")
def tokenizer(quick_model):
    return AutoTokenizer.from_pretrained(quick_model)


def plain_loop(model, tokenizer):
    chats = ([{"role": "system", "content": SYSTEM}, user(f"Describe {each}.")] for each in THINGS)
    return [plain_answer(model, tokenizer, chat, LENGTH) for chat in chats]


def test_a_run_answers_unlabelled_rows_as_a_plain_loop_does(quick_model, tokenizer):
    expected = plain_loop(finished_run(run := Path("run"), quick_model, system=SYSTEM), tokenizer)
    data = {"train": "x", "prompt": DESCRIBE[1], "columns": {"completion": ["a", "b"]}, "system": SYSTEM}
    restate(run, data=data)
    done = predict(run, output="new/out.jsonl")
    assert done.stdout == "new/out.jsonl\n" and len(set(expected)) > 1
    assert read_lines(Path("new/out.jsonl")) == [
        {"id": f"{n:03}", "thing": THINGS[n], "answer": answer} for n, answer in enumerate(expected)
    ]
    assert [file.name for file in Path("new").iterdir()] == ["out.jsonl"]
    (run / "result.json").unlink()
    with pytest.raises(BadInput, match="no finished training"):
        predict(run)


def test_any_model_takes_a_prompt_and_a_system_prompt(quick_model, tokenizer):
    predict(quick_model, *DESCRIBE, "--system", SYSTEM)
    assert answers() == plain_loop(AutoModelForCausalLM.from_pretrained(quick_model), tokenizer)


def test_a_model_in_bf16_can_answer_in_fp32(quick_model, tokenizer):
    folder = shutil.copytree(quick_model, "rounded")
    AutoModelForCausalLM.from_pretrained(quick_model, dtype="bfloat16").save_pretrained(folder)
    predict(folder, *DESCRIBE, "--system", SYSTEM, "--fp32")
    assert answers() == plain_loop(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), tokenizer)


def test_a_model_without_a_template_continues_the_text(quick_model, tokenizer):
    model = finished_run(Path("run"), quick_model, template=False)
    predict(base := shutil.copytree("run/model", "adapter"), "--prompt", "A {thing} is")
    assert answers() == [plain_answer(model, tokenizer, f"A {each} is", LENGTH) for each in THINGS]
    with pytest.raises(BadInput, match="no chat template"):
        predict(base, *DESCRIBE, "--system", SYSTEM, output="other.csv")


CALL = {"role": "assistant", "tool_calls": [{"name": "look", "arguments": {"at": "it"}}]}
TOOLS = [{"name": "look", "description": "Looks.", "parameters": {"type": "object", "properties": {}}}]
CHAT = {"messages": [user("Q"), CALL, {"role": "tool", "content": "Red."}], "tools": TOOLS}
THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize(
    ("template", "keys", "asked", "answer"),
    [
        ("gemma", {"data": {"system": SYSTEM}}, {"question": "Q"}, {"answer": "A"}),
        ("qwen3", {}, {"question": "Q"}, {"answer": "A"} | THINKING),
        ("qwen3", {}, CHAT, {"messages": [*CHAT["messages"], {"role": "assistant", "content": "A"}]}),
        ("qwen3", {"task": "grpo", "trl": THINKING}, {"question": "Q", "tools": TOOLS}, {"answer": "A"}),
        ("qwen3", {"task": "dpo"}, {"prompt": "Q"}, {"chosen": "A", "rejected": "B"}),
        (None, {}, {"prompt": "Q"}, {"completion": "A"}),
        (None, {}, {"prompt": "Q"}, {"response": "A"}),
    ],
)
def test_rows_are_asked_as_the_held_out_ones_were(quick_model, tmp_path, template, keys, asked, answer):
    base, run = shutil.copytree(quick_model, tmp_path / "base"), tmp_path / "run"
    (base / "chat_template.jinja").unlink()
    finished_run(run, base)
    if template:
        trl_tokenizer(template).save_pretrained(base)
    labelled = write_rows(Path("labelled.jsonl"), [asked | answer])
    keys = keys | {"data": {"train": labelled, "eval": labelled} | keys.get("data", {})}
    recipe = Recipe(model=str(base), **keys)
    prepared = prepare(
        recipe, trained := load_tokenizer(recipe, resolve_model(str(base))), tmp_path / "cache"
    )
    shutil.copytree(prepared.folder, run / "rows")
    with_default_system(trained, recipe.data.system).save_pretrained(run / "model")
    restate(run, **keys)
    model = PromptedModel.of_run(FinishedRun.at(run), None)
    for file in labelled, write_rows(Path("unlabelled.jsonl"), [asked]):
        (batch,) = model.encoder().batches(PromptReader(file, model.form), 8)
        assert [each.prompt_ids for each in batch.questions] == [prepared.questions[-1].prompt_ids]


def test_an_answer_has_its_calls_and_no_reasoning_and_those_cut_off_are_counted(
    quick_model, tokenizer, monkeypatch
):
    call = '<tool_call>\n{"name": "look", "arguments": {"at": "it"}}\n</tool_call>'
    written = [f"<think>\nHm.\n</think>\n\nRed.{tokenizer.eos_token}", call + tokenizer.eos_token, "And then"]
    monkeypatch.setattr(Answerer, "answer", lambda *_: list(map(tokenizer.encode, written)))
    Path("rows.csv").write_text("question,answer\nQ,a\nR,b\nS,c\n")
    said = predict(quick_model, output="out.csv").stderr
    with Path("out.csv").open(newline="") as file:
        found = [(row["answer"], row["predicted_answer"]) for row in csv.DictReader(file)]
    assert found == [("a", "Red."), ("b", call), ("c", "And then")]
    assert "1 answer ran out of room (first: rows.csv:4)" in said and "'predicted_answer'" in said


def test_mistakes_are_named_before_the_weights_are_loaded(make_model):
    model = make_model("llama", max_position_embeddings=128)
    (model / "model.safetensors").write_text("unreadable")
    good, image = {"question": "Q"}, picture_rows(Path(), 1)[0]
    write_rows(Path("rows.jsonl"), [good, {"question": "red " * 200}, {"thing": "Q"}, image, good])
    with pytest.raises(BadInput) as error:
        predict(model, data="rows.jsonl")
    long, lacking, seeing = map(str, error.value.problems)
    assert long.startswith("rows.jsonl:2: its prompt has") and "only 128 positions" in long
    assert lacking.startswith("rows.jsonl:3: has no prompt")
    assert seeing.startswith("rows.jsonl:4: has an image, but the model takes none")
    assert not list(Path().glob("out*"))


@pytest.mark.parametrize(
    ("options", "output", "error"),
    [
        (DESCRIBE, "rows.csv", "exists already"),
        (DESCRIBE, "out.xlsx", "end its name in one of"),
        (DESCRIBE, "rows.csv/out.csv", "can't be written to"),
        (("--prompt", "Describe"), "out.csv", "--prompt: names no column"),
        ((*DESCRIBE, "--system", " "), "out.csv", "--system: is empty"),
        ((*DESCRIBE, "--ignore-column", "idd"), "out.csv", "--ignore-column: no row has idd"),
        ((*DESCRIBE, "--ignore-column", "thing"), "out.csv", "or the prompt names it"),
        ((*DESCRIBE, "--base-model", "x"), "out.csv", "is for an adapter"),
    ],
)
def test_bad_options_are_refused(quick_model, options, output, error):
    with pytest.raises(BadInput, match=error):
        predict(quick_model, *options, output=output)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_same_command_continues_and_no_other(quick_model, tokenizer, monkeypatch, number):
    expected, asked = plain_loop(finished_run(Path("run"), quick_model, system=SYSTEM), tokenizer), []

    def answer(answerer, prompts, *others, real=Answerer.answer):
        asked.append(len(prompts))
        if len(asked) == 3:
            signal.raise_signal(number)
        return real(answerer, prompts, *others)

    monkeypatch.setattr(Answerer, "answer", answer)
    done = predict("run", *DESCRIBE)
    assert (done.exit_code, done.stdout, Path("out.jsonl").exists()) == (75, "", False)
    log = Path("out.jsonl.unfinished")
    log.write_bytes(log.read_bytes()[:-5])  # as a kill leaves it
    Path("other.csv").write_text(Path("rows.csv").read_text().replace("007", "7"))
    for error, model, options, keys in [
        ("another model", quick_model, (), {}),
        ("other data", "run", (), {"data": "other.csv"}),
        ("another prompt", "run", ("--system", "Be long."), {}),
        ("another --max-new-tokens", "run", (), {"tokens": 3}),
    ]:
        with pytest.raises(BadInput, match=f"made with {error}"):
            predict(model, *DESCRIBE, *options, **keys)
    assert "continuing after 7 of 11 rows" in predict("run", *DESCRIBE).stderr
    assert (answers(), asked, log.exists()) == (expected, [4, 4, 3, 4], False)


def test_a_model_that_sees_answers_as_in_a_chat_with_the_same_images(small_tokenizer, tmp_path):
    folder, rows = save_seeing(tmp_path / "seeing", small_tokenizer, "idefics3"), picture_rows(Path(), 6)
    data = write_rows(Path("rows.jsonl"), [{key: row[key] for key in ("images", "question")} for row in rows])
    predict(folder, data=data)
    predict(folder, "--ignore-column", "images", data=data, output="blind.jsonl")
    found = PromptedModel.of_model(str(folder), None)
    model, expected = found.origin.loader.from_pretrained(folder), []
    encoder = ImageEncoder.find(found.origin.processors, found.tokenizer, {}, tmp_path / "kept")
    for row in rows:
        chat = Conversation(model, found.tokenizer, {}, LENGTH, 0, encoder)
        for name in row["images"]:
            chat.attach(Path(name))
        expected.append(chat.answer(row["question"], lambda _: None).text)
    assert answers() == expected != answers("blind.jsonl")
