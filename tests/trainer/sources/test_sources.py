"""The real clients of the hub and of Cloud Storage, against a server on loopback that answers as they do."""

import json

import pytest

from tests.fixtures.hub import COMMIT, OTHER_COMMIT, hub_file
from trainer.errors import BadInput
from trainer.sources.locations import ModelSource, local_path, resolve_model


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_a_hub_model_is_pinned_to_its_commit(server):
    server.answers["/org/m/resolve/main/config.json"] = hub_file("{}")
    for revision in ("v2", OTHER_COMMIT):
        server.answers[f"/org/m/resolve/{revision}/config.json"] = hub_file("{}", OTHER_COMMIT)
    assert resolve_model("org/m") == ModelSource("org/m", COMMIT, "org/m")
    assert resolve_model("org/m@v2") == ModelSource("org/m", OTHER_COMMIT, "org/m@v2")
    assert resolve_model("org/m@main", OTHER_COMMIT).revision == OTHER_COMMIT


@pytest.mark.parametrize(
    ("status", "code", "message"),
    [
        (401, "GatedRepo", "is gated: accept its terms on its hub page, and set HF_TOKEN"),
        (401, "RepoNotFound", "the hub has no 'org/m'; check the spelling"),
        (404, "", "the hub has no 'org/m'"),
        (404, "RevisionNotFound", "has no such revision"),
        (404, "EntryNotFound", "has no config.json"),
    ],
)
def test_a_model_that_the_hub_refuses_is_bad_input_with_the_fix(server, status, code, message):
    server.otherwise = status, {"X-Error-Code": code}, ""
    with pytest.raises(BadInput, match=message):
        resolve_model("org/m")


def test_a_hub_that_is_down_is_not_bad_input(server, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    server.otherwise = 503, {}, ""
    with pytest.raises(OSError):
        resolve_model("org/m")


def test_a_mounted_run_may_be_an_adapter(tmp_path, monkeypatch):
    monkeypatch.setenv("TUNESTACK_PATHS", json.dumps({"run://a/1f": str(tmp_path)}))
    with pytest.raises(BadInput, match=r"'run://a/1f' has no config.json"):
        resolve_model("run://a/1f")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert resolve_model("run://a/1f") == ModelSource(str(tmp_path), None, "run://a/1f")


@pytest.mark.parametrize("model", ["./missing", "a/b/c", "nfs://models/m"])
def test_a_model_that_is_nowhere_is_bad_input(server, model):
    with pytest.raises(BadInput, match=model):
        resolve_model(model)


def publish(server, names, configs=None):
    info = {"id": "org/d", "sha": COMMIT, "siblings": [{"rfilename": name} for name in ["README.md", *names]]}
    server.answers["/api/datasets/org/d"] = 200, {}, json.dumps(info | {"cardData": {"configs": configs}})
    server.answers |= {f"/datasets/org/d/resolve/{COMMIT}/{name}": hub_file(name) for name in names}


CARD = [
    {
        "config_name": name,
        "data_files": [{"split": s, "path": f"{name}/{s}-*"} for s in ("train", "test", "train_sft")],
    }
    for name in ("main", "other")
]
SHARDS = [
    f"{c}/{s}.parquet" for c in ("main", "other") for s in ("train-0", "train-1", "test-0", "train_sft-0")
]


@pytest.mark.parametrize(
    ("names", "card", "suffix", "key", "expected"),
    [
        (["x_train.jsonl", "x_eval.jsonl"], None, "", "train", ["x_train.jsonl"]),
        (["x_train.jsonl", "x_eval.jsonl"], None, "", "eval", ["x_eval.jsonl"]),
        (["rows.csv", "CHANGES.md", "raw.xlsx"], None, "", "train", ["rows.csv"]),
        (["train/0.arrow", "train/state.json", "test/0.arrow"], None, "", "train", ["train/0.arrow"]),
        (SHARDS, CARD[:1], "", "train", ["main/train-0.parquet", "main/train-1.parquet"]),
        (SHARDS, CARD, "?config=other", "eval", ["other/test-0.parquet"]),
        (SHARDS, CARD, "?config=main&split=train_sft", "train", ["main/train_sft-0.parquet"]),
        (SHARDS, CARD, "/other?split=test", "train", ["other/test-0.parquet"]),
    ],
)
def test_only_the_wanted_split_of_a_hub_data_set_is_fetched(server, names, card, suffix, key, expected):
    publish(server, names, card)
    assert contents(local_path(f"hf://org/d{suffix}", key)) == {name: name for name in expected}
    assert {path.partition(f"{COMMIT}/")[2] for path in server.requests if COMMIT in path} == set(expected)


def test_one_file_of_a_hub_data_set_can_be_named(server):
    publish(server, SHARDS, CARD)
    assert local_path("hf://datasets/org/d/main/test-0.parquet").read_text() == "main/test-0.parquet"


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("hf://org/d", r"has several configs; add \?config=NAME, one of main, other"),
        ("hf://org/d?config=mian", "did you mean 'main'"),
        ("hf://org/d?config=main&split=dev", "has no split 'dev'.*train, test, train_sft"),
        ("hf://org/d?splt=dev", "write hf://org/name"),
        ("hf://org/d/nowhere", "holds no JSON"),
        ("hf://org/e", "data.train: the hub has no 'hf://org/e'"),
    ],
)
def test_a_wrong_hub_data_set_is_bad_input_with_the_choices(server, location, message):
    publish(server, SHARDS, CARD)
    with pytest.raises(BadInput, match=message):
        local_path(location)


def fill_bucket(server, objects, generation=1):
    items = [{"name": name, "generation": generation} for name in objects]
    server.answers["/storage/v1/b/bucket/o"] = 200, {}, json.dumps({"items": items})
    server.answers |= {
        f"/download/storage/v1/b/bucket/o/{name}": (200, {}, text) for name, text in objects.items()
    }


def test_a_buckets_folder_is_fetched_once_and_again_when_it_changes(server):
    fill_bucket(server, {"rows/": "", "rows/a.csv": "a", "rows/b/c.csv": "c", "rows-old/a.csv": "old"})
    for _ in range(2):
        assert contents(local_path("gs://bucket/rows/")) == {"a.csv": "a", "b/c.csv": "c"}
    assert sum(path.startswith("/download") for path in server.requests) == 2
    fill_bucket(server, {"rows/a.csv": "new"}, generation=2)
    assert local_path("gs://bucket/rows/a.csv").read_text() == "new"


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gs://bucket/missing", "no such object or folder"),
        ("gs://absent/rows", "no such bucket"),
        ("gs://private/rows", "may not read it"),
        ("gs://bucket/rows", "has no safe name"),
    ],
)
def test_a_bucket_that_cannot_be_read_is_bad_input(server, location, message):
    fill_bucket(server, {"rows/../../a.csv": "a"})
    server.answers["/storage/v1/b/private/o"] = 403, {}, "{}"
    with pytest.raises(BadInput, match=f"{location}: .*{message}"):
        local_path(location)
