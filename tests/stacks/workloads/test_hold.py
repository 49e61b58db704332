"""A child's manifests: held until the supervisor releases it, with what its parent's model needs."""

import json

import pytest

from stacks.workloads import queues, supervisor
from stacks.workloads.workload import Workload
from tests.fixtures.workspace import DEV, KINDS, pod_specs
from trainer import variables
from trainer.supervisor import objects, parents


def merged(target, patch):
    """JSON merge patch."""
    if not isinstance(patch, dict):
        return patch
    both = target | {key: merged(target.get(key, {}), value) for key, value in patch.items()}
    return {key: value for key, value in both.items() if value is not None}


@pytest.mark.parametrize("kueue", [True, False])
@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_a_child_is_suspended_outside_every_queue_until_it_is_released(workspace, kind, kueue):
    operators = ["jobset", "mpi", "kubeflow-trainer", *(["kueue"] if kueue else [])]
    workspace.write("environments/dev.yaml", DEV | {"operators": operators})
    workspace.experiment("sft", compute={"pool": "cpu"})
    workspace.experiment(model="run://sft", compute={"pool": "cpu"} | kind)
    parent, held = workspace.render(name="sft")[-1], workspace.render()[-1]
    existing = [queue["metadata"]["name"] for queue in queues.local_queues(workspace.target())]

    def queue(workload):
        return workload["metadata"]["labels"].get(objects.KUEUE_QUEUE_LABEL)

    assert objects.suspended(held) and queue(held) not in existing and bool(queue(held)) == kueue
    assert [each.release for each in objects.awaited(held)] == [parent["metadata"]["name"]]
    held["metadata"]["uid"] = "1"
    released = merged(held, parents.release(held))
    assert not objects.awaited(released) and queue(released) == queue(parent)
    assert objects.suspended(released) == kueue  # Kueue resumes it once it has the quota.


def test_a_child_mounts_its_parents_runs_and_the_base_model_where_they_had_it(workspace):
    workspace.write("model/config.json", "{}")
    workspace.experiment("sft", model="model")
    data = {"train": "data/rows.jsonl", "eval_fraction": 0.1}
    workspace.experiment("dpo", model="run://sft", data=data, sweep={"train.seed": [1, 2]})
    workspace.experiment(model="run://dpo", compute={"pool": "cpu"})
    (pod,) = pod_specs(workspace.render())
    values = {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}
    base = Workload(workspace.target(), workspace.load(name="sft")).storage.paths["model"]
    assert json.loads(values[variables.PATHS])["model"] == base
    parent = json.loads(values[variables.PARENT])
    assert parent["criterion"] == "loss" and len(parent["folders"]) == 2
    assert all(path == f"/mnt/gs/acme-ml-tunestack-dev/runs/{id}" for id, path in parent["folders"].items())


def test_on_autopilot_the_supervisor_needs_no_runs_node_to_release_a_child(workspace):
    pools = {"l4": {"gpu": "l4"}}
    workspace.write("environments/dev.yaml", DEV | {"mode": "autopilot", "operators": [], "pools": pools})
    workspace.experiment("sft")
    workspace.experiment(model="run://sft")
    for name, waits in ("sft", True), ("x", False):
        (pod,) = pod_specs(supervisor.manifests(workspace.target(), [workspace.load(name=name)]))
        assert ("affinity" in pod) == waits
