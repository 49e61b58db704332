"""The public API is what its page says, and the page's examples work."""

import json
import os
import re
import subprocess
import sys

import pytest

from stacks.workspace import Workspace
from tests.fixtures.cluster import LOOPBACK_ONLY
from tests.fixtures.workspace import ROOT

PAGE = (ROOT / "docs/reference/python-api.md").read_text()


def synthesize(example, workspace, stack):
    workspace.experiment(environments=["dev"], compute={"pool": "l4"})
    main = workspace.write("main.py", (ROOT / "examples" / example).read_text())
    subprocess.run([sys.executable, main], cwd=workspace.root, env=os.environ | LOOPBACK_ONLY, check=True)
    return json.loads((workspace.root / "cdktf.out/stacks" / stack / "cdk.tf.json").read_text())


def test_the_page_shows_each_example_unchanged():
    shown = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
    assert sorted(shown) == sorted(file.read_text() for file in (ROOT / "examples").glob("*.py"))


def test_the_page_describes_exactly_the_public_names():
    public = re.findall(r'"(\w+)"', (ROOT / "stacks/api.py").read_text().partition("__all__ =")[2])
    functions = re.findall(r"^\| `(\w+)\(", PAGE.partition("## Classes")[0], re.MULTILINE)
    assert sorted(functions + re.findall(r"^\| `([A-Z]\w+)` \|", PAGE, re.MULTILINE)) == public


def test_each_member_that_the_page_names_exists(workspace):
    workspace.experiment()
    for instance in Workspace(workspace.root), workspace.target(), workspace.load():
        rows = PAGE.partition(f"| `{type(instance).__name__}` |")[2].partition("\n\n")[0].splitlines()[2:]
        members = [member for row in rows for member in re.findall(r"(\w+)(?:\(.*\))?`", row.split("|")[1])]
        assert members and [member for member in members if not hasattr(instance, member)] == []


@pytest.mark.slow
def test_ones_own_resources_join_our_stacks(workspace, deploy_tools):
    base = synthesize("extend_stacks.py", workspace, "dev-base")
    assert {"google_pubsub_topic", "google_storage_bucket"} <= set(base["resource"])


@pytest.mark.slow
def test_our_stacks_join_ones_own_app(workspace, deploy_tools):
    outputs = synthesize("own_app.py", workspace, "summary")["output"]
    run = workspace.load()
    assert outputs["folders"]["value"] == [f"gs://acme-ml-tunestack-dev/runs/{run.id}"]
    assert outputs["kinds"]["value"] == {run.id: "JobSet"}
    assert (workspace.root / "cdktf.out/stacks/dev-workloads/cdk.tf.json").is_file()
