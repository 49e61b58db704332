"""Nothing is cut unless `train.max_length` asks for it, and held-out rows never are."""

import pytest

from trainer.errors import BadInput

LONG = "word " * 1500
SHORT = {"question": "Q?", "answer": "A"}


def ends_in_its_stop(result, row):
    return row["labels"][-1] == result.tokenizer.eos_token_id


def test_without_max_length_long_prompts_and_answers_are_trained_whole(bench):
    result = bench.prepare([{"question": LONG, "answer": "A"}, {"question": "Q?", "answer": LONG}])
    assert [text.count("word") for text in result.texts] == [1500, 1500]
    assert all(ends_in_its_stop(result, row) for row in result.prepared.train)
    assert result.prepared.longest == max(len(row["labels"]) for row in result.prepared.train) > 1500


@pytest.mark.parametrize("task", ["sft", "dpo", "grpo"])
def test_rows_beyond_the_models_positions_are_refused_with_their_lines_and_the_fix(bench, task):
    rows = [{"prompt": prompt, "chosen": "A", "rejected": "B"} for prompt in ("Q?", LONG, LONG + "x")]
    columns = {} if task == "dpo" else {"completion": "chosen"}
    with pytest.raises(BadInput) as refusal:
        bench.prepare(
            rows,
            task=task,
            columns=columns,
            ignore_columns=() if task == "dpo" else "rejected",
            positions=512,
        )
    assert [problem.line for problem in refusal.value.problems] == [2, 3]
    assert f"set `train.max_length: {256 if task == 'grpo' else 512}`" in str(refusal.value)


def test_every_max_length_is_judged_on_the_same_whole_rows(bench):
    rows = [{"question": f"Q{n}? " + "word " * 3 * n, "answer": "A " * n or "A"} for n in range(24)]
    rows += [{"text": f"{n} {LONG}"} for n in range(4)]
    short, long = (
        bench.prepare(rows, eval_fraction=0.5, max_length=length, evaluation={"scores": "contains"}).prepared
        for length in (150, 4096)
    )
    assert short.counts.dropped and max(len(row["labels"]) for row in short.eval) > 150
    assert (list(short.eval), short.questions, short.held_out) == (
        list(long.eval),
        long.questions,
        long.held_out,
    )


def test_no_pair_is_kept_with_equal_sides(bench):
    pairs = [(LONG + "yes", LONG + "no"), ("same", "same"), ("yes", "no")]
    rows = [{"prompt": "Q?", "chosen": chosen, "rejected": rejected} for chosen, rejected in pairs]
    result = bench.prepare(rows, task="dpo", max_length=64)
    assert len(result.prepared.train) == 1 and len(bench.prepare(rows, task="dpo").prepared.train) == 2
    assert "differ only beyond train.max_length (first: rows.jsonl:1)" in result.log
    assert "that are equal (first: rows.jsonl:2)" in result.log


@pytest.mark.parametrize("family", ["gpt2", "llama3"])
@pytest.mark.parametrize(
    ("max_length", "positions", "longest"), [(2, None, 2), (64, None, 64), (None, 300, 300)]
)
def test_plain_text_is_split_so_that_each_token_is_trained_once(
    bench, family, max_length, positions, longest
):
    text = " ".join(map(str, range(300)))
    result = bench.prepare([{"text": text}], family=family, max_length=max_length, positions=positions)
    rows, tokenizer = list(result.prepared.train), result.tokenizer
    trained = [label for row in rows for label in row["labels"][1:] if label != -100]
    assert [rows[0]["input_ids"][0], *trained] == [*tokenizer.encode(text), tokenizer.eos_token_id]
    assert max(len(row["labels"]) for row in rows) == longest and not result.prepared.counts.cut


def test_a_document_is_held_out_before_it_is_split(bench):
    result = bench.prepare(
        [{"text": f"{letter} " * 200} for letter in "abcdefgh"], eval_fraction=0.5, max_length=32
    )
    train, held_out = (
        {
            word
            for row in rows
            for word in result.tokenizer.decode(row["input_ids"], skip_special_tokens=True).split()
        }
        for rows in (result.prepared.train, result.prepared.eval)
    )
    assert sorted([*train, *held_out]) == list("abcdefgh") and len(result.prepared.train) > len(train)


def test_tools_that_no_template_would_show_are_refused(bench):
    with pytest.raises(BadInput, match=r"rows.jsonl:1: tools .* have no effect without a chat template"):
        bench.prepare([SHORT | {"tools": [{"name": "look_up"}]}], chat_template="none")
