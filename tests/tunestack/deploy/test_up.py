from pathlib import Path
from unittest.mock import Mock

import pytest

from stacks.cloud.errors import CloudError
from tests.fixtures.workspace import DEV
from tunestack.deploy import up
from tunestack.deploy.up import expire_checkpoints, require_reviewed
from tunestack.terraform import Plan, ResourceChange, StackFolder


def named_plan(name):
    return Plan(Path(name), [ResourceChange("helm_release.run", "helm_release", "create", {}, {})])


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(up, "PAUSES_SECONDS", (0, 0))
    return Mock(StackFolder, plan=lambda: named_plan("fresh"))


@pytest.mark.parametrize(
    "message",
    [
        "specified trainingRuntime must be created\nbefore the TrainJob is created",
        "denied the request: runtime\n\x1b[31m│\x1b[0m \x1b[0m'tune-1a2b3c4d' not found",
        'Internal error occurred: failed calling webhook "mjobset.kb.io": No agent available',
    ],
)
def test_a_webhook_that_was_not_ready_gets_a_fresh_plan(stack, message):
    stack.apply.side_effect = [CloudError(message), None]
    up.apply(stack, named_plan("reviewed"), None)
    assert [call.args[0].file.name for call in stack.apply.call_args_list] == ["reviewed", "fresh"]


@pytest.mark.parametrize(("message", "tries"), [("failed calling webhook", 3), ("denied the request", 1)])
def test_a_lasting_refusal_fails_the_deploy(stack, message, tries):
    stack.apply.side_effect = CloudError(message)
    with pytest.raises(CloudError, match=message):
        up.apply(stack, named_plan("reviewed"), None)
    assert stack.apply.call_count == tries


RUN, POOL = "helm_release.run_x", "google_container_node_pool.pool_l4"
GRANT = "google_storage_bucket_iam_member.trainer_bucket"


def plan(address, action):
    return Plan(Path(), [ResourceChange(address, address.partition(".")[0], action, {}, {})])


@pytest.mark.parametrize(
    ("address", "reviewed", "fresh"),
    [
        (RUN, "no-op", "create"),
        (RUN, "no-op", "delete"),
        (RUN, "create", "replace"),
        (POOL, "no-op", "update"),
        (POOL, "update", "replace"),
        (GRANT, "no-op", "replace"),
    ],
)
def test_what_the_review_did_not_show_stops_the_deploy(address, reviewed, fresh):
    with pytest.raises(CloudError, match=f"run `up` again.*\n  {fresh} {address}"):
        require_reviewed(plan(address, reviewed), plan(address, fresh))


@pytest.mark.parametrize(
    ("address", "reviewed", "fresh"),
    [
        (RUN, "create", "create"),
        (RUN, "replace", "create"),
        (RUN, "delete", "no-op"),
        (GRANT, "no-op", "create"),
    ],
)
def test_the_same_or_less_or_what_is_harmless_goes_ahead(address, reviewed, fresh):
    assert require_reviewed(plan(address, reviewed), plan(address, fresh)) is None


def test_a_second_try_may_replace_what_the_first_left_half_made():
    assert require_reviewed(plan(RUN, "create"), plan(RUN, "replace"), again=True) is None


def test_up_starts_the_clock_of_finished_runs_checkpoints_once(google, workspace):
    bucket = workspace.target().bucket
    google.resources[f"storage/b/{bucket}"] = {}
    for name in "a/1/result.json", "a/1/model/w", "a/1/checkpoints/step-1/w", "b/2/checkpoints/step-1/w":
        google.objects[bucket, f"runs/{name}"] = b"{}"
    expire_checkpoints(workspace.target())
    assert not google.requests

    workspace.write("environments/dev.yaml", DEV | {"keep_checkpoints_days": 7})
    for _ in range(2):
        expire_checkpoints(workspace.target())
    assert list(google.contents.custom_times) == [(bucket, "runs/a/1/checkpoints/step-1/w")]
    assert sum(request.startswith("PATCH") for request in google.requests) == 1
