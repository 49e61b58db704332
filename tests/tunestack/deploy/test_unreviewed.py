from pathlib import Path

import pytest

from stacks.cloud.errors import CloudError
from tunestack.deploy.up import require_reviewed
from tunestack.terraform import Plan, ResourceChange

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
