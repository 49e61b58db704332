"""Files that can be read in two ways are read rightly or refused, and every file of a folder is named."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.rows import chat, json_lines
from trainer.errors import BadInput
from trainer.sources.data_files import split_files
from trainer.tokenize.account import inventory

SHOTS = [{"input": "shot", "output": "shot"}]
ROWS = [{"input": "Rye?", "output": "Dark"}, {"input": "Wheat?", "output": "Light"}]
ANSWERS = [[" Dark<|endoftext|>"], [" Light<|endoftext|>"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own-lists.json", json_lines([row | {"examples": SHOTS} for row in ROWS])),
        ("two-lists.json", json.dumps({"data": SHOTS, "train": ROWS})),
        ("list-of-authors.json", json.dumps({"items": [{"name": "a"}], "records": ROWS})),
        ("pages.json", json_lines([{"page": 1, "data": [row]} for row in ROWS])),
        ("title-apart.csv", "Exported,Monday\n\ninput,output\nRye?,Dark\nWheat?,Light\n"),
        ("header-again.csv", "input,output\nRye?,Dark\nInput, Output\nWheat?,Light\n"),
        ("quoted-lines.tsv", 'input\toutput\n"Rye,\nthe grain?"\tDark\nWheat?\tLight\n'),
        (
            "wide.csv",
            "".join(f"{line}{',' * 16_384}\n" for line in ("input,output", "Rye?,Dark", "Wheat?,Light")),
        ),
    ],
    ids=lambda value: value[:20],
)
def test_the_real_rows_are_read(bench, name, content):
    assert bench.prepare(content, name).trained == ANSWERS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", json.dumps({"data": SHOTS, "rows": ROWS}), r"several lists of rows \(data, rows\)"),
        ("a.json", json_lines([{"q": "a", "items": SHOTS}] * 2), r"a.json:2: each object may be a row \(q\)"),
        (
            "a.csv",
            "input,output\nRye?,Dark\noutput,input\nLight,Wheat?\n",
            "a.csv:3: looks like a second header",
        ),
        ("a.csv", "input,output\nRye?,Dark\nprompt,completion\na,b\n", "a.csv:3: looks like a second header"),
        (
            "a.csv",
            "Vraag,Antwoord\nWhich kind?,text\nAnd?,sound\n",
            r"a.csv:1: may be the header .*data.columns",
        ),
        ("a.csv", "word,opposite\nup,down\nquestion,answer\nin,out\n", "a.csv:1: may be the header"),
        (
            "a.tsv",
            'input\toutput\nQuote?\t"To be\nSum?\t4\nInches?\t5"\n',
            "a.tsv:2: a quote makes one row of 3",
        ),
        ("a.csv", 'input,output\nDitto?,"\nSum?,4\nAgain?,"\n', "a.csv:2: a quote makes one row of 3"),
        (
            "a.csv",
            "prompt,completion\n\"[{'role': 'user', 'content': 'Q'}]\",A\n",
            "a cell must hold as JSON",
        ),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_with_two_readings_is_refused_with_both(bench, name, content, message):
    with pytest.raises(BadInput, match=message):
        bench.prepare(content, name)


def test_named_columns_settle_which_line_is_the_header(bench):
    content = "Vraag,Antwoord\nWhich kind?,text\n"
    found = bench.prepare(content, "a.csv", columns={"prompt": "Vraag", "completion": "Antwoord"})
    assert found.trained == [[" text<|endoftext|>"]]


def test_a_json_file_with_splits_gives_each_key_its_own(bench):
    found = bench.prepare(json.dumps({"train": ROWS, "test": SHOTS}), "a.json", eval="a.json")
    assert (found.trained, len(found.prepared.eval)) == (ANSWERS, 1)
    assert "a.json: 2 rows (only its list 'train' is read, not test)" in found.log


def test_turns_in_a_cell_are_turns_and_other_json_is_text(bench):
    ask, answer = (json.dumps([turn]) for turn in chat("user: Q", "assistant: A")["messages"])
    person = json.dumps({"role": "user", "name": "Ada"})
    rows = [{"prompt": ask, "completion": answer}, {"question": "Q", "answer": person}]
    assert bench.prepare(rows).texts == [f"User: Q\n\nAssistant:[[ {a}<|endoftext|>]]" for a in ("A", person)]


def test_a_parquet_value_that_python_cannot_hold_matters_only_if_it_is_used(bench):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS).append_column("until", pa.array([1, 2**30], pa.date32())), sink)
    assert bench.prepare(sink.getvalue(), "a.parquet").trained == ANSWERS
    with pytest.raises(BadInput, match=r"a.parquet:2: 'until' holds a date32\[day\] that can't be read"):
        bench.prepare(train="a.parquet", columns={"completion": "until"})


@pytest.mark.parametrize(
    ("trained", "held_out"),
    [
        ("training.jsonl", "test.jsonl"),
        ("rows.csv more.csv", "Validation.csv"),
        ("trainset.json", "testset.json"),
        ("bread.jsonl", "bread_test.jsonl"),
        ("bread_train.jsonl", "bread-held-out.jsonl"),
        ("a/0.parquet", "test/0.parquet"),
        ("train-00000-of-00001.parquet", "test-00000-of-00002.parquet test-00001-of-00002.parquet"),
        ("dev-notes.jsonl contest.jsonl test-kitchen.jsonl", ""),
    ],
)
def test_a_folders_splits_are_known_by_whole_names_or_beside_a_training_file(trained, held_out):
    names = sorted(f"{trained} {held_out}".split())
    assert split_files(names, "train") == sorted(trained.split())
    assert split_files(names, "eval", trained_on=True) == sorted((held_out or trained).split())


def test_a_folder_that_is_only_evaluated_on_is_read_whole(bench):
    names = [bench.file(f"held/{name}.jsonl", ROWS) for name in ("dev", "other", "test")]
    assert list(bench.prepare(ROWS, eval="held").prepared.eval_counts.files) == names


def test_every_file_of_a_folder_is_named_with_what_became_of_it(bench):
    for name in "train.jsonl", "train-more.jsonl", "test-kitchen.jsonl", "rows.pdf", "README.md":
        bench.file(f"set/{name}", ROWS)
    assert inventory(bench.prepare(train="set", max_rows=1).prepared)[:-1] == [
        "set/train-more.jsonl: 1 row (max_rows is reached)",
        "set/train.jsonl: 0 rows (max_rows is reached)",
        "set/README.md: passed over, as it is hidden, or describes the data",
        "set/rows.pdf: passed over, as it isn't in a known format",
        "set/test-kitchen.jsonl: passed over, as its name suggests another split; "
        "to read it, list it in data.train",
    ]
