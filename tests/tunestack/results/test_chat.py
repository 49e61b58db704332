"""`chat` answers as a plain transformers loop does."""

import shutil

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from tests.fixtures.finished import finished_run, plain_answer, user
from trainer.errors import BadInput
from trainer.local.finished import FinishedRun
from trainer.model.loading import load_base
from trainer.model.origin import find_origin
from trainer.model.quantisation import quantisation
from tunestack.cli import app
from tunestack.results.chat import begin

pytestmark = pytest.mark.slow
SYSTEM, ASKED, LENGTH = "Be brief.", "Describe thing 3.", 12
TURNS = [{"role": "system", "content": SYSTEM}, user(ASKED)]


def chat(run, *options, typed=None):
    words = ["chat", str(run), "--max-new-tokens", str(LENGTH), *map(str, options)]
    return CliRunner().invoke(app, words, input=typed, catch_exceptions=False).stdout


@pytest.fixture(scope="module")
def tokenizer(quick_model):
    return AutoTokenizer.from_pretrained(quick_model)


@pytest.mark.parametrize("method", ["lora", "full"])
def test_the_answer_alone_is_printed_after_training_and_before(quick_model, tokenizer, tmp_path, method):
    trained = finished_run(tmp_path, quick_model, method, SYSTEM)
    first = AutoModelForCausalLM.from_pretrained(quick_model)
    after, before = (plain_answer(model, tokenizer, TURNS, LENGTH) for model in (trained, first))
    assert chat(tmp_path, "--prompt", ASKED) == f"{after}\n" != f"{before}\n"
    assert chat(tmp_path, "--base", "--prompt", "-", typed=f"{ASKED}\n") == f"{before}\n"
    assert chat(tmp_path, "--prompt", ASKED, "--temperature", 5) != f"{after}\n"


def test_a_qlora_adapter_answers_on_four_bit_weights(make_model, tokenizer, tmp_path):
    base = make_model("llama", hidden_size=64)
    finished_run(tmp_path, base, "qlora", SYSTEM)
    rounded = load_base(find_origin(str(base), False), False, quantization_config=quantisation(torch.float32))
    expected = plain_answer(PeftModel.from_pretrained(rounded, tmp_path / "model"), tokenizer, TURNS, LENGTH)
    assert chat(tmp_path, "--prompt", ASKED) == f"{expected}\n"


def test_earlier_turns_count_until_they_are_cleared(quick_model, tokenizer, tmp_path):
    model = finished_run(tmp_path, quick_model, system=SYSTEM)
    first = plain_answer(model, tokenizer, TURNS, LENGTH)
    second = plain_answer(
        model, tokenizer, [*TURNS, {"role": "assistant", "content": first}, TURNS[1]], LENGTH
    )
    typed = f"{ASKED}\n\n{ASKED}\n/clear\n{ASKED}\n/exit\n{ASKED}\n"
    assert chat(tmp_path, typed=typed) == f"{first}\n{second}\n{first}\n" and first != second


def test_a_model_without_a_template_continues_each_line(quick_model, tokenizer, tmp_path):
    expected = plain_answer(finished_run(tmp_path, quick_model, template=False), tokenizer, ASKED, LENGTH)
    assert chat(tmp_path, typed=f"{ASKED}\n{ASKED}\n") == f"{expected}\n" * 2


def test_answers_stream_and_a_full_context_drops_the_oldest_turns(make_model, tmp_path):
    finished_run(tmp_path, make_model("llama", max_position_embeddings=128), system=SYSTEM)
    conversation, pieces = begin(FinishedRun.at(tmp_path), False, None, 30, 0), []
    for _ in range(4):
        conversation.answer(ASKED, pieces.append)
    assert len(pieces) > 4 and 0 < len(conversation.history) < 8
    with pytest.raises(BadInput, match="only 128 positions"):
        conversation.answer(ASKED * 100, pieces.append)


def test_a_base_model_that_has_moved_can_be_named(quick_model, tmp_path):
    run, base = tmp_path / "run", shutil.copytree(quick_model, tmp_path / "base")
    finished_run(run, base)
    expected = {flags: chat(run, "--prompt", ASKED, *flags) for flags in ((), ("--base",))}
    shutil.rmtree(base)
    with pytest.raises(BadInput, match="give its place with --base-model"):
        chat(run, "--prompt", ASKED)
    for flags, answer in expected.items():
        assert chat(run, "--prompt", ASKED, "--base-model", quick_model, *flags) == answer
    with pytest.raises(BadInput, match="is empty"):
        chat(run, "--prompt", " ")
