"""Which files travel with a script or a reward file."""

import pytest

from stacks.workloads.volumes import uploads

FILES = {
    "helper.py": "import deep",
    "deep.py": "import helper, train",
    "unused.py": "",
    "notes.txt": "",
    "package/__init__.py": "",
    "package/part.py": "import deep",
    "package/table.json": "{}",
    "package/__pycache__/part.cpython-311.pyc": "",
    "package/.DS_Store": "",
    "plain/one.py": "from . import two",
    "plain/two.py": "",
    "plain/three.py": "",
    "wandb/debug.log": "",
    "../above.py": "",
}
HELPER = ["deep.py", "helper.py"]


@pytest.fixture
def source(workspace):
    workspace.write("experiments/x.yaml", {"script": "src/train.py"})
    workspace.write("src/train.py", "pass")
    for name, text in FILES.items():
        workspace.write(f"src/{name}", text)
    return workspace


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("import os, wandb, above, Helper\nfrom . import unused  # import helper", []),
        ("import helper as h", HELPER),
        ("def later():\n    from helper import *", HELPER),
        ("import importlib; importlib.import_module('helper')", HELPER),
        ("\ufeffimport helper\r\nprint('\\d')\r\n", HELPER),
        ("from helper import (\n    a,\n)\nsyntax of a later Python", HELPER),
        ("import package", [*HELPER, "package/__init__.py", "package/part.py", "package/table.json"]),
        ("from plain.one import x", ["plain/one.py", "plain/two.py"]),
        ("from plain import three", ["plain/three.py"]),
    ],
)
def test_a_script_brings_what_it_imports_from_its_folder(source, script, expected):
    source.write("src/train.py", script)
    assert [file.name for file in uploads(source.load().inputs["src/train.py"])] == ["train.py", *expected]


@pytest.mark.parametrize("keys", [{"script": "src/train.py"}, {"task": "grpo", "rewards": "src/train.py:a"}])
def test_only_the_imported_modules_count_in_the_id(source, keys):
    source.experiment(**keys)
    source.write("src/train.py", "import helper")
    first = source.load().id
    source.write("src/unused.py", "changed = 1")
    assert source.load().id == first
    source.write("src/deep.py", "changed = 1")
    assert source.load().id != first


def test_requirements_count_by_content(source):
    ids = {source.load().id}
    for name, text in (("a.txt", "one==1"), ("b.txt", "one==1"), ("c.txt", "one==2")):
        source.write(name, text)
        ids.add(source.load(f"requirements={name}").id)
    assert len(ids) == 3


def test_requirements_that_nothing_would_use_or_that_are_no_file_are_refused(source):
    assert "requirements: 'src' is a folder" in source.problems("requirements=src")[0]
    source.experiment(requirements="src/helper.py")
    assert "requirements: are for a script, rewards or scores" in source.problems()[0]
