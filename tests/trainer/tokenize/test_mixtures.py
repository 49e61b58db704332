from collections import Counter

import pytest

from trainer.errors import BadInput


def rows(prefix, count):
    return [{"text": f"{prefix}{number}"} for number in range(count)]


def texts(result, key="train"):
    return [result.tokenizer.decode(row["input_ids"][:-1]) for row in getattr(result.prepared, key)]


@pytest.fixture
def mixture(bench):
    return [
        {"path": bench.file("a.jsonl", rows("a", 10)), "weight": 2.5},
        {"path": bench.file("b.jsonl", rows("b", 100)), "weight": 0.25},
    ]


def test_a_weight_repeats_or_samples_a_sources_rows(bench, mixture):
    found = bench.prepare(train=mixture)
    counts = Counter(texts(found))
    assert sorted(n for text, n in counts.items() if text[0] == "a") == [2] * 5 + [3] * 5
    assert [n for text, n in counts.items() if text[0] == "b"] == [1] * 25
    assert "a.jsonl: 50.0% of an epoch, 25 rows\nb.jsonl: 50.0% of an epoch, 25 rows" in found.log


def test_the_sample_follows_from_the_seed_alone(bench, mixture, monkeypatch):
    first, other = (bench.prepare(train=mixture, seed=seed) for seed in (1, 2))
    monkeypatch.setenv("TUNESTACK_SCRATCH", str(bench.folder / "another-node"))
    again = bench.prepare(train=mixture, seed=1, max_length=99)
    assert texts(first) == texts(again) != texts(other)
    assert first.prepared.fingerprint == again.prepared.fingerprint != other.prepared.fingerprint


def test_rows_are_held_out_before_they_are_weighted(bench, mixture):
    plain = bench.prepare(train=["a.jsonl", "b.jsonl"], eval_fraction=0.3)
    mixed = bench.prepare(train=mixture, eval_fraction=0.3, seed=4)
    assert texts(mixed, "eval") == texts(plain, "eval")
    assert set(texts(mixed)) < set(texts(plain))


def test_an_entry_has_its_own_columns_and_limit(bench):
    table = bench.file("c.csv", "Body,Note\nc0,x\nc1,x\nc2,x\n")
    train = [{"path": table, "columns": {"text": "Body"}, "max_rows": 2}, bench.file("d.jsonl", rows("d", 5))]
    assert texts(bench.prepare(train=train, max_rows=3)) == ["c0", "c1", "d0"]
    with pytest.raises(BadInput, match=r"data.train: columns.system: no row has 'persona'"):
        bench.prepare(
            train=[{"path": table, "columns": {"prompt": "Note", "completion": "Body", "system": "persona"}}]
        )
