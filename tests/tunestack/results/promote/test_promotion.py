"""`tunestack promote` of real runs between two environments' buckets, with Google's own client."""

# ruff: noqa: F811

import hashlib
import json
import shutil
import signal
import threading

import pytest
import yaml

from stacks.config.promotion import Promotion
from stacks.lifecycle.gate import admissions
from stacks.workloads.serving.server import servers_of
from tests.fixtures.promotable import SECRET, adapter_run, rivals  # noqa: F401
from tests.fixtures.workspace import DEV
from trainer.runs.folder import files_in
from trainer.runs.replicas import served_name, server_path
from trainer.spec.promoted import digest_in, promoted_path
from tunestack.results.promote import transfer

pytestmark = pytest.mark.slow

SOURCE, BUCKET = "acme-ml-tunestack-dev", "acme-ml-tunestack-prod"
PROD = """\
# Ask the shop before you change this.
project: acme-ml
region: us-central1  # near the app
pools:
  l4: {gpu: l4, max_nodes: 2}
"""
PROMOTE = "promote", "--to", "prod", "--as", "router"


@pytest.fixture(autouse=True)
def two_environments(workspace, google, rivals):
    workspace.write("environments/prod.yaml", PROD)
    for bucket in SOURCE, BUCKET:
        google.resources[f"storage/b/{bucket}"] = {"name": bucket, "hierarchicalNamespace": {"enabled": True}}
    for folder in rivals.values():
        for name in files_in(folder):
            google.objects[SOURCE, f"runs/{id_of(folder)}/{name}"] = (folder / name).read_bytes()


@pytest.fixture
def promote(tunestack, rivals):
    return lambda run, *more, **options: tunestack(
        *PROMOTE, id_of(rivals[run]), "--from", "dev", *more, **options
    )


def id_of(folder):
    return json.loads((folder / "run.json").read_text())["run"]


def state(workspace, google):
    """All that a `promote` may change."""
    files = {path: path.is_file() and path.read_bytes() for path in workspace.root.rglob("*")}
    return files, {name: content for (bucket, name), content in google.objects.items() if bucket == BUCKET}


def admission(workspace):
    return admissions(servers_of(workspace.target("prod"), workspace.root), None)["router"]


def assert_whole(workspace, google):
    model = admission(workspace).server.model
    folder = f"{promoted_path(model.pin)}/"
    stored = {
        name.removeprefix(folder): each
        for name, each in state(workspace, google)[1].items()
        if folder in name
    }
    assert json.loads(stored.pop("model.json")) == model.as_json()
    assert {name: hashlib.sha256(each).hexdigest() for name, each in stored.items()} == {
        name: each.sha256 for name, each in model.files.items()
    }
    return stored


def test_a_result_is_copied_and_pinned_and_outlives_its_source(workspace, google, promote, rivals):
    pin = promote("half").out.split()[0]
    text = (workspace.root / "environments/prod.yaml").read_text()
    assert text == f"{PROD}serve:\n  router:\n    model: {pin}\n    pool: l4\n"
    stored = assert_whole(workspace, google)
    for name in "model/model.safetensors", "result.json", "predictions.jsonl":
        assert stored[f"run/{name}"] == (rivals["half"] / name).read_bytes()
    assert not any("checkpoints" in name for name in stored)
    assert not any("container" in request for request in google.requests)

    before = state(workspace, google)
    assert "Copying" not in promote("half").err and state(workspace, google) == before

    for key in [key for key in google.objects if key[1].startswith("runs/half/")]:
        del google.objects[key]
    assert f"Against {pin}: better." in promote("right").out
    found = admission(workspace)
    scores = found.decision.comparison.scores
    assert (scores["json_fields"].old.mean, scores["json_fields"].new.mean) == (0.5, 1)
    assert (found.decision.comparison.rows, found.problems) == (12, [])
    assert not any(SECRET in file.read_text() for file in workspace.root.glob("promotions/*/*/*"))


def test_a_worse_one_is_refused_and_the_next_is_still_held_to_the_one_that_serves(workspace, google, promote):
    right = promote("right").out.split()[0]
    google.objects[BUCKET, f"{server_path('router')}/{served_name(digest_in(right), 1)}"] = b"{}"
    said = promote("wrong").out
    assert f"A deploy will refuse it: {said.split()[0]} is worse than {right}" in said
    assert admission(workspace).decision.comparison.worse_rows == 12
    assert "is worse than" in promote("wrong", "--max-rows", "2").out

    half = promote("half", "--max-rows", "11").out.split()[0]
    assert admission(workspace).decision.comparison.options == "--max-rows 11"
    comparisons = Promotion.read(workspace.root, "prod", "router", half).comparisons
    assert {pin.partition("/")[0]: each.outcome for pin, each in comparisons.items()} == {
        "right": "worse",
        "wrong": "better",
    }
    assert f"is worse than {right}" in str(admission(workspace).problems[0])


def test_a_pinned_model_that_the_storage_has_lost_cannot_be_compared(workspace, google, promote):
    promote("half")
    for key in [key for key in google.objects if key[0] == BUCKET]:
        del google.objects[key]
    assert "isn't in its storage; run `tunestack promote half/" in str(admission(workspace).problems[0])
    assert "can't be compared with half/" in promote("right").out


@pytest.mark.parametrize("pool", ["l4", "cpu"])
def test_an_adapter_takes_its_local_base_along_and_is_merged_for_a_cpu(
    workspace, google, tunestack, adapter_run, quick_model, pool
):
    adapter_run = shutil.copytree(adapter_run, workspace.root / "adapter")
    described = json.loads((adapter_run / "run.json").read_text())
    (adapter_run / "run.json").write_text(json.dumps(described | {"precision": "bf16"}))  # as on a GPU
    workspace.write("environments/prod.yaml", DEV)
    tunestack(*PROMOTE, adapter_run, "--pool", pool)
    stored, model = assert_whole(workspace, google), admission(workspace).server.model
    assert stored["base/model.safetensors"] == (quick_model / "model.safetensors").read_bytes()
    assert (model.served, bool(model.adapter)) == {"l4": ("run/model", True), "cpu": ("merged", False)}[pool]

    other = "cpu" if pool == "l4" else "l4"
    assert "same weights" in tunestack(*PROMOTE, adapter_run, "--pool", other).out
    assert not admission(workspace).problems


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, ["--pool", "l5"], "serve.router.pool"),
        ({"pools": DEV["pools"]}, [], "prod has several pools; choose from"),
        ({"serve": {"router": {"max_length": 10**6}}}, [], "max_length: the model has only"),
        ({"project": "other-project"}, [], "prod has no bucket to keep the model in yet"),
        ({"project": "other-project", "serve": {"router": {}}}, [], "with `serve` taken out of its file"),
        ({"pools": {"l4": {"gpu": "l4"}}}, [], "experiment x: compute.nodes: the servers of prod leave room"),
        ({}, ["--as", "Not a name"], "serve.Not a name"),
        ({}, ["--to", "pord"], "prod"),
        ({}, ["--score", "rouge_l"], "has no earlier model to compare with"),
    ],
)
def test_a_refusal_changes_nothing(workspace, google, promote, changes, options, message):
    workspace.write("environments/prod.yaml", yaml.safe_load(PROD) | changes)
    workspace.experiment(environments=["prod"], compute={"pool": "l4"})
    before = state(workspace, google)
    assert message in promote("half", *options, code=2).err
    assert state(workspace, google) == before


def test_a_run_whose_weights_have_changed_is_refused(workspace, google, tunestack, rivals, tmp_path_factory):
    copy = shutil.copytree(rivals["half"], tmp_path_factory.mktemp("copy") / "run")
    weights = copy / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-8] + bytes(8))
    before = state(workspace, google)
    assert "model.safetensors" in tunestack(*PROMOTE, copy, code=2).err
    assert state(workspace, google) == before


def after_uploads(google, count, act):
    """Has the stand-in do that, once, in place of taking the next upload."""
    uploads = []

    def meddle(verb, path):
        if path.startswith("/upload/") and BUCKET in path and verb == "POST":
            uploads.append(path)
            return act() if len(uploads) == count + 1 else None

    google.meddle = meddle


def test_an_upload_that_is_refused_halfway_is_taken_back(workspace, google, promote):
    before = state(workspace, google)
    after_uploads(google, 5, lambda: 403)
    promote("half", code=1)
    assert state(workspace, google) == before


def signalled(workspace, google, rivals, number):
    sent = threading.Event()

    def send():
        process.send_signal(number)
        sent.set()

    after_uploads(google, 5, send)
    process = workspace.start(*PROMOTE, id_of(rivals["half"]), "--from", "dev")
    said = process.communicate(timeout=300)
    assert sent.is_set() and process.returncode, said


def test_one_that_is_terminated_halfway_leaves_nothing(workspace, google, rivals):
    before = state(workspace, google)
    signalled(workspace, google, rivals, signal.SIGTERM)
    assert state(workspace, google) == before


def test_one_that_is_killed_halfway_pins_nothing_and_is_completed_or_removed_later(
    workspace, google, rivals, promote, monkeypatch
):
    signalled(workspace, google, rivals, signal.SIGKILL)
    left = state(workspace, google)[1]
    assert len(left) >= 5 and not any(name.endswith("/model.json") for name in left)
    assert (workspace.root / "environments/prod.yaml").read_text() == PROD
    assert not (workspace.root / "promotions").exists()

    promote("half")
    assert_whole(workspace, google)
    assert not list(workspace.root.glob("runs/*"))

    for key in [key for key in google.objects if key[0] == BUCKET and key[1] not in left]:
        del google.objects[key]
    google.objects.update({(BUCKET, name): content for name, content in left.items()})
    workspace.write("environments/prod.yaml", PROD)
    monkeypatch.setattr(transfer, "ABANDONED_SECONDS", -1)
    assert "left unfinished" in promote("right").err
    assert not left.keys() & state(workspace, google)[1].keys()
