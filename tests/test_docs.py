"""The manual says what the product does."""

import csv
import json
import os
import re
import shlex
import shutil
from contextlib import chdir
from unittest import mock

import pytest
import typer.main
import yaml
from typer.testing import CliRunner

from scripts import reference
from stacks.config.document import Document
from stacks.config.environment import Environment
from stacks.config.experiment import Experiment
from stacks.config.validation import validate
from tests.fixtures.workspace import ROOT, Folder
from tunestack.cli import app
from tunestack.plan.doctor.project import NEEDS

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
EMAILS = ROOT / "docs/guides/emails.md"


def blocks(language):
    fenced = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [pytest.param(block, id=page.stem) for page in PAGES for block in fenced.findall(page.read_text())]


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "run `python scripts/reference.py`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]


def test_the_contents_list_every_page():
    contents = ROOT / "docs/README.md"
    listed = {contents.parent / file for file in re.findall(r"\]\(([^)#]+)", contents.read_text())}
    assert listed == set(MANUAL) - {contents}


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


def local_commands(page):
    """Each as its words, and the file that takes its output. `plan` is left to the tests of the review.

    So are `export`, `push` and a typed `chat` to theirs: they need llama.cpp, a hub and a person.
    """
    for block in re.findall(r"^```(?:sh|console)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL):
        for line, file in re.findall(r"^(?:\$ )?tunestack (.*?)(?: > (\S+)| && .*)?$", block, re.MULTILINE):
            words = shlex.split(line, comments=True)
            if words[0] in ("export", "push") or (words[0] == "chat" and "--prompt" not in words):
                continue
            if words[0] in ("check", "render") or not ("--env" in words or words[0] in ("cdktf", "promote")):
                yield words, file


def carry_out(words, file, folder, code=0):
    with chdir(folder.root), mock.patch.dict(os.environ):
        done = CliRunner().invoke(app, words, catch_exceptions=False)
    assert (done.exit_code, bool(done.stdout)) == (code, True), (
        f"tunestack {shlex.join(words)}\n{done.output}"
    )
    if file:
        folder.write(file, done.stdout)
    return done.stdout


@pytest.fixture(scope="module")
def after_the_readme(quick_model, tmp_path_factory):
    """The workspace that the README's commands leave, with a tiny model in place of the demo's."""
    home = Folder(tmp_path_factory.mktemp("home"))
    ((init, place), _), *commands = local_commands(ROOT / "README.md")
    carry_out([init, place.removeprefix("~/")], None, home)
    folder = Folder(home.root / place.removeprefix("~/"))
    demo = yaml.safe_load((folder.root / "experiments/demo.yaml").read_text())
    demo["eval"]["max_new_tokens"] = 8  # The tiny model never ends an answer.
    folder.write("experiments/demo.yaml", demo | {"model": str(quick_model), "train": {"max_steps": 2}})
    for command in commands:
        carry_out(*command, folder)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page not in (ROOT / "README.md", EMAILS) and any(local_commands(page))],
    ids=lambda page: page.stem,
)
def test_the_local_commands_succeed(page, after_the_readme, quick_model, tmp_path):
    """Only the README's `run` trains. Its result stands in for that of each run that a page names."""
    folder = Folder(shutil.copytree(after_the_readme.root, tmp_path / "tuning"))
    (run,) = folder.root.glob("runs/demo/*")
    folder.write("experiments/support.yaml", (folder.root / "experiments/demo.yaml").read_text())
    for name in run.name, "0123456789":
        shutil.copytree(run, folder.root / "runs/support" / name)
    peer = {"model_name_or_path": str(quick_model), "dataset": "tickets"}
    folder.write("examples/train_lora/llama3_lora_sft.yaml", peer)
    container = {"command": ["llamafactory-cli", "train", "examples/train_lora/llama3_lora_sft.yaml"]}
    job = {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "spec": {"template": {"spec": {"containers": [container]}}},
    }
    folder.write("job.yaml", job)
    for command in local_commands(page):
        carry_out(*command, folder)


def write_sheet(file, header, rows):
    file.parent.mkdir(exist_ok=True)
    with file.open("w", encoding="utf-8-sig", newline="") as sheet:
        csv.writer(sheet).writerows([header, *rows])


@pytest.mark.slow
def test_the_guide_takes_a_sheet_of_emails_from_one_week_to_the_next(quick_model, tmp_path):
    """A tiny model stands in for the guide's, so this holds the steps together, and not their quality."""
    folder, page = Folder(tmp_path), EMAILS.read_text()
    header, example = csv.reader(re.search(r"```csv\n(.*?)```", page, re.DOTALL)[1].splitlines())
    rows = [[f"A{n}", f"Parcel {n:05},\nlate.", example[2], f"{n:05}", "delay", "no"] for n in range(160)]
    write_sheet(tmp_path / "data/week-1.csv", header, rows[:100])
    write_sheet(tmp_path / "data/week-2.csv", header, rows[:150])
    write_sheet(tmp_path / "data/unlabelled.csv", header[:2], (row[:2] for row in rows[150:]))
    experiment = re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1]
    for week in "week-1", "week-2":
        keys = yaml.safe_load(experiment.replace("week-1", week))
        keys |= {"model": str(quick_model), "train": {"max_steps": 2}}
        folder.write(f"experiments/{week}.yaml", keys | {"eval": keys["eval"] | {"max_new_tokens": 4}})

    *training, comparing, answering = local_commands(EMAILS)
    for command in *training, answering:
        carry_out(*command, folder)
    compared = carry_out(*comparing, folder, code=2)
    assert "Both score 0 on every row" in compared

    fields = {"json_fields.Customer", "json_fields.Order no", "json_fields.Category", "json_fields.Urgent"}
    (result,) = (json.loads(file.read_text()) for file in tmp_path.glob("runs/week-2/*/result.json"))
    assert set(result["scores"]) == set(result["prompted"]["scores"]) == {"json_fields", *fields}
    assert all(field in compared for field in fields)
    assert f"Both answered {result['scored_rows']} distinct prompts" in compared
    with (tmp_path / "answers.csv").open(encoding="utf-8-sig", newline="") as sheet:
        names, *answered = csv.reader(sheet)
    assert names == [*header[:2], "answer"] and [row[:2] for row in answered] == [
        row[:2] for row in rows[150:]
    ]


def test_each_role_that_the_doctor_asks_for_is_in_the_manual():
    table = (ROOT / "docs/start/gke.md").read_text().split("## Roles")[1].split("\n## ")[0]
    assert {role for _, _, role, _ in NEEDS} <= set(re.findall(r"`(\w+\.[\w.]+)`", table))
