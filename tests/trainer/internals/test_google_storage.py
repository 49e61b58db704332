"""If one of these fails after an upgrade, adapt trainer/internals/google_storage.py to the new client."""

import pytest

pytest.importorskip("google.cloud.storage")

from tests.fixtures.flaky_bucket import flaky_bucket
from trainer.internals import google_storage
from trainer.storage.client import open_bucket


@pytest.fixture
def cloud(monkeypatch):
    with flaky_bucket() as front:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", front.url)
        yield front


def test_the_client_still_sends_its_requests_through_the_session_in_http(cloud):
    bucket, responses = open_bucket("b"), []
    assert hasattr(bucket.client, "_http"), "google-cloud-storage has moved Client._http"
    google_storage.on_each_response(bucket, lambda: responses.append(1))
    bucket.blob("a").upload_from_string(b"content")
    assert responses, "google-cloud-storage no longer uploads through Client._http"
    responses.clear()
    assert bucket.blob("a").download_as_bytes() == b"content"
    assert responses, "google-cloud-storage no longer downloads through Client._http"


def test_the_client_still_deletes_any_resource_by_its_path(cloud):
    bucket = open_bucket("b")
    assert hasattr(bucket.client, "_delete_resource"), (
        "google-cloud-storage has moved Client._delete_resource"
    )
    bucket.blob("outer/inner/a").upload_from_string(b"")
    bucket.blob("outer/inner/a").delete()
    assert ("b", "outer/inner/") in cloud.google.contents.folders
    google_storage.delete_folder(bucket, "outer/inner/")
    assert ("b", "outer/inner/") not in cloud.google.contents.folders
