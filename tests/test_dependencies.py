"""pyproject.toml declares every package that the source imports, in the versions that are tested."""

import ast
import json
import sys
import tomllib
from importlib import metadata
from itertools import accumulate, chain
from pathlib import Path

from packaging.requirements import Requirement

from scripts import workflow_requirements
from stacks.toolchain.programs import LLAMA_CPP

ROOT = Path(__file__).parents[1]
OURS = "stacks", "trainer", "tunestack"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = list(map(Requirement, chain(PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())))


def imports(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_every_third_party_import_is_declared():
    """It goes by files, since several distributions share a namespace such as `google`."""
    provided = {
        line.partition(",")[0].removesuffix(".py").removesuffix("/__init__")
        for requirement in DECLARED
        for line in metadata.distribution(requirement.name).read_text("RECORD").splitlines()
    }
    provided |= {*sys.stdlib_module_names, *OURS, *(Requirement(line).name for line in LLAMA_CPP.pip)}
    undeclared = [
        f"{file.relative_to(ROOT)}: {name}"
        for package in OURS
        for file in (ROOT / package).rglob("*.py")
        for name in imports(file)
        if provided.isdisjoint(accumulate(name.split("."), "{}/{}".format))
    ]
    assert undeclared == []


def test_the_lock_has_a_version_of_each_that_is_allowed():
    lock = json.loads((ROOT / "Pipfile.lock").read_text())["default"]
    locked = {name: entry.get("version") for name, entry in lock.items()}
    locked["torch"] = tomllib.loads((ROOT / "Pipfile").read_text())["packages"]["torch"]
    assert [each for each in DECLARED if locked[each.name].removeprefix("==") not in each.specifier] == []


def test_the_workflows_install_what_is_locked():
    assert workflow_requirements.FILE.read_text() == workflow_requirements.requirements(), "run `make lock`"
