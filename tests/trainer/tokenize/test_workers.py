"""Rows that workers prepare are those that one core does, and no worker outlives its use."""

import io
import os
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.fixtures.images import png, save_seeing
from tests.fixtures.rows import chat, json_lines
from trainer import variables
from trainer.errors import BadInput
from trainer.tokenize import cores, workers
from trainer.tokenize.encoded import ExampleEncoder
from trainer.tokenize.workers import WorkerPool

pytestmark = pytest.mark.slow


def asked(count, start=0):
    return [
        {"question": f"What is {n}? " * (1 + n % 7), "answer": f"It is {n}."} for n in range(start, count)
    ]


@pytest.fixture
def eager(monkeypatch):
    """Three workers start after the first row. None may be left."""
    monkeypatch.setattr(workers, "ALONE_SECONDS", 0)
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)
    others = set(psutil.Process().children())
    yield
    assert set(psutil.Process().children()) <= others


@pytest.fixture
def on_both(bench, eager, monkeypatch):
    """Prepares on one core and with workers, and returns the outcome that they share."""
    adopted, adopt = [], ExampleEncoder.adopt
    monkeypatch.setattr(ExampleEncoder, "adopt", lambda *given: adopted.append(adopt(*given)) or adopted[-1])

    def outcome(count, keys):
        monkeypatch.setattr(workers, "usable_cores", lambda: count)
        monkeypatch.setenv(variables.SCRATCH, str(bench.folder / f"scratch-{count}"))
        try:
            result = bench.prepare(**keys)
        except BadInput as error:
            return str(error), None
        folder = result.prepared.folder
        return result.log, {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*.*")}

    def prepare(**keys):
        alone = outcome(1, keys)
        assert not adopted
        assert outcome(3, keys) == alone and any(adopted)
        return alone[0]

    return prepare


def test_rows_counts_and_notes_are_the_same_over_several_files(bench, on_both):
    odd = [
        {"question": "Why?", "answer": ""},
        {"question": "long " * 200, "answer": "no"},
        {"question": "Go on.", "answer": "and on " * 200},
        {"text": "a document " * 200},
        {"prompt": "bare", "completion": " text"},
        chat("user: Hi", "assistant: Hello", "user: Bye"),
    ]
    first = bench.file("a.jsonl", [*asked(100), *odd, *asked(150, 100), *odd])
    pq.write_table(pa.Table.from_pylist(asked(300, 150)), table := io.BytesIO())
    files = [first, bench.file("b.parquet", table.getvalue()), bench.file("c.jsonl", "not read\n")]
    log = on_both(train=files, eval_fraction=0.1, max_length=128, max_rows=280)
    for words in "(first: a.jsonl:101)", "rows cut", "split into", "left out", "max_rows is reached":
        assert words in log


@pytest.mark.parametrize("task", ["dpo", "kto", "grpo"])
def test_so_they_are_for_each_kind_of_row(bench, on_both, task):
    rows = [
        {"question": row["question"], "chosen": "yes", "rejected": "no", "chat_template_kwargs": {"x": 1}}
        for row in asked(80)
    ]
    rows[60]["question"] = "the longest " * 30
    assert "has no argument 'x'" in on_both(
        train=bench.file("a.jsonl", rows), task=task, family="phi", eval_fraction=0.2
    )


def test_so_they_are_with_images(bench, on_both, small_tokenizer):
    save_seeing(bench.folder / "seeing", small_tokenizer, "qwen3_vl", weights=False)
    names = [bench.file(f"{n}.png", png((n, 0, 0))) for n in range(12)]
    rows = [row | {"image": names[n // 2 % 12]} for n, row in enumerate(asked(40))]
    assert "40 images" in on_both(train=bench.file("a.jsonl", rows), family="seeing", eval_fraction=0.2)


def test_errors_of_reading_and_of_encoding_come_in_one_order_and_stop_at_the_same_row(bench, on_both):
    unwritable = json_lines([{"question": "half \ud83d", "answer": "a"}])
    pieces = [json_lines(asked(9)) + (unwritable if n % 2 else "{broken\n") for n in range(30)]
    pieces[5] += json_lines([asked(1)[0] | {"weight": 2}])
    pieces[20] += json_lines([asked(1)[0] | {"loss_mask": [1]}])  # which only reading ahead comes to
    said = on_both(train=bench.file("a.jsonl", "".join(pieces)), eval=bench.file("b.jsonl", pieces[1]))
    places = [line.split(": ")[1] for line in said.splitlines()]
    assert places[:7] == [f"a.jsonl:{line}" for line in (10, 20, 30, 40, 50, 60, 61)]
    assert places[-3:] == ["a.jsonl:201", "data.train", "b.jsonl:10"] and "loss_mask" not in said


def test_grpo_refuses_mixed_prompts_from_the_same_row_on(bench, on_both):
    rows = [*asked(60), {"prompt": "bare"}, *asked(60)]
    said = on_both(train=bench.file("a.jsonl", rows), task="grpo")
    assert said.startswith("error: a.jsonl:61: GRPO can't mix") and "a.jsonl:80:" in said


def results(items, work):
    """Each item's result, which is the item itself if it is left to the caller."""
    with closing(WorkerPool(iter(items), lambda item: item, work)) as pool:
        for batch, result in pool.batches():
            yield from result or batch


def test_small_data_starts_no_process(bench, monkeypatch):
    monkeypatch.setattr(workers, "usable_cores", lambda: 3)
    monkeypatch.setattr(workers, "ALONE_SECONDS", 3600)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("it forked"))
    assert len(bench.prepare(asked(50)).prepared.train) == 50


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_the_work_of_a_lost_worker_is_left_to_the_caller(eager, monkeypatch, capfd, fate):
    if fate == signal.SIGSTOP:
        monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0.5)

    def work(numbers):
        if any(number % 100 == 0 for number in numbers):
            os.kill(os.getpid(), fate)
        return [-number for number in numbers]

    found = list(results(range(2000), work))
    assert list(map(abs, found)) == list(range(2000)) and found[1] == -1 and found[100] == 100
    assert capfd.readouterr().err.count("was lost") == 3


def test_so_is_what_cannot_be_pickled_and_all_work_where_no_process_can_start(eager, monkeypatch):
    items = [1, 2, lambda: 3, 4]
    assert list(results(items, lambda numbers: [-number for number in numbers])) == [1, -2, items[2], -4]

    def refuse():
        raise BlockingIOError

    monkeypatch.setattr(os, "fork", refuse)
    assert list(results(items, lambda numbers: [])) == items


def test_reading_stays_a_bounded_way_ahead_and_its_failure_waits_its_turn(eager, monkeypatch):
    monkeypatch.setattr(workers, "BATCH_BYTES", 4000)
    read, ahead = [], []

    def items():
        for number in range(500):
            read.append(number)
            yield f"{number:1000}"
        raise OSError("the mount is gone")

    def work(texts):
        time.sleep(0.2 * any(int(text) == 100 for text in texts))  # which the others would overtake
        return texts

    with pytest.raises(OSError, match="the mount is gone"):
        for text in results(items(), work):
            ahead.append(len(read) - int(text))
    assert len(ahead) == 500 and max(ahead) <= 4 * (3 * workers.BATCHES_PER_WORKER + 1)


def test_a_worker_holds_none_of_its_parents_files_and_leaves_signals_to_it(eager, tmp_path):
    def work(numbers):
        os.kill(os.getpid(), signal.SIGTERM)
        return [psutil.Process().num_fds()] * len(numbers)

    with (tmp_path / "lock").open("w"):
        assert max(list(results([99] * 5, work))[1:]) <= 5  # the standard three, its pipe, and the listing


def test_workers_end_with_a_parent_that_is_killed():
    program = (
        "import itertools, os, time; from trainer.tokenize import workers\n"
        "workers.ALONE_SECONDS, workers.usable_cores = 0, lambda: 2\n"
        "work = lambda _: (os.write(1, b'busy\\n'), time.sleep(600))\n"
        "list(workers.WorkerPool(itertools.count(), int, work).batches())"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as parent:
        assert [parent.stdout.readline() for _ in range(2)] == [b"busy\n"] * 2
        children = psutil.Process(parent.pid).children()
        parent.kill()
        try:
            parent.communicate(timeout=60)  # Its output ends only once they have.
        finally:
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()


@pytest.mark.parametrize(
    ("files", "requested", "expected"),
    [
        ({}, "", 8),
        ({"cpu.max": "max 100000\n"}, "2.5", 3),
        ({"cpu.max": "400000 100000\n"}, "6", 4),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, "96", 8),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, "", 1),
    ],
)
def test_only_the_containers_cores_count(bench, monkeypatch, files, requested, expected):
    for name, text in files.items():
        bench.file(name, text)
    monkeypatch.setattr(cores, "CGROUP", bench.folder)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    monkeypatch.setenv(variables.CPUS, requested)
    assert cores.usable_cores() == expected
