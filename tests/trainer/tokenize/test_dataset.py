import time
from concurrent.futures import ThreadPoolExecutor

from trainer.tokenize import writing

ROWS = [{"text": str(number)} for number in range(100)]
HELD_OUT = [18, 29, 47, 55, 66, 71, 72, 90, 99]  # the same in every release, so that runs stay comparable


def numbers(result, rows):
    return [int(result.tokenizer.decode(row["input_ids"][:-1])) for row in rows]


def test_held_out_rows_are_spread_out_in_file_order_and_not_trained_on(bench):
    result = bench.prepare(ROWS, eval_fraction=0.1)
    train, held_out = numbers(result, result.prepared.train), numbers(result, result.prepared.eval)
    assert held_out == HELD_OUT
    assert train == [number for number in range(100) if number not in held_out]


def test_every_node_and_seed_gets_the_same_rows_and_split(bench, monkeypatch):
    first = bench.prepare(ROWS, eval_fraction=0.1).prepared
    monkeypatch.setenv("TUNESTACK_SCRATCH", str(bench.folder / "another-node"))
    monkeypatch.setattr(writing, "BATCH_BYTES", 200)
    second = bench.prepare(ROWS, "copy.json", seed=5, eval_fraction=0.1).prepared
    assert (second.fingerprint, list(second.train), list(second.eval)) == (
        first.fingerprint,
        list(first.train),
        list(first.eval),
    )


def test_any_change_to_the_rows_is_prepared_anew_under_another_fingerprint(bench):
    bench.file("rows.jsonl", [{"question": f"Q{n}", "answer": "A"} for n in range(8)])
    changes = [{}, {"family": "phi"}, {"chat_template": "chatml"}, {"max_rows": 3}, {"eval_fraction": 0.5}]
    changes += [{"columns": {"prompt": "answer", "completion": "question"}}, {"eval": "rows.jsonl"}]
    found = [bench.prepare(train="rows.jsonl", **change).prepared.fingerprint for change in changes]
    found.append(bench.prepare([{"question": f"Q{n}", "answer": "B"} for n in range(8)]).prepared.fingerprint)
    assert len(set(found)) == len(found)


def test_the_ranks_of_a_node_prepare_once(bench, monkeypatch):
    passes, write = [], writing.RowWriter.write

    def slow_write(*arguments):
        passes.append(1)
        time.sleep(0.2)  # so that the others arrive meanwhile
        write(*arguments)

    bench.prepare(ROWS[:1], "first.jsonl")
    bench.file("rows.jsonl", ROWS)
    monkeypatch.setattr(writing.RowWriter, "write", slow_write)
    with ThreadPoolExecutor(3) as ranks:
        results = list(ranks.map(lambda _: bench.prepare(train="rows.jsonl"), range(3)))
    assert len(passes) == 1
    assert all(numbers(result, result.prepared.train) == list(range(100)) for result in results)


def test_max_rows_counts_over_all_files_and_reads_no_further(bench):
    files = [bench.file("a.jsonl", ROWS[:2]), bench.file("b.jsonl", [*ROWS[2:4], {"broken": 1}])]
    result = bench.prepare(train=files, eval=bench.file("c.jsonl", ROWS), max_rows=4)
    assert numbers(result, result.prepared.train) == [0, 1, 2, 3]
    assert result.prepared.held_out.rows == 100
