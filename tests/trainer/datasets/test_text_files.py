"""Plain text is a document or a row on each line, and bytes are decoded as the file or the user states."""

import textwrap

import pytest

from tests.fixtures.records import read
from trainer.datasets import text_records
from trainer.datasets.files import listing

STORY = (
    "The oven is lit at four, long before the street wakes, and the first loaves go in at five. "
    "Rye takes longest, so it is shaped the night before and left under a damp cloth by the door. "
)
PAGE = "Opening up\n\nUnlock the side door, turn on the lights and\nlight the oven.\n"


@pytest.mark.parametrize(
    "text",
    [
        PAGE,
        PAGE + "\nTo buy:\n" + "- Flour\n" * 9,
        "Knead the dough for as long as your arms allow,\nthen rest\nit.\n" * 9,
        "Text\n\n" + textwrap.fill(STORY * 2, 60),
        textwrap.fill(STORY * 300, 72),
        "\n\n".join([textwrap.fill(STORY.lower() * 2, 40)] * 5),
        textwrap.fill("面包师每天早上四点起床。他先点燃炉子然后开始揉面。" * 30, 37),
    ],
    ids=["short", "with a list", "ragged", "titled", "one paragraph", "lower case", "no spaces"],
)
def test_wrapped_prose_is_one_document(bench, text):
    found = read(bench.file("a.txt", text.replace("\n", "\r\n")))
    assert found.rows == [{"text": text}]
    assert found.said["a.txt"].startswith("read as one document")


@pytest.mark.parametrize(
    "lines",
    [
        [STORY, "", STORY],
        [f"order number {n} of rye bread for the shop" for n in range(30)],
        ["Where is my bread", "do you deliver on sundays", "hi", "is the rye vegan?"] * 8,
        ["Hello, Ada", "Thanks, Bo", "Sorry, Cy"],
        ["We baked 1,200 loaves", "They sold 3,400 rolls"],
        ["[INST] Rye? [/INST] Dark", "[1] See the rota", "{name} has ordered"],
        ["\tIndented once.", "\tAnd again."],
        ["Flour, text, water.", "Nothing else."],
    ],
    ids=lambda lines: lines[0][:12],
)
def test_samples_stay_a_row_a_line(bench, lines):
    found = read(bench.file("a.txt", "\n".join(lines)))
    assert found.rows == [{"text": line} for line in lines if line]
    assert found.said["a.txt"].startswith("each line is a row")


def test_a_column_of_text_loses_its_header(bench):
    assert read(bench.file("a.txt", "Text\nRye, dark\n")).rows == [{"Text": "Rye, dark"}]


def test_a_document_past_the_limit_of_a_row_comes_in_parts(bench, monkeypatch):
    monkeypatch.setattr(text_records, "MAX_ROW_CHARACTERS", 8)
    assert read(bench.file("a.md", "one\ntwo\nsix\n")).rows == [{"text": "one\ntwo\n"}, {"text": "six\n"}]


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("ovens.txt testing.txt dev-setup.txt", ""),
        ("ovens.txt testing.txt", ""),
        ("ovens.md training.md testing.md test.md train-times.md validation.md", ""),
        ("api.md api-testing.md dev/setup.md", ""),
        ("ovens.txt rota.txt validation.txt training.txt", ""),
        ("train/a.md train/testing.md", "test/b.md test/c.md"),
        ("training/a.txt training/b.txt", "testing/c.txt"),
        ("a.txt b.txt", "val/c.txt"),
    ],
)
def test_each_document_of_a_folder_is_a_row(bench, trained, held_out):
    for name in f"README.md {trained} {held_out}".split():
        bench.file(f"set/{name}", f"{name}\r\nSecond line.\r\n")
    for key, names in ("train", trained), ("eval", held_out or trained):
        expected = [{"text": f"{name}\nSecond line.\n"} for name in sorted(names.split())]
        assert read("set", key, trained_on=True).rows == expected


@pytest.mark.parametrize(
    "names", ["train.txt test.txt", "wiki.train.txt wiki.valid.txt", "training.txt dev.txt"]
)
def test_a_text_file_that_is_a_split_keeps_a_row_a_line(bench, names):
    for name in names.split():
        bench.file(f"set/{name}", f"{name}\nSecond line.\n")
    for key, name in zip(("train", "eval"), names.split(), strict=True):
        assert read("set", key).rows == [{"text": name}, {"text": "Second line."}]


def test_notes_beside_rows_are_passed_over_and_a_table_in_a_txt_is_not(bench):
    bench.file("set/train.csv", "question,answer\nRye?,Dark\n")
    bench.file("set/more.txt", "question\tanswer\nOats?\tPale\n")
    bench.file("set/test.jsonl", [{"answer": "Light"}])
    notes = [bench.file(f"set/{name}", PAGE) for name in ("todo.txt", "validation.txt", "evaluation.md")]
    found = read("set")
    assert [row["answer"] for row in found.rows] == ["Pale", "Dark"]
    assert {found.said[name] for name in notes} == {
        "it is plain text beside files of rows; to read it, list it in data.train"
    }
    assert read("set", "eval").rows == [{"answer": "Light"}]


def test_text_to_train_on_is_no_note_beside_a_held_out_table(bench):
    bench.file("set/train.txt", "Rye\n")
    bench.file("set/test.jsonl", [{"text": "Oats"}])
    assert read("set").rows == [{"text": "Rye"}]


@pytest.mark.parametrize(
    ("saved", "named", "text"),
    [
        ("cp1252", "cp1252", "Crème, 5 €"),
        ("shift_jis", "shift_jis", "パン"),
        ("utf-16-le", "utf-16-le", "Crème"),
        ("utf-8-sig", "cp1252", "Crème"),
        ("utf-16", "cp1252", "Crème"),
    ],
)
def test_the_named_encoding_applies_unless_the_file_has_a_mark(bench, saved, named, text):
    name = bench.file("set/a.jsonl", f'{{"text": "{text}"}}\n\n'.encode(saved))
    assert read(name, encoding=named).rows == read("set", encoding=named).rows == [{"text": text}]
    assert len(list(listing(name, "train", encoding=named).files[0].sizes(bool, False))) == 1


@pytest.mark.parametrize(
    ("named", "error"),
    [("cp1252", "a.md:2: isn't cp1252 text"), ("utf-16", "a.md:0: can't be read as utf-16")],
)
def test_a_wrong_encoding_is_named(bench, named, error):
    (found,) = read(bench.file("a.md", b"Rye\n\x81\n"), encoding=named).errors
    assert found.startswith(error) and "data.encoding" in found
