import json

import pytest

from tests.fixtures.workspace import DEV, pod_specs
from tunestack.local import kubelet, operators


@pytest.mark.parametrize(
    ("compute", "expected"),
    [
        ({"pool": "cpu"}, {"TUNESTACK_OUTPUT_URL": "{url}"}),
        ({"pool": "l4", "storage": "nfs"}, {"TUNESTACK_COPY_URL": "{url}", "TUNESTACK_NOTICE": "15"}),
    ],
)
def test_the_trainer_is_told_of_the_bucket_and_of_spots_notice(workspace, compute, expected):
    workspace.write("environments/dev.yaml", DEV | {"nfs": {"size_gb": 1024}})
    workspace.experiment(compute=compute)
    url = f"gs://{workspace.target().bucket}/runs/{workspace.load().id}"
    (pod,) = pod_specs(workspace.render())
    told = {entry["name"]: entry["value"] for entry in pod["containers"][0]["env"]}
    assert {name: value for name, value in told.items() if name.endswith(("_URL", "_NOTICE"))} == {
        name: value.format(url=url) for name, value in expected.items()
    }


def test_a_rehearsal_is_not_told_of_the_bucket(workspace, tmp_path):
    workspace.experiment(compute={"pool": "cpu"})
    (pod,) = operators.pods(workspace.render(), 1)
    assert "gs://" in json.dumps(pod.spec)
    assert "gs://" not in json.dumps(kubelet.process(pod, tmp_path, "python", {}, {}).environ)
