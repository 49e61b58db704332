"""The real Job controller decides what a pod's end means. We play the kubelet."""

import json
import re

import pytest

from tests.fixtures.cluster import eventually

pytestmark = pytest.mark.slow

DISRUPTED = [{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]


def start(workspace, cluster, kind):
    namespace = cluster.namespace()
    cluster.kubectl("create", "serviceaccount", "trainer", "-n", namespace)
    workspace.experiment(compute={"pool": "cpu", "kind": kind, "max_restarts": 0})
    spec = workspace.render()[-1]["spec"]
    job = spec if kind == "job" else spec["replicatedJobs"][0]["template"]["spec"]
    manifest = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": job}
    cluster.kubectl("create", "-n", namespace, "-f", "-", input=[manifest])
    return namespace, spec


def end_pod(cluster, namespace, code, conditions):
    """Returns the Job's status once the controller has dealt with the pod."""
    (name,) = eventually(lambda: cluster.get("pods", namespace))
    container = {"name": "node", "state": {"terminated": {"exitCode": code}}}
    status = {"phase": "Failed", "conditions": conditions, "containerStatuses": [container]}
    patch = json.dumps({"status": status})
    cluster.kubectl("patch", "pod", name, "-n", namespace, "--subresource=status", "-p", patch)
    eventually(lambda: not cluster.get("pods", namespace)[name]["metadata"].get("finalizers"))
    return cluster.get("jobs", namespace)["job"]["status"]


@pytest.mark.parametrize(
    ("code", "conditions", "reason"),
    [(75, [], None), (137, DISRUPTED, None), (2, [], "PodFailurePolicy"), (1, [], "BackoffLimitExceeded")],
)
def test_a_job_counts_failures_but_not_interruptions(workspace, cluster, code, conditions, reason):
    namespace, _ = start(workspace, cluster, "job")
    status = end_pod(cluster, namespace, code, conditions)
    assert {condition["reason"] for condition in status.get("conditions", [])} == {reason} - {None}


@pytest.mark.parametrize(
    ("code", "conditions", "action"),
    [
        (75, [], "RestartJobSetAndIgnoreMaxRestarts"),
        (2, DISRUPTED, "RestartJobSetAndIgnoreMaxRestarts"),
        (2, [], "FailJobSet"),
        (20, [], None),
    ],
)
def test_a_jobsets_rules_match_the_messages_of_its_jobs(workspace, cluster, code, conditions, action):
    namespace, spec = start(workspace, cluster, "jobset")
    failure = end_pod(cluster, namespace, code, conditions)["conditions"][0]
    rules = spec["failurePolicy"]["rules"]
    matching = [
        rule["action"]
        for rule in rules
        if failure["reason"] in rule["onJobFailureReasons"]
        and any(re.search(pattern, failure["message"]) for pattern in rule["onJobFailureMessagePatterns"])
    ]
    assert next(iter(matching), None) == action
    assert all("-" not in rule["name"] for rule in rules)  # JobSet's webhook refuses hyphens.
