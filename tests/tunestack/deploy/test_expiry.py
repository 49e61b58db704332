from tests.fixtures.workspace import DEV
from tunestack.deploy.up import expire_checkpoints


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
