"""The command of a pod whose image is pinned, run against trainers of several releases."""

import hashlib
import json
import os
import subprocess
import sys
from dataclasses import fields

import pytest

from tests.fixtures.workspace import DEV, pod_specs
from trainer import PROTOCOL, variables
from trainer.launch.options import LauncherOptions
from trainer.spec import Recipe
from trainer.spec.tasks import TASKS
from tunestack.local.kubelet import expand


@pytest.fixture
def start(workspace):
    """The image's launcher only says that it has started."""
    workspace.write("environments/dev.yaml", DEV | {"image": "example.com/trainer:1"})
    workspace.write("image/trainer/launch.py", "import sys; print('launched', *sys.argv[1:])")
    workspace.script("pass", args=["--attempt=x"], data={"train": "data/rows.jsonl"})

    def start(protocol):
        workspace.write("image/trainer/__init__.py", f"PROTOCOL = {protocol}" if protocol else "")
        [container] = pod_specs(workspace.render("compute={pool: cpu, kind: job, attempt: 2}"))[0][
            "containers"
        ]
        own = {entry["name"]: entry.get("value", "") for entry in container["env"]}
        own |= {"TUNESTACK_OUTPUT": str(workspace.root / "out")}
        words = [expand(word, own) for word in container["command"][1:] + container["args"]]
        command, image = [sys.executable, *words], workspace.root / "image"
        return subprocess.run(command, cwd=image, env=os.environ | own, capture_output=True, text=True)

    return start


@pytest.mark.parametrize("protocol", [PROTOCOL, PROTOCOL + 1])
def test_an_image_that_is_new_enough_reaches_the_launcher(start, protocol):
    said = start(protocol).stdout
    assert said.startswith("launched --via=torchrun")
    assert said.endswith("--attempt=2 --script=program.py --arg=--attempt=x\n")


def test_an_older_image_ends_the_attempt_unless_the_run_has_finished(workspace, start):
    done = start(PROTOCOL - 1)
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("error: the environment's `image` is too old for this release; build it")
    ended = json.loads((workspace.root / "out/ended.json").read_text())
    assert ended["attempt"] == 2 and ended["message"] in done.stderr
    workspace.write("out/result.json", "{}")
    assert start(PROTOCOL - 1).stdout.startswith("launched")


def test_the_protocol_is_raised_with_what_a_manifest_can_tell_a_pod():
    schema = Recipe.model_json_schema()
    told = [
        *(key for block in (schema, *schema["$defs"].values()) for key in block.get("properties", ())),
        *(f"{task}.{key}" for task, spec in TASKS.items() for key in spec.trl_arguments),
        *(value for name, value in vars(variables).items() if name.isupper()),
        *(field.name for field in fields(LauncherOptions)),
    ]
    digest = hashlib.sha256(" ".join(sorted(told)).encode()).hexdigest()[:12]
    assert (PROTOCOL, digest) == (4, "591fd68fbe37"), "raise trainer.PROTOCOL, and then pin both here"
