"""The stand-in says no where Google would, or the tests that use it would show nothing."""

import pytest

from stacks.cloud import buckets, google_api
from stacks.cloud.errors import CloudError
from stacks.cloud.runs_bucket import RunsBucket
from tests.fixtures.google import PROJECT

POOLS = f"projects/{PROJECT}/locations/us-central1/clusters/c/nodePools"


def names(glob):
    with buckets.translate_errors("results"):
        return [blob.name for blob in buckets.bucket("results").list_blobs(match_glob=glob)]


@pytest.mark.parametrize(
    "glob", ["runs/*/*/{run.json,ended.json,logs/start-00001.json}", "{**,a}", "a{b", "a}", "a[b", "a" * 1025]
)
def test_a_glob_that_cloud_storage_refuses_is_refused(google, glob):
    google.resources["storage/b/results"] = {}
    with pytest.raises(CloudError, match=r"answered 400: .*glob"):
        names(glob)


def test_runs_are_found_by_any_of_their_first_files_on_every_page(google, workspace):
    target, google.page_size = workspace.target(), 1
    google.resources[f"storage/b/{target.bucket}"] = {}
    for name in "a/1/run.json", "b/2/ended.json", "c/3/logs/start-00001.json", "d/4/model/run.json":
        google.objects[target.bucket, f"runs/{name}"] = b"{}"
    assert RunsBucket(target).runs() == {"a/1", "b/2", "c/3"}


@pytest.mark.parametrize(
    ("service", "path", "body", "refusal"),
    [
        ("container", f"{POOLS}s", {}, "no method"),
        ("container", f"{POOLS}?speed=fast", {}, "no parameter speed"),
        ("container", POOLS, {"nodePool": {"nome": "p"}}, "no field nome"),
        ("container", POOLS, {"nodePool": {"initialNodeCount": "many"}}, "no int32"),
        ("container", POOLS, {"nodePool": {"autoscaling": {"locationPolicy": "NEAR"}}}, "BALANCED"),
        ("container", POOLS, {"nodePool": {"name": "p" * 41, "config": {}}}, "no name for a node pool"),
        ("storage", "b", {"name": "results"}, "needs the parameter project"),
        ("secretmanager", f"projects/{PROJECT}/secrets?secretId=s", {}, "403.*disabled"),
    ],
)
def test_a_request_that_google_would_refuse_is_refused(google, service, path, body, refusal):
    google.enable("container")
    with pytest.raises(CloudError, match=refusal):
        google_api.call("POST", service, path, json=body)


def test_a_reply_that_google_would_not_send_fails_the_test(google):
    google.resources["storage/b/results"] = {"projectNumber": 123}
    with pytest.raises(CloudError):
        google_api.find("storage", "b/results")
    assert "Google wouldn't send this" in google.faults.pop()
