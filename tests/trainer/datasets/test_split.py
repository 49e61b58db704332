"""Which rows are held out, which of them are answered, and which count in a figure."""

import random
from collections import Counter

import pytest

from tests.fixtures.images import png
from tests.fixtures.rows import chat
from trainer.datasets.files import listing
from trainer.datasets.reader import RowReader
from trainer.datasets.split import is_held_out, prompt_hash
from trainer.errors import BadInput
from trainer.spec import Data

pytestmark = pytest.mark.slow


def qa(numbers, answer="yes"):
    return [{"question": f"Q{n}?", "answer": answer} for n in numbers]


def hashes(bench, content, name="rows.jsonl", task="sft", **keys):
    reader = RowReader(Data(train=bench.file(name, content), **keys), task, "train")
    found = [prompt_hash(example) for _, _, example in reader.examples(listing(name, "train").files[0])]
    assert not reader.problems
    return found


def prompts(result, rows):
    return [
        result.tokenizer.decode(next(iter(row.values()))).partition("?")[0].rpartition("Q")[2] for row in rows
    ]


@pytest.mark.parametrize("seed", range(4))
def test_a_prompt_keeps_its_side_whatever_is_inserted_deleted_edited_or_moved(bench, seed):
    draw, sides = random.Random(seed), {}
    rows = qa(range(40))
    for _ in range(5):
        rows = draw.sample(rows, len(rows) - draw.randrange(10))
        rows += qa(draw.choices(range(80), k=10), answer=str(draw.random()))
        result = bench.prepare(rows, eval_fraction=0.3, seed=draw.randrange(99))
        for side in "train", "eval":
            for prompt in prompts(result, getattr(result.prepared, side)):
                assert sides.setdefault(prompt, side) == side
        assert len(result.prepared.train) + len(result.prepared.eval) == len(rows)
    assert len(sides) > 50


def test_the_share_is_the_fraction_and_a_larger_one_holds_out_the_same_rows_and_more(bench):
    found = hashes(bench, qa(range(4000)))
    few, more = ({each for each in found if is_held_out(each, fraction)} for fraction in (0.1, 0.2))
    assert few < more and (len(few), len(more)) == pytest.approx((400, 800), rel=0.1)


def test_only_the_first_user_turn_counts_however_a_row_gives_it(bench):
    asked = "Café: where is\nit?"
    rows = [
        {"prompt": asked, "completion": "Here"},
        {"question": " Cafe\u0301:  where is\r\nit?", "answer": "There", "system": "Be brief."},
        chat("system: Other.", f"user: {asked}", "assistant: A", "user: And?", "assistant: B"),
    ]
    found = hashes(bench, rows) + hashes(bench, rows, system="Ours.")
    found += hashes(bench, [{"prompt": asked, "chosen": "A", "rejected": "B"}], task="kto")
    found += hashes(bench, [{"Body": asked, "answer": "A"}], prompt="Route this: {Body}")
    assert len(set(found)) == 1 and found[0] not in hashes(bench, qa([1]))


@pytest.mark.parametrize(
    "opening",
    ["\n\nHuman: Say {}.\n\nAssistant:", "### Question: Say {}.\n### Answer:", "Why {}?", "Say {}\n"],
)
def test_pairs_of_whole_texts_go_by_their_question_although_their_answers_begin_alike(bench, opening):
    pairs = [
        {"chosen": f"{opening.format(n)} It is so", "rejected": f"{opening.format(n)} {other}"}
        for n in (1, 2)
        for other in ("No", "It is not")
    ]
    a, b, c, d = hashes(bench, pairs, task="dpo")
    assert a == b != c == d


def test_a_prompt_counts_as_trained_with_or_without_the_words_around_its_columns(bench):
    composed = {"path": bench.file("a.csv", "n,answer\n1,yes\n2,yes\n"), "prompt": "Q{n}?"}
    written = bench.file("b.jsonl", qa([2, 3]))
    for train, held_out in (composed, written), (written, composed):
        assert bench.prepare(train=[train], eval=[held_out]).prepared.held_out.trained == 1


def test_rows_that_were_trained_on_take_no_others_place_in_the_sample(bench):
    held_out = bench.file("held.jsonl", qa(range(300)))
    result = bench.prepare(qa(range(290)), eval=held_out, evaluation={"scores": "contains", "max_rows": 12})
    assert Counter(each.trained for each in result.prepared.questions) == {False: 10, True: 2}


def test_one_question_about_other_images_is_another_prompt(bench):
    for name, colour in ("a", "red"), ("b", "red"), ("c", "blue"):
        bench.file(f"{name}.png", png(colour, (8, 8)))
    a, b, c = hashes(bench, [{"question": "What?", "answer": "A", "image": f"{name}.png"} for name in "abc"])
    assert a == b != c


@pytest.mark.parametrize("task", ["dpo", "kto"])
def test_the_pairs_of_one_prompt_stay_on_one_side(bench, task):
    pairs = [
        {"prompt": f"Q{n}?", "chosen": "Yes", "rejected": f"No {k}"} for k in range(3) for n in range(20)
    ]
    result = bench.prepare(pairs, task=task, eval_fraction=0.3)
    held_out = set(prompts(result, result.prepared.eval))
    assert len(held_out) > 2 and held_out.isdisjoint(prompts(result, result.prepared.train))


@pytest.mark.parametrize(("fraction", "which"), [(0.001, "none"), (0.999, "all")])
def test_an_empty_side_is_refused(bench, fraction, which):
    with pytest.raises(BadInput, match=f"data.eval_fraction: holds out {which} of the 3 rows"):
        bench.prepare(qa(range(3)), eval_fraction=fraction)


@pytest.mark.parametrize("distinct", [600, 3])
def test_the_scored_rows_are_a_fair_sample_of_a_sorted_file_in_any_order(bench, distinct):
    rows = [{"question": f"Q{n * distinct // 600}?", "answer": "abc"[n // 200]} for n in range(600)]
    samples = []
    for order in rows, rows[::-1]:
        held_out = bench.file("held.jsonl", order)
        questions = bench.prepare(
            qa([-1]), eval=held_out, evaluation={"scores": "contains"}
        ).prepared.questions
        samples.append(Counter((each.prompt_text, each.reference) for each in questions))
    labels = Counter(label for _, label in samples[0].elements())
    assert samples[0] == samples[1] and labels.total() == 200
    assert [labels[label] / 200 for label in "abc"] == pytest.approx([1 / 3] * 3, abs=0.08)


def test_a_held_out_row_whose_prompt_is_trained_on_is_asked_but_not_evaluated(bench):
    held_out = bench.file("held.jsonl", qa(range(3, 8), answer="another answer"))
    result = bench.prepare(qa(range(5)), eval=held_out, evaluation={"scores": "contains"})
    assert [each.trained for each in result.prepared.questions] == [True, True, False, False, False]
    assert prompts(result, result.prepared.eval) == ["5", "6", "7"]
    assert "2 of 5 held-out rows are trained on, and count in no figure" in result.log
