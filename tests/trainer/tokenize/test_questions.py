"""The default system prompt, and the held-out rows as questions for the model."""

import pytest

from tests.fixtures.training import write_rows
from tests.fixtures.trl_templates import NAMES, trl_tokenizer
from trainer.chat import ChatTemplate, TemplateRefusal
from trainer.chat.default_system import with_default_system
from trainer.chat.tokenizer import load_tokenizer
from trainer.sources.locations import ModelSource
from trainer.spec import Recipe
from trainer.tokenize import prepare
from trainer.tokenize.account import summary

pytestmark = pytest.mark.slow

SOME = NAMES[::10] + [name for name in NAMES if name.startswith("gemma")][:1]  # which has no system turn
SYSTEM = 'Say "{{ 1 }}" and\n{% endif %} \\n é TEXT'


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def test_the_templates_of_trl_take_the_default_and_still_obey_a_given_system_prompt():
    chat, checked = turns("One?", "Two.", "Three?"), 0
    for name in SOME:
        tokenizer = trl_tokenizer(name)
        try:
            template = ChatTemplate(tokenizer)
        except TemplateRefusal:  # It takes only lists of parts, and is refused for training too.
            continue
        saved, checked = ChatTemplate(with_default_system(tokenizer, SYSTEM)), checked + 1
        trained = template.write([{"role": "system", "content": SYSTEM}, *chat], [], {}, prompt=True).text
        assert saved.render(chat, prompt=True) == trained, name
        own = [{"role": "system", "content": "Mine."}, *chat]
        assert saved.attempt(own) == template.attempt(own), name
    assert checked > len(SOME) / 2


@pytest.fixture
def prepared(quick_model, tmp_path):
    def make(rows, data=(), **keys):
        file = write_rows(tmp_path / "rows.jsonl", rows)
        held_out = {} if "eval_fraction" in data else {"eval": file}
        recipe = Recipe(
            model="any", data={"train": file, **held_out, **dict(data)}, eval={"scores": "contains"}, **keys
        )
        tokenizer = load_tokenizer(recipe, ModelSource(str(quick_model)))
        return prepare(recipe, tokenizer, tmp_path / "cache"), tokenizer

    return make


def test_only_rows_without_a_system_prompt_get_the_default(prepared):
    rows = [
        {"prompt": "A?", "completion": "B."},
        {"prompt": "C?", "completion": "D.", "system": "Mine."},
        {"text": "E f g"},
    ]
    data, tokenizer = prepared(rows, {"system": "Ours."})
    texts = [tokenizer.decode(row["input_ids"]) for row in data.train]
    assert [("Ours." in text, "Mine." in text) for text in texts] == [
        (True, False),
        (False, True),
        (False, False),
    ]
    assert any("data.system has no effect" in line for line in summary(data))


def test_a_question_asks_for_the_last_answer_with_the_tokens_that_training_has(prepared):
    rows = [{"messages": turns("One?", "Two.", "Three?", "<think>\nHm.\n</think>\n\nFour."), "Kind": 7}]
    data, _ = prepared(rows)
    [question] = data.questions
    assert data.train[0]["input_ids"][: len(question.prompt_ids)] == question.prompt_ids
    assert question.prompt_text == "user: One?\n\nassistant: Two.\n\nuser: Three?"
    assert (question.reference, question.columns["kind"]) == ("Four.", 7)


def test_a_held_out_row_is_asked_whole_although_training_cuts_it(prepared):
    rows = [{"messages": turns("One?", "red " * 200, "Three?", "Four.")}]
    data, _ = prepared(rows, train={"max_length": 150})
    [question] = data.questions
    assert (len(data.train[0]["input_ids"]), question.reference) == (150, "Four.")
    assert question.prompt_text.count("red") == 200


@pytest.mark.parametrize("task", ["sft", "dpo", "grpo"])
def test_the_questions_are_the_held_out_rows_even_after_dropped_ones(prepared, task):
    answer = "chosen" if task == "dpo" else "answer"
    rows = [{"prompt": f"Q{n}?" if n % 3 else "", answer: f"A{n}.", "rejected": "No."} for n in range(30)]
    keys = {"rewards": "a.py:b"} if task == "grpo" else {}
    data, tokenizer = prepared(rows, {"eval_fraction": 0.3}, task=task, **keys)
    assert len(data.questions) == len(data.eval) > 3
    for question, row in zip(data.questions, data.eval, strict=True):
        text = str(row["prompt"]) if task == "grpo" else tokenizer.decode(next(iter(row.values())))
        assert question.prompt_text in text and question.reference[1:-1] == question.prompt_text[1:-1]


def test_grpo_asks_a_held_out_conversation_without_a_chat_template(bench):
    rows = [{"messages": [{"role": "user", "content": "France?"}, {"role": "assistant", "content": "Paris"}]}]
    (question,) = bench.prepare(rows, task="grpo", chat_template="none", eval="rows.jsonl").prepared.questions
    assert (question.prompt, question.reference) == ("France?", "Paris")
