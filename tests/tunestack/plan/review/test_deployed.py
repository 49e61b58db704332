"""What the workflows run, against a real API server and the state of a real deploy."""

import json

import pytest

from tests.fixtures.configs import LLAMA_8B

pytestmark = [pytest.mark.slow, pytest.mark.deploys]

DEV = ("--env", "dev")


def test_a_merge_skips_what_is_down_a_review_knows_what_is_up_and_the_night_spares_a_run(site):
    site.experiment("tune")
    assert "stays down" in site.tunestack("up", *DEV, "--yes", "--if-up").stdout
    assert not site.get("jobs")
    site.tunestack("up", *DEV, "--yes")
    (job,) = site.get("jobs")

    site.write("data/rows.jsonl", '{"text": "Another row."}\n')
    site.write("large/config.json", json.dumps(LLAMA_8B))
    site.experiment("large", model="large")
    review = site.tunestack("plan", *DEV, code=2).stdout
    assert "### Interrupted" in review and "**doesn't fit**" in review
    assert "starts afresh" in review and "  - `content of data/rows.jsonl`: `" in review
    refused = site.tunestack("up", *DEV, "--yes", "--if-up", "--interrupt", code=2)
    assert "--no-forecast" in refused.stderr

    assert "stays up" in site.tunestack("down", *DEV, "--yes", "--if-idle").stdout
    assert list(site.get("jobs")) == [job]
