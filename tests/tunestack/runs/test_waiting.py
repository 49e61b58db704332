"""Why a pod waits, by its status and its events, oldest first."""

import pytest

from tunestack.runs.live import LivePod
from tunestack.runs.waiting import why_pods_wait

SCALE_UP = "Node scale up in zones us-central1-c associated with this pod failed: {}. Pod is at risk."
NO_ROOM = "0/3 nodes are available: 3 Insufficient nvidia.com/gpu."
MOUNT = 'MountVolume.SetUp failed for volume "{}" : {}'


def why(spec, status, events):
    pod = LivePod({"metadata": {"uid": "1"}, "spec": spec, "status": status})
    happened = [
        {"involvedObject": {"uid": "1"}, "reason": key, "message": text} for key, text in events.items()
    ]
    return why_pods_wait([pod], happened, list, "dev")


@pytest.mark.parametrize(
    ("events", "words"),
    [
        (
            {"FailedScaleUp": SCALE_UP.format("GCE quota exceeded"), "TriggeredScaleUp": "0->1"},
            "quota: the project",
        ),
        ({"FailedScaleUp": SCALE_UP.format("GCE out of resources")}, "no capacity: Google has none"),
        (
            {"NotTriggerScaleUp": "pod didn't trigger scale-up: 1 max node group size reached"},
            "no capacity: the pool",
        ),
        ({"FailedScheduling": 'persistentvolumeclaim "results" not found'}, "storage:"),
        ({"TriggeredScaleUp": "pod triggered scale-up: 0->1 (max: 4)"}, "a node is being added"),
        ({}, "no capacity: no node"),
    ],
)
def test_why_a_pod_has_no_node(events, words):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": NO_ROOM}
    ours, theirs = why({}, {"conditions": [condition]}, events).splitlines()
    assert ours.startswith(words) and theirs.endswith(next(iter(events.values()), NO_ROOM))


@pytest.mark.parametrize(
    ("reason", "events", "words"),
    [
        ("ImagePullBackOff", {"Pulling": "Pulling image"}, "image: it can't be pulled"),
        (
            "ContainerCreating",
            {"FailedMount": MOUNT.format("secrets", "PermissionDenied")},
            "secret set NAME --env dev",
        ),
        ("ContainerCreating", {"FailedMount": MOUNT.format("bucket", "PermissionDenied")}, "storage:"),
        (
            "ContainerCreating",
            {
                "FailedMount": MOUNT.format(
                    "secrets", "driver name x not found in the list of registered CSI drivers"
                )
            },
            "driver is still starting",
        ),
        (
            "ContainerCreating",
            {"FailedMount": MOUNT.format("secrets", ""), "Pulling": "x"},
            "is being pulled",
        ),
        (
            "ContainerCreating",
            {"FailedScaleUp": SCALE_UP.format("GCE quota exceeded")},
            "its pods are starting",
        ),
    ],
)
def test_why_a_pod_on_its_node_waits_and_causes_that_have_passed_are_ignored(reason, events, words):
    containers = [{"name": "node", "state": {"waiting": {"reason": reason}}}]
    assert words in why({"nodeName": "a"}, {"containerStatuses": containers}, events).splitlines()[0]
