"""Folders that the datasets library's `save_to_disk` wrote."""

import shutil

import pytest
from datasets import ClassLabel, Dataset, DatasetDict, load_from_disk

from tests.fixtures.records import read
from tests.fixtures.rows import chat
from trainer.errors import BadInput

ROWS = [chat(f"user: Loaf {n}?", "assistant: Rye") | {"label": n % 2} for n in range(4)]


@pytest.fixture
def saved(bench):
    rows = Dataset.from_list(ROWS).cast_column("label", ClassLabel(names=["bad", "good"]))
    splits = DatasetDict(train=rows.select(range(3)), test=rows.select([3]))
    splits.save_to_disk("set", num_shards={"train": 2, "test": 1})
    return bench.folder / "set"


def test_the_saved_rows_are_read_without_caches_or_what_an_earlier_save_left(saved):
    load_from_disk("set").map(lambda _: {"label": 0})
    assert list(saved.glob("train/cache-*.arrow"))
    shutil.copy(saved / "test/data-00000-of-00001.arrow", saved / "train")
    shutil.copytree(saved / "test", saved / "earlier")
    assert read("set").rows == read("set/train").rows == ROWS[:3]
    assert read("set", "eval").rows == ROWS[3:]


def test_a_partial_copy_is_refused_with_all_that_it_lacks(saved):
    shutil.rmtree(saved / "test")
    (saved / "train/data-00001-of-00002.arrow").unlink()
    with pytest.raises(BadInput, match="is missing") as raised:
        read("set")
    assert [problem.file for problem in raised.value.problems] == [
        "set/test/state.json",
        "set/train/data-00001-of-00002.arrow",
    ]
