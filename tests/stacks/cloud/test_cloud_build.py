import pytest

from stacks.cloud import cloud_build, google_api
from stacks.cloud.errors import CloudError
from tests.fixtures.google import DROP, PROJECT

IMAGE = f"us-central1-docker.pkg.dev/{PROJECT}/tunestack-dev/trainer-cpu:abc"


@pytest.fixture(autouse=True)
def ready_to_build(google, monkeypatch):
    monkeypatch.setattr(cloud_build, "POLL_SECONDS", 0)
    monkeypatch.setattr(google_api, "RETRIES", google_api.RETRIES.new(total=0))
    monkeypatch.setattr(cloud_build, "archive", lambda: b"source")
    google.enable("artifactregistry", "cloudbuild")
    google.resources["storage/b/sources"] = {}


def build():
    cloud_build.build(PROJECT, "builder@example.com", "sources", "cpu", IMAGE)


def test_a_build_runs_as_its_own_account_and_pushes_the_tag(google):
    build()
    [request] = google.builds
    assert request["serviceAccount"] == f"projects/{PROJECT}/serviceAccounts/builder@example.com"
    assert request["images"] == [IMAGE]
    assert "DEVICE=cpu" in request["steps"][0]["args"]
    assert tuple(request["source"]["storageSource"].values()) in google.objects


def test_an_image_that_exists_is_not_built_again(google):
    registry = f"artifact_registry/projects/{PROJECT}/locations/us-central1/repositories/tunestack-dev"
    google.resources[f"{registry}/packages/trainer-cpu/tags/abc"] = {}
    build()
    assert not google.builds


def test_a_failed_build_fails_the_deploy_and_points_to_its_log(google):
    google.build_status = "FAILURE"
    with pytest.raises(CloudError, match="FAILURE; see LOG"):
        build()


def test_the_wait_outlasts_dropped_connections_and_passing_faults(google):
    faults = [DROP, 503, DROP, 429, DROP]
    google.meddle = lambda verb, path: faults.pop() if "/builds/" in path and faults else None
    build()
    assert not faults and len(google.builds) == 1


@pytest.mark.parametrize("fault", [DROP, 403])
def test_a_wait_that_is_given_up_says_where_the_build_goes_on(google, fault):
    google.meddle = lambda verb, path: fault if "/builds/" in path else None
    with pytest.raises(CloudError, match="may still finish, see LOG"):
        build()
