"""What the trainer does in the bucket beside saving and reading: slices, folders and expiry."""

import errno
import os
from pathlib import Path

import pytest

pytest.importorskip("google.cloud.storage")

from tests.fixtures.flaky_bucket import flaky_bucket
from trainer.runs import folder
from trainer.runs.folder import RunFolder, read_json, write_json
from trainer.storage import client
from trainer.storage.bucket import BucketStorage


@pytest.fixture
def cloud(monkeypatch):
    with flaky_bucket() as front:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", front.url)
        yield front


@pytest.fixture
def place(cloud, tmp_path):
    (tmp_path / "file").write_text("content")
    return BucketStorage(RunFolder(tmp_path / "run"), "gs://b/runs/x/1")


def test_a_large_file_travels_in_slices_through_refusals_and_damage(cloud, place, tmp_path, monkeypatch):
    monkeypatch.setattr(client, "LARGE_BYTES", 2**20)
    monkeypatch.setattr(client, "SLICE_BYTES", 5 * 2**20)
    content = os.urandom(6 * 2**20)
    (tmp_path / "file").write_bytes(content)
    faults = [bytes(2**20), 503]
    cloud.meddle = lambda method, path, body: faults.pop() if "partNumber=2" in path and faults else None
    place.put("weights", tmp_path / "file")
    assert not faults and not cloud.google.contents.uploads
    assert place.fetch("weights", tmp_path / "cache").read_bytes() == content
    assert sum(request.startswith("GET /download/") for request in cloud.google.requests) == 2


def test_no_empty_folder_stays_behind(cloud, place, tmp_path):
    for name in "step-1/a", "step-1/deep/er/b", "step-10/a":
        place.put(f"checkpoints/{name}", tmp_path / "file")
    place.remove_all("checkpoints/step-1")
    assert [name for _, name in cloud.google.contents.folders if "step" in name] == [
        "runs/x/1/checkpoints/step-10/"
    ]


def test_only_checkpoints_get_the_time_that_they_expire_from(cloud, place, tmp_path):
    for name in "checkpoints/step-1/a", "model/a", "logs/a", "result.json":
        place.put(name, tmp_path / "file")
    place.let_checkpoints_expire()
    assert list(cloud.google.contents.custom_times) == [("b", "runs/x/1/checkpoints/step-1/a")]


@pytest.mark.parametrize("stale", [2, 9])
def test_a_stale_file_is_opened_again_but_not_for_ever(tmp_path, monkeypatch, stale):
    def failing(real):
        faults = [OSError(errno.ESTALE, "Stale file handle")] * stale

        def use(*arguments):
            if faults:
                raise faults.pop()
            return real(*arguments)

        return use

    with monkeypatch.context() as patch:
        patch.setattr(folder, "STALE_PAUSES_SECONDS", (0, 0, 0))
        patch.setattr(os, "open", failing(os.open))
        patch.setattr(Path, "read_bytes", failing(Path.read_bytes))
        if stale == 2:
            write_json(tmp_path / "a.json", {"a": 1})
            assert read_json(tmp_path / "a.json") == {"a": 1}
        else:
            with pytest.raises(OSError, match="Stale"):
                read_json(tmp_path / "a.json")
