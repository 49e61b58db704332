import json

import pytest

from tests.fixtures.workspace import pod_specs
from trainer import location
from trainer.card.card import settings_block
from trainer.location import Location
from trainer.sources import remote_inputs
from trainer.sources.locations import local_path
from tunestack.local.paths import WorkspaceMounts


@pytest.mark.parametrize(
    ("text", "here", "hub_model"),
    [
        ("org/model@v1", None, ("org/model", "v1")),
        ("hf://org/model", None, ("org/model", None)),
        ("./model", None, None),
        ("gs://team/model/", None, None),
        ("nfs://team/model", "nfs/team/model", None),
        ("run://sft/0123456789", "runs/sft/0123456789/model", None),
        ("s3://team/model", None, None),
    ],
)
def test_each_scheme_knows_its_place(tmp_path, text, here, hub_model):
    assert WorkspaceMounts(tmp_path).path_of(text) == (here and tmp_path / here)
    assert Location.parse(text).hub_model == hub_model


def test_a_new_scheme_is_one_class(workspace, monkeypatch):
    monkeypatch.setattr(location, "_SCHEMES", dict(location._SCHEMES))
    workspace.experiment(data={"train": "vault://rows.jsonl"}, compute={"pool": "l4"})
    assert "can't be vault://; use a path in the workspace or gs://, nfs://, hf://" in workspace.problems()[0]

    class Vault(Location):
        scheme, form, pattern = "vault", "vault://FILE", r"[\w.]+"

        def download(self, key):
            return workspace.root / "data" / self.path

    recipe = workspace.load().recipe
    [container] = pod_specs(workspace.render())[0]["containers"]
    given = {entry["name"]: entry.get("value") for entry in container["env"]}
    assert "vault://rows.jsonl" not in json.loads(given["TUNESTACK_PATHS"])  # so the pod downloads it
    assert local_path("vault://rows.jsonl") == workspace.root / "data/rows.jsonl"
    assert list(remote_inputs.record_of(recipe)["data.train"]) == ["vault://rows.jsonl"]
    assert "vault" not in settings_block(recipe, None)
    workspace.experiment(data={"train": "vault://a/b"})
    assert "must have the form vault://FILE" in workspace.problems()[0]
