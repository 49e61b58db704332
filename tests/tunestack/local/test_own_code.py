"""What a script can import under `tunestack run`: its neighbours and its requirements, and no more."""

import json
import os
import subprocess
import sys
import zipfile

import pytest

pytestmark = pytest.mark.slow

KEEP = """
import json, os
json.dump(seen, open(f"{os.environ['TUNESTACK_OUTPUT']}/seen-{os.environ['RANK']}", "w"))
"""


def seen(workspace):
    return [json.loads(path.read_text()) for path in sorted(workspace.root.glob("out/seen-*"))]


def wheel(workspace, name, version, *needs):
    """Returns the lines of a requirements file that installs a new package without a network."""
    path, info = (
        workspace.write(f"wheels/{name}-{version}-py3-none-any.whl", ""),
        f"{name}-{version}.dist-info",
    )
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{name}.py", f"__version__ = '{version}'")
        archive.writestr(
            f"{info}/METADATA", "\n".join(metadata + [f"Requires-Dist: {need}" for need in needs])
        )
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")
    return f"--no-index\n--find-links {path.parent}\n{name}=={version}\n"


def test_a_script_sees_its_neighbours_and_nothing_else_of_the_workspace(workspace):
    source = """
import importlib.util, os, helper
seen = [helper.VALUE, os.listdir(), os.path.exists(os.path.dirname(__file__) + "/notes.txt")]
seen += [bool(importlib.util.find_spec(name)) for name in ("unused", "above")]
open("model.bin", "w")
"""
    files = {"src/train.py": source + KEEP, "src/helper.py": "VALUE = 7"}
    for name, text in (files | dict.fromkeys(("src/unused.py", "src/notes.txt", "above.py"), "")).items():
        workspace.write(name, text)
    workspace.write("experiments/x.yaml", {"script": "src/train.py"})
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), ".", str(workspace.root / "src")])
    workspace.tunestack("run", "x", "--output", "out", PYTHONPATH=path)
    assert seen(workspace) == [[7, [], False, False, False]]
    assert [file.name for file in workspace.root.glob("out/working/*")] == ["model.bin"]


def test_requirements_are_installed_once_on_each_worker_and_leave_the_users_python_alone(workspace):
    # One needs a package that is there already, and one takes the place of another.
    workspace.write(
        "needs.txt", wheel(workspace, "fresh", "1", "pyyaml") + wheel(workspace, "iniconfig", "99")
    )
    source = "import fresh, iniconfig, yaml\nseen = [fresh.__version__, iniconfig.__version__]" + KEEP
    source += "\nimport os; open('rank-' + os.environ['RANK'], 'w')"
    compute = {"kind": "mpijob", "nodes": 2, "processes_per_node": 2}
    workspace.script(source, requirements="needs.txt", compute=compute)
    done = workspace.tunestack("run", "x", "--output", "out", PIP_USER="1")
    assert seen(workspace) == [["1", "99"]] * 4
    assert done.stderr.count("Installing needs.txt") == 2
    kept = sorted(f"{file.parent.name}/{file.name}" for file in workspace.root.glob("out/working/*/*"))
    assert kept == ["node-0/rank-0", "node-0/rank-1", "node-1/rank-2", "node-1/rank-3"]
    untouched = (
        "import importlib.util as u, iniconfig; assert iniconfig.IniConfig and not u.find_spec('fresh')"
    )
    subprocess.run([sys.executable, "-c", untouched], check=True)


def test_requirements_that_pip_cannot_meet_end_the_run_with_its_cause(workspace):
    workspace.write("needs.txt", "--no-index\nabsent==1\n")
    workspace.script("seen = 1" + KEEP, requirements="needs.txt")
    workspace.tunestack("run", "x", "--output", "out", code=2)
    message = json.loads((workspace.root / "out/ended.json").read_text())["message"]
    assert message.startswith("requirements: pip can't install needs.txt") and "absent==1" in message
    assert not seen(workspace)
