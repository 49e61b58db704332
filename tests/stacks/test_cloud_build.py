import pytest

from stacks import cloud_build, google_api
from stacks.errors import CloudError
from tests.fixtures.google import PROJECT, google_cloud

pytestmark = pytest.mark.slow

IMAGE = f"us-central1-docker.pkg.dev/{PROJECT}/tunestack-dev/trainer-cpu:abc"


@pytest.fixture
def google(cluster, monkeypatch):
    monkeypatch.setattr(cloud_build, "POLL_SECONDS", 0)
    with google_cloud(cluster) as (google, variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        google.resources["storage/b/sources"] = {}
        yield google
    google_api.credentials.cache_clear()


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
