"""`push`, with the real client, against a stand-in for the hub."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from huggingface_hub import HfApi, ModelCard
from transformers import AutoModelForCausalLM

from tests.fixtures.finished import finished_run
from trainer.errors import BadInput
from trainer.runs.fingerprints import of_model
from trainer.sources.locations import ModelSource
from tunestack.commands.results import export, push
from tunestack.results.published import model_files

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def only_the_stand_in(hub):
    assert HfApi().endpoint == hub.url


@pytest.fixture(scope="module")
def trained(quick_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, finished_run(folder, quick_model)


@pytest.fixture
def run(trained):
    def contents():
        return {file: file.is_file() and file.read_bytes() for file in trained[0].rglob("*")}

    before = contents()
    yield str(trained[0])
    assert contents() == before


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def edit(file, **keys):
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def test_an_adapter_goes_up_in_private_and_loads_on_a_readers_copy_of_its_base(
    hub, run, trained, quick_model, tmp_path, capsys
):
    push(run, "acme/router")
    pushed = hub.repositories["acme/router"]
    assert pushed["private"] and capsys.readouterr().out == f"{hub.url}/acme/router\n"
    for name, content in pushed["files"].items():
        (tmp_path / name).write_bytes(content)
    card, names, tokens = pushed["files"]["README.md"].decode(), {}, torch.tensor([[5, 6, 7]])
    assert "0.7500" in card and "tunestack push RUN acme/router-merged --merged" in card
    loading = re.search(r"```python\n(.*?)prompt =", card, re.DOTALL)[1]
    exec(loading.replace("acme/router", str(tmp_path)).replace("BASE_MODEL", str(quick_model)), names)
    assert torch.equal(names["model"](tokens).logits, trained[1](tokens).logits)


@pytest.mark.parametrize(
    ("base", "merged"),
    [(None, False), (None, True), ("nfs://secret/base", False), ("gs://secret/base", False)],
)
def test_only_the_models_files_go_up_listed_and_name_no_place(hub, copy, quick_model, capsys, base, merged):
    data = {"train": ["/secret/a.csv", {"path": "gs://secret/b"}, "hf://acme/open"], "eval": "secret/c.csv"}
    recipe = {"model": base or str(quick_model), "data": data, "eval": {"scores": ["secret/own.py:near"]}}
    edit(copy / "run.json", recipe=recipe | {"trl": {"logging_dir": "/secret/logs"}})
    edit(copy / "model/adapter_config.json", base_model_name_or_path=recipe["model"])
    edit(copy / "model/tokenizer_config.json", name_or_path="secret/base", vocab_file="/secret/vocab.json")
    earlier = '```python\nfolder = "."  # this folder, or its id on the Hub\n```'
    settings = f"## Settings, apart from the defaults\n\n    {json.dumps(recipe)}"
    (copy / "model/README.md").write_text(f"My own words.\n\n{earlier}\n\n{settings}\n\nAnd more.\n")
    strays = ".env", "model-old.safetensors", "notes.py", "tokenizer_rows.json"
    for name in *strays, "prompts.npz":
        (copy / "model" / name).write_text("secret")
    push(str(copy), "acme/router", public=True, merged=merged)
    files, said = hub.repositories["acme/router"]["files"], capsys.readouterr().err
    own = {"README.md", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"}
    if merged:
        assert files.keys() > own | {"config.json"} and "prompts.npz" not in files
    else:
        assert files.keys() == own | {"adapter_config.json", "adapter_model.safetensors"}
        assert f"no part of the model: {', '.join(strays)}\n" in said
        assert files["README.md"].count(b"My own words.") == files["README.md"].count(b"And more.") == 1
    for name, content in files.items():
        assert re.search(rf"\n  {name} +{len(content):,} bytes", said)
        assert b"secret" not in content and str(quick_model.parent).encode() not in content, name
    assert all(kept in files["README.md"] for kept in (b"hf://acme/open", b":near", b"repetition_penalty"))


def test_a_models_shards_and_its_own_code_are_among_its_files(tmp_path):
    files = {
        "config.json": '{"auto_map": {"AutoModel": "modeling_x.X", "AutoConfig": "org/other--far.Y"}}',
        "model.safetensors.index.json": '{"weight_map": {"a": "model-1-of-1.safetensors"}}',
        "model-1-of-1.safetensors": "",
        "modeling_x.py": "from .layers import Layer",
        "layers.py": "from . import modeling_x",
    }
    for name in *files, "train.py", "far.py", "model-1-of-2.safetensors", "training_args.bin":
        (tmp_path / name).write_text(files.get(name, ""))
    assert model_files(tmp_path) == sorted(files)


@pytest.mark.parametrize(
    ("card", "message"),
    [
        ("---\ntags: [a\n---\nText", "the YAML at its top"),
        ("---\n- a list\n---\nText", "the YAML at its top"),
        ("See RUN/metrics.jsonl", "which would be published"),
    ],
)
def test_a_card_that_cannot_go_up_is_named(hub, copy, card, message):
    (copy / "model/README.md").write_text(card.replace("RUN", str(copy)))
    with pytest.raises(BadInput, match=f"README.md.*{message}"):
        push(str(copy), "acme/router")
    assert not hub.repositories


def test_a_worse_result_leaves_only_if_that_is_asked_for(hub, copy):
    edit(copy / "result.json", verdict={"outcome": "worse", "evidence": "exact_match fell"})
    for leave in partial(push, repository="acme/router"), export:
        with pytest.raises(BadInput, match="worse than its start: exact_match fell; add --accept-worse"):
            leave(str(copy))
    assert not hub.repositories
    push(str(copy), "acme/router", accept_worse=True)
    assert hub.repositories


def test_the_base_can_be_named_by_its_place_on_the_hub(hub, run, capsys):
    with pytest.raises(BadInput, match="the hub has no 'acme/base'"):
        push(run, "acme/router", base="acme/base")
    assert not hub.repositories
    hub.repositories["acme/base"] = {"private": False, "files": {}}
    push(run, "acme/router", base="acme/base")
    files = hub.repositories["acme/router"]["files"]
    config = json.loads(files["adapter_config.json"])
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/base", "a" * 40)
    assert ModelCard(files["README.md"].decode()).data.base_model == "acme/base"
    assert "isn't on the hub" not in capsys.readouterr().err


def test_an_adapter_that_was_pointed_at_other_weights_on_the_hub_does_not_go_up(
    hub, copy, quick_model, monkeypatch
):
    monkeypatch.setattr("trainer.local.finished.resolve_model", lambda _: ModelSource(str(quick_model)))
    edit(copy / "model/adapter_config.json", base_model_name_or_path="acme/base", revision="a" * 40)
    edit(copy / "run.json", weights={"base": "of other weights"})
    with pytest.raises(BadInput, match="weights of"):
        push(str(copy), "acme/router")
    assert not hub.repositories
    edit(copy / "run.json", weights={"base": of_model(quick_model)})
    push(str(copy), "acme/router")


def test_a_merged_model_replaces_the_adapter_and_nothing_else(hub, run, trained, tmp_path):
    push(run, "acme/router", public=True)
    pushed = hub.repositories["acme/router"]
    pushed["files"]["LICENSE"] = b"ours"
    push(run, "acme/router", public=True, merged=True)
    assert not pushed["private"] and "LICENSE" in pushed["files"]
    assert not [name for name in pushed["files"] if "adapter" in name]
    for name, content in pushed["files"].items():
        (tmp_path / name).write_bytes(content)
    tokens, model = torch.tensor([[5, 6, 7]]), AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(model(tokens).logits, trained[1](tokens).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("private", "message"), [(False, "is public; add --public"), (True, "omit --public")]
)
def test_a_repository_that_is_not_as_visible_as_asked_is_left_alone(hub, run, private, message):
    hub.repositories["acme/router"] = {"private": private, "files": {}}
    with pytest.raises(BadInput, match=message):
        push(run, "acme/router", public=private)
    assert hub.repositories == {"acme/router": {"private": private, "files": {}}} and not hub.blobs


@pytest.mark.parametrize(
    ("repository", "token", "message"),
    [
        ("router", "hf_writer", "looks like org/name"),
        ("acme/a b", "hf_writer", "looks like org/name"),
        ("acme/router", "", "needs an account"),
        ("acme/router", "hf_reader", "won't let you write"),
    ],
)
def test_a_wrong_name_or_token_is_explained(hub, run, monkeypatch, repository, token, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(BadInput, match=message):
        push(run, repository)
    assert not hub.repositories
