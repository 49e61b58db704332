"""The manual says what the product does."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import typer.main

from scripts import reference
from stacks.config.document import Document
from stacks.config.environment import Environment
from stacks.config.experiment import Experiment
from stacks.config.validation import validate
from tests.fixtures.cluster import LOOPBACK_ONLY
from tests.fixtures.workspace import ROOT
from tunestack.cli import app

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(language):
    fenced = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [pytest.param(block, id=page.stem) for page in PAGES for block in fenced.findall(page.read_text())]


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "run `python scripts/reference.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


@pytest.mark.parametrize("block", [case for case in blocks("yaml") if "apiVersion" not in case.values[0]])
def test_yaml_is_an_environment_or_an_experiment_or_part_of_one(block):
    document = Document.parse(block, "docs")
    if set(document.values) <= set(Environment.model_fields):
        base = (
            {} if "existing_cluster" in document.values else {"project": "acme-ml", "region": "us-central1"}
        )
        found, problems = validate(Environment, base | {"pools": {"l4": {"gpu": "l4"}}} | document.values)
        problems = problems or list(found.problems("dev"))
    else:
        found, problems = validate(
            Experiment, {"model": "org/model", "data": {"train": "x"}} | document.values
        )
        problems = problems or list(found.problems())
    assert document.problems + problems == []


@pytest.mark.parametrize("block", blocks("sh"))
def test_commands_and_their_options_exist(block):
    for line in block.replace("\\\n", " ").splitlines():
        program, *words = shlex.split(re.split(r" (?:[<>|]|&&) ", line)[0], comments=True) or [""]
        if program == "make":
            assert f"\n{words[0]}:" in (ROOT / "Makefile").read_text()
        elif program.endswith("tunestack"):
            command = typer.main.get_command(app)
            while hasattr(command, "commands"):
                command = command.commands[words.pop(0)]
            command.make_context("tunestack", words)


@pytest.mark.slow
def test_the_constructs_work_in_an_app_of_ones_own(workspace, deploy_tools):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    workspace.experiment(environments=["dev"], compute={"pool": "l4"})
    subprocess.run(
        [sys.executable, "-c", source], cwd=workspace.root, env=os.environ | LOOPBACK_ONLY, check=True
    )
    base = json.loads((workspace.root / "cdktf.out/stacks/dev-base/cdk.tf.json").read_text())
    assert {"google_pubsub_topic", "google_storage_bucket"} <= set(base["resource"])
