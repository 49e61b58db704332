from pathlib import Path
from unittest.mock import Mock

import pytest

from stacks.cloud.errors import CloudError
from tunestack.deploy import up
from tunestack.terraform import Plan, ResourceChange, StackFolder


def plan(name):
    return Plan(Path(name), [ResourceChange("helm_release.run", "helm_release", "create", {}, {})])


@pytest.fixture
def stack(monkeypatch):
    monkeypatch.setattr(up, "PAUSES_SECONDS", (0, 0))
    return Mock(StackFolder, plan=lambda: plan("fresh"))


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
    up.apply(stack, plan("reviewed"), None)
    assert [call.args[0].file.name for call in stack.apply.call_args_list] == ["reviewed", "fresh"]


@pytest.mark.parametrize(("message", "tries"), [("failed calling webhook", 3), ("denied the request", 1)])
def test_a_lasting_refusal_fails_the_deploy(stack, message, tries):
    stack.apply.side_effect = CloudError(message)
    with pytest.raises(CloudError, match=message):
        up.apply(stack, plan("reviewed"), None)
    assert stack.apply.call_count == tries
