"""The rows of `task: kto`."""

import pytest

from tests.fixtures.rows import chat
from trainer.errors import BadInput
from trainer.local.preview import view
from trainer.spec import Recipe


def marked(result):
    decode = result.tokenizer.decode
    return [
        (decode(row["prompt_ids"]), decode(row["completion_ids"], skip_special_tokens=True), row["label"])
        for row in result.prepared.train
    ]


def test_a_spreadsheets_labels_are_read_however_they_are_written(bench):
    labels = "TRUE", "0", " Good ", "bad", "1.0", "no"
    table = "Prompt;Completion;Thumbs up\r\n" + "".join(f"Hi;Yes;{label}\r\n" for label in labels)
    result = bench.prepare(table, "rows.csv", task="kto", columns={"label": "Thumbs up"})
    assert marked(result) == [("Hi", "Yes", good) for good in [True, False] * 3]
    assert "3 answers marked good, 3 bad" in result.log
    assert "Row 2, bad, " in view(result.prepared, result.tokenizer, 2, []).plain


def test_a_conversations_label_is_for_its_last_answer_and_a_pair_gives_two_rows(bench):
    turns = chat("user: A", "assistant: B", "user: C", "assistant: D") | {"kto_tag": False}
    pair = {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}
    (prompt, answer, good), *others = marked(bench.prepare([turns, pair], task="kto"))
    assert "B" in prompt and "C" in prompt and (answer.strip(), good) == ("D", False)
    assert others == [("Hi", "Yes", True), ("Hi", "No", False)]


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"completion": "Yes", "label": 0.5}, "'label' is '0.5'; write true for a good answer"),
        ({"completion": "Yes", "label": None}, r"needs a prompt, its answer and a label .*label \(null\)"),
        ({"label": True}, "needs a prompt, its answer and a label"),
    ],
)
def test_a_row_without_a_clear_label_or_an_answer_is_named(bench, row, words):
    with pytest.raises(BadInput, match=f"rows.jsonl:1: .*{words}"):
        bench.prepare([{"prompt": "Hi", **row}], task="kto")


def test_keys_that_would_have_no_effect_are_refused():
    def wrong(**keys):
        return [problem.key for problem in Recipe(**{"model": "m", "data": {"train": "d"}} | keys).problems()]

    assert wrong(data={"train": {"path": "d", "columns": {"label": "ok"}}}) == ["data.columns.label"]
    assert wrong(task="kto", train={"global_batch_size": 1}) == ["train.global_batch_size"]
    assert wrong(task="kto", train={"global_batch_size": 1}, trl={"loss_type": "apo_zero_unpaired"}) == []
