import csv
import gzip
import io
import json
import random
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.rows import json_lines
from tests.fixtures.workbooks import workbook
from trainer.datasets import json_records
from trainer.datasets.rows import MAX_ROW_CHARACTERS
from trainer.errors import BadInput

PAIRS = [
    ("Bond's number?", "007"),
    ("Namibia; its code", "NA"),
    ('Say "né", twice', "né,\nné\u2028"),
    ("Tab", " a\tb"),
]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
TEXTS = [f"User: {question}\n\nAssistant:[[ {answer}<|endoftext|>]]" for question, answer in PAIRS]
LINES = json_lines(ROWS)
PRETTY = json.dumps(ROWS, indent=2, ensure_ascii=False)


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def parquet():
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), sink)
    return sink.getvalue()


def windows(text):
    return "\ufeff" + text.replace("\n", "\r\n")


SAVED = {
    "clean.jsonl": LINES,
    "windows.JSONL": windows(LINES),
    "blank-lines.jsonl": "\n" + LINES.replace("}\n", "}\n \n"),
    "no-last-newline.ndjson": LINES.rstrip(),
    "concatenated.jsonl": LINES.replace("\n{", "\n\ufeff{"),
    "trailing-commas.jsonl": LINES.replace("}\n", "},\n"),
    "array.jsonl": PRETTY,
    "pretty-objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "one-line.json": json.dumps(ROWS),
    "windows.json": windows(PRETTY),
    "lines.json": LINES,
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}, indent=1),
    "clean.csv": table(),
    "windows.csv": windows(table()),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "header.csv": table((" Question", "ANSWER ")),
    "title.csv": "Export of 3 May,\n,\n" + table() + ",\n\n",
    "index-and-empty-columns.csv": table(
        ("", "question", "answer", "", ""), [(1, *p, "", "") for p in PAIRS]
    ),
    "concatenated.csv": table(rows=PAIRS[:2]) + "\ufeff" + table(rows=PAIRS[2:]),
    "tabs.csv": table(delimiter="\t"),
    "clean.tsv": table(delimiter="\t"),
    "utf-16.csv": windows(table()).encode("utf-16-le"),
    "big-endian.jsonl.gz": gzip.compress(windows(LINES).encode("utf-16-be")),
    "unicode-text.txt": windows(table(delimiter="\t")).encode("utf-16-le"),
    "titled-table.txt": "Export of 3 May\n\n" + table(delimiter=";"),
    "lines.txt": LINES,
    "array.txt": PRETTY,
    "clean.xlsx": workbook(Rows=[("question", "answer"), *PAIRS]),
    "clean.parquet": parquet(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "zipped.csv.gz": gzip.compress(windows(table()).encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_gives_the_same_tokens_however_it_was_saved(bench, name):
    assert bench.prepare(SAVED[name], name).texts == TEXTS


def test_each_line_of_a_text_file_is_a_row(bench):
    texts = bench.prepare(windows("one\n\n two\n"), "rows.txt").texts
    assert texts == ["[[one<|endoftext|>]]", "[[ two<|endoftext|>]]"]


def test_a_json_array_reads_the_same_wherever_its_chunks_end(bench, monkeypatch):
    rows = [row | {"more": [None, True, -1.5e-3, "\U0001f600", {}]} for row in ROWS]
    for chunk in random.Random(0).sample(range(1, 200), 8):
        monkeypatch.setattr(json_records, "CHUNK", chunk)
        assert bench.prepare(json.dumps(rows, indent=1), f"{chunk}.json").texts == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + "\n{'text': 'a'}\n", "a.jsonl:6: isn't valid JSON"),
        ("a.jsonl", '{"text": "a", "text": "b"}', "a.jsonl:1: the key 'text' is there twice"),
        ("a.jsonl", LINES.encode() + '{"text": "né"}'.encode("cp1252"), "a.jsonl:5: isn't UTF-8 text"),
        ("a.jsonl", "\n", "a.jsonl: holds no rows"),
        ("a.json", PRETTY.replace('"NA"', "NA"), "a.json:8: isn't valid JSON: Expecting value at 'NA'"),
        ("a.json", PRETTY.replace('"question": "Tab"', '"q": "Tab"'), "a.json:14: task sft needs"),
        ("a.json", PRETTY[:-2], "a.json:17: the list has no closing"),
        ("a.csv", table().encode("cp1252", "ignore"), "a.csv:4: isn't UTF-8 text.*data.encoding: cp1252"),
        ("a.csv", table().encode("utf-16")[:-1], "a.csv:6: isn't UTF-16 text"),
        ("a.csv", table().encode("utf-16-le"), "a.csv:1: holds a NUL.*data.encoding: utf-16-le"),
        ("a.csv", "\n" * 20 + table(), "a.csv: has no header within its first 20 lines"),
        ("a.csv", table() + "a,b\0\n", "a.csv:7: holds a NUL character"),
        ("a.csv", table() + "a,b,c\n", "a.csv:7: has 3 cells, but the header has 2; put quotes"),
        ("a.csv", table() + "a\n", "a.csv:7: has 1 cell, but the header has 2; add a ','"),
        ("a.csv", table() + 'a,"b\nc,d\n', "a.csv:7: a cell's quotes don't match"),
        (
            "a.csv",
            table(("q", "a"), delimiter=";"),
            r"a.csv:1: the column names aren't recognised \(keys found: q, a\)",
        ),
        (
            "a.csv",
            f"Export, final;;;\nDate;3.11.;;\n\nNo.;{'Why ' * 15}not?;Reply ;Score\n1;a, b, c, d, e;f;4,5\n",
            r"a.csv:4: the column names aren't recognised \(keys found: No., (Why )+not\?, Reply, Score\)",
        ),
        ("a.csv", "text,text\na,b\n", "a.csv:2: there are two columns named 'text'"),
        ("a.jsonl.gz", gzip.compress(LINES.encode())[:-20], "a.jsonl.gz: can't be read as .jsonl.gz"),
        ("a.parquet", parquet()[:-20], "a.parquet: can't be read as .parquet"),
        ("a.xls", "rows", "a.xls: isn't in a known format; save it as .xlsx or CSV"),
        ("a.arrow", "rows and more rows", "a.arrow: can't be read as .arrow"),
        ("a.txt", table(("q", "a"), delimiter="\t"), r"a.txt:1: holds a table, but .*found: q, a"),
        ("a.txt", "rye,dark\nwheat,light\n", "a.txt:1: holds a table, but"),
        ("a.txt", 'q\ta\n"To be\tor not\nSum\t4\n', "a.txt:1: holds a table, but"),
        ("a.txt", "| prompt | completion |\n|---|---|\n| a | b |\n", "a.txt: holds a Markdown table"),
        ("a.txt", "question,answer\nRye?,Dark, mostly\n", "a.txt:2: has 3 cells"),
        ("a.txt", "{'text': 'a'}\n", "a.txt:1: isn't valid JSON"),
        ("a.txt", "Monday's export\n" + LINES, "a.txt:1: isn't valid JSON"),
        ("a.txt", '["rye", "wheat"]', "a.txt:1: a row must be an object"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith("a.") else "",
)
def test_a_broken_file_is_named_with_its_line_and_the_cause(bench, name, content, message):
    with pytest.raises(BadInput, match=message):
        bench.prepare(content, name)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"text": "', "x"),
        ("a.json", '[\n{"text": "', "x"),
        ("a.csv", 'text\n"', "x" * 1023 + "\n"),
    ],
    ids=["jsonl", "json", "csv"],
)
def test_a_row_past_the_size_limit_is_refused_in_bounded_memory(bench, name, start, filler):
    megabyte = gzip.compress((filler * (2**20 // len(filler))).encode())
    bench.prepare(ROWS)  # imports aside
    tracemalloc.start()
    try:
        with pytest.raises(BadInput, match="longer than the limit of 16,777,216 characters"):
            bench.prepare(gzip.compress(start.encode()) + megabyte * 2000, f"{name}.gz")
        assert tracemalloc.get_traced_memory()[1] < 10 * MAX_ROW_CHARACTERS
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_nesting_is_limited(bench, name):
    def nested(depth):
        return '{"text": "a", "unused": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"

    assert len(bench.prepare(nested(100), name).texts) == 1
    for depth in (101, 100_000):
        with pytest.raises(BadInput, match=f"{name}:1: the row is nested deeper than the limit of 100"):
            bench.prepare(nested(depth), name)


def test_folders_and_lists_are_read_in_order_without_hidden_files(bench):
    bench.file("parts/b/2.csv", table(rows=PAIRS[1:3]))
    bench.file("parts/..data/a.jsonl", ROWS[:1])
    (bench.folder / "parts/a.jsonl").symlink_to("..data/a.jsonl")
    for name in ("README.md", "LICENSE.txt", "dataset_info.json", "__MACOSX/b.csv"):
        bench.file(f"parts/{name}", "not rows")
    result = bench.prepare(train=["parts", bench.file("last.jsonl", ROWS[3:])])
    assert result.texts == TEXTS
    assert result.prepared.counts.files == {"parts/a.jsonl": 1, "parts/b/2.csv": 2, "last.jsonl": 1}


def test_a_folders_test_split_is_not_trained_on(bench):
    bench.file("set/train.jsonl", ROWS[:3])
    bench.file("set/test.jsonl", ROWS[3:])
    prepared = bench.prepare(train="set", eval="set").prepared
    assert (prepared.counts.files, prepared.eval_counts.files) == (
        {"set/train.jsonl": 3},
        {"set/test.jsonl": 1},
    )


def test_messages_name_a_mounted_file_as_the_user_wrote_it(bench, monkeypatch):
    monkeypatch.setenv("TUNESTACK_PATHS", json.dumps({"nfs://rows.jsonl": bench.file("mount/1f3a", "{")}))
    with pytest.raises(BadInput, match=r"error: nfs://rows.jsonl:1: "):
        bench.prepare(train="nfs://rows.jsonl")


def test_all_missing_files_are_named_at_once(bench):
    with pytest.raises(BadInput) as raised:
        bench.prepare(train=["a.jsonl", "b"], eval="c.csv")
    assert [problem.file for problem in raised.value.problems] == ["a.jsonl", "b", "c.csv"]
