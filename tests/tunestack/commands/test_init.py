import json
import re

import jsonschema
import pytest
import yaml

from stacks.config.schemas import schemas
from tests.fixtures.workspace import ROOT, Folder

pytestmark = pytest.mark.slow


def test_a_new_workspace_passes_check_and_nothing_is_overwritten(tmp_path):
    Folder(tmp_path).write("new/.gitignore", "mine\n")
    done = Folder(tmp_path).tunestack("init", "new")
    assert "Kept new/.gitignore" in done.stderr
    assert (tmp_path / "new/.gitignore").read_text() == "mine\n"
    assert {"new/main.py", "new/cdktf.json", "new/schemas/experiment.json"} <= set(done.stdout.split())
    report = json.loads(Folder(tmp_path / "new").tunestack("check", "--json").stdout)
    assert [run["environment"] for run in report["runs"]] == ["dev"]


def test_a_file_in_the_folders_place_is_refused(workspace):
    assert "can't write" in workspace.tunestack("init", "data/rows.jsonl", code=2).stderr


@pytest.mark.parametrize("kind", ["environment", "experiment"])
def test_the_schemas_accept_the_examples_and_refuse_an_unknown_key(kind):
    files = list(ROOT.glob(f"{kind}s/*.yaml"))
    assert files
    for path in files:
        values = yaml.safe_load(re.sub(r"\b(\d)e-", r"\1.0e-", path.read_text()))  # Editors read YAML 1.2.
        jsonschema.validate(values, schemas()[kind])
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(values | {"modle": "x"}, schemas()[kind])
