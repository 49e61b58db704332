"""The same checks of a folder, and of a bucket through the real client."""

import errno
import itertools
import os
import threading

import pytest

pytest.importorskip("google.cloud.storage")

from tests.fixtures.flaky_bucket import flaky_bucket
from trainer.checkpoints.store import CheckpointStore
from trainer.runs.folder import MARKER, RunFolder, Superseded, storage_fault, write_json
from trainer.storage import bucket
from trainer.storage.base import DiskStorage
from trainer.storage.client import PERSISTENTLY

pytestmark = pytest.mark.slow

in_the_bucket = pytest.mark.parametrize("store", ["bucket"], indirect=True)


@pytest.fixture(scope="module")
def cloud():
    with flaky_bucket() as front:
        yield front


@pytest.fixture(params=["disk", "bucket"])
def store(request, cloud, tmp_path, monkeypatch):
    folder = RunFolder(tmp_path / "run", start=1)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", cloud.url)
    if "stays_down" in request.node.name:
        monkeypatch.setitem(PERSISTENTLY, "retry", PERSISTENTLY["retry"].with_timeout(1))
    cloud.mend()
    storage = (
        DiskStorage(folder) if request.param == "disk" else bucket.BucketStorage(folder, f"gs://b{tmp_path}")
    )
    return CheckpointStore(storage, tmp_path / "cache")


@pytest.fixture
def save(store, tmp_path):
    numbers = itertools.count()

    def save(step, finish=True, **contents):
        source = tmp_path / f"local-{next(numbers)}"
        source.mkdir()
        for name, content in (contents or {"weights": b"weights of step %d" % step}).items():
            (source / name).write_bytes(content)
        files = store.add_files(step, source)
        if finish:
            store.complete(step, files)
            store.prune(step, files, keep=2, best_until=lambda _: None)

    return save


def damage(store, name, content):
    store.storage.remove(f"checkpoints/{name}")
    if content is not None:
        (store.cache / "junk").write_text(content)
        store.storage.put(f"checkpoints/{name}", store.cache / "junk")


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (MARKER, None),
        (MARKER, ""),
        (MARKER, '{"step": 10, "fi'),
        (MARKER, "[]"),
        (MARKER, '{"files": {}}'),
        ("weights", None),
        ("weights", "weights of"),
        ("weights", "weights of step 11"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(store, save, capsys, file, content):
    save(9)
    save(10)
    assert store.newest().step == 10
    damage(store, f"step-10/{file}", content)
    assert (store.newest().folder / "weights").read_text() == "weights of step 9"
    assert "passing over checkpoint step-10" in capsys.readouterr().err


def test_old_checkpoints_go_only_once_the_new_one_is_complete(store, save):
    save(1)
    save(2)
    save(3, finish=False)
    save(9, finish=False)
    assert list(store.steps()) == [9, 3, 2, 1]
    save(4)
    assert list(store.steps()) == [4, 2]


def test_a_damaged_checkpoint_is_not_kept_in_place_of_a_sound_one(store, save):
    save(1)
    save(2)
    damage(store, "step-2/weights", "junk")
    assert store.newest().step == 1
    save(3)
    assert list(store.steps()) == [3, 1]


def test_files_of_an_earlier_try_at_the_same_step_go(store, save):
    save(1, finish=False, of_another_rank=b"x")
    save(1)
    assert sorted(store.steps()[1]) == [MARKER, "weights"]


def test_a_step_that_has_only_its_folder_goes(store, save):
    empty = store.storage.folder.path / "checkpoints/step-7"
    for tidy in lambda: save(1), store.remove_unfinished:
        empty.mkdir(parents=True)
        tidy()
        assert not empty.exists()
    assert store.newest().step == 1


def test_nothing_changes_once_a_later_start_has_taken_over(store, save):
    save(1)
    save(2, finish=False)
    before = store.steps()
    write_json(store.storage.folder.logs / "start-00002.json", {})
    folder = store.storage.folder
    for change in lambda: save(3), store.remove_unfinished, lambda: folder.write_lines("metrics.jsonl", []):
        with pytest.raises(Superseded):
            change()
    assert store.steps() == before


@in_the_bucket
def test_files_are_sent_at_the_same_time_and_the_marker_last(store, save, cloud):
    together, sent = threading.Barrier(3), []

    def meddle(method, path, body):
        if method == "POST":
            sent.append(MARKER.encode() in body)
            if not sent[-1]:
                together.wait(60)

    cloud.meddle = meddle
    save(1, a=b"1", b=b"2", c=b"3")
    assert sent == [False, False, False, True]


@in_the_bucket
@pytest.mark.parametrize("size", [100, 9 * 2**20], ids=["in one request", "resumable"])
def test_refusals_and_damage_on_the_way_are_tried_again(store, save, cloud, size):
    content, statuses, flips = b"start" + os.urandom(size), [429, 503], [b"stark"]

    def meddle(method, path, body):
        if b"start" + content[5:20] in body:
            return (
                statuses.pop()
                if statuses
                else flips and body.replace(content[:20], flips.pop() + content[5:20])
            )
        return None

    cloud.meddle = meddle
    save(1, weights=content)
    assert (statuses, flips) == ([], [])
    assert (store.newest().folder / "weights").read_bytes() == content


@in_the_bucket
def test_a_bucket_that_stays_down_is_a_storage_fault_and_not_a_damaged_checkpoint(store, save, cloud):
    save(1)
    for fails in "POST", "GET":
        cloud.meddle = lambda method, *_, fails=fails: 503 if method == fails else None
        with pytest.raises(OSError, match="503") as raised:
            save(2) if fails == "POST" else store.intact(1)
        assert storage_fault(raised.value)
    cloud.mend()
    assert store.newest().step == 1


def test_a_full_disk_is_known_when_safetensors_reports_it():
    from safetensors import SafetensorError

    assert storage_fault(SafetensorError(f"I/O error: No space left on device (os error {errno.ENOSPC})"))
    assert not storage_fault(SafetensorError(f"I/O error: No such file (os error {errno.ENOENT})"))
