"""A fingerprint follows the content, and takes little reading."""

import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from trainer.runs import fingerprints, schema
from trainer.runs.folder import write_json

TENSORS = {f"layers.{n}.weight": np.random.default_rng(n).random((256, 256), np.float32) for n in range(4)}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """Counts as too large to be read whole."""
    monkeypatch.setattr(fingerprints, "WHOLE_MODEL_BYTES", 0)
    save_file(TENSORS, tmp_path / "model.safetensors")
    return tmp_path


def test_an_update_to_any_one_tensor_shows_in_a_small_share_of_the_bytes(model, monkeypatch):
    read, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, size, at: read.append(size) or pread(file, size, at))
    seen = {fingerprints.of_model(model)}
    assert sum(read) < (model / "model.safetensors").stat().st_size / 20
    for name, tensor in TENSORS.items():
        save_file(TENSORS | {name: tensor + np.float32(1e-3)}, model / "model.safetensors")
        seen.add(fingerprints.of_model(model))
    assert len(seen) == 1 + len(TENSORS)


def test_the_same_weights_in_other_shards_and_another_place_are_the_same(model):
    (other := model / "other").mkdir()
    for name, tensor in TENSORS.items():
        save_file({name: tensor}, other / f"{name}.safetensors", {"note": "saved again"})
    shards = {name: f"{name}.safetensors" for name in TENSORS}
    write_json(other / "model.safetensors.index.json", {"weight_map": shards})
    assert fingerprints.of_model(other) == fingerprints.of_model(model)
    (other / "layers.2.weight.safetensors").write_text("cut off")
    assert fingerprints.of_model(other) != fingerprints.of_model(model)


def test_data_counts_by_content_and_names_but_not_by_place_or_hidden_files(tmp_path):
    (first := tmp_path / "first").mkdir()
    (first / "train.csv").write_text("question,answer\n1+1,2\n")
    copy, recorded = shutil.copytree(first, tmp_path / "copy"), fingerprints.of_data(first)
    (copy / ".DS_Store").touch()
    assert fingerprints.of_data(copy) == recorded
    (copy / "train.csv").rename(copy / "test.csv")
    (first / "train.csv").write_text("question,answer\n1+1,3\n")
    assert len({recorded, fingerprints.of_data(first), fingerprints.of_data(copy)}) == 3


def test_the_rules_that_stored_runs_rely_on_stay_as_they_are(model):
    save_file({"w": np.arange(2**16, dtype=np.int32)}, model / "model.safetensors")
    (model / "rows.txt").write_text("one row")
    assert [fingerprints.of_model(model), fingerprints.of_data(model / "rows.txt")] == [
        "9b5509e386e9001a3aad302847527517",
        "b58b1b27ccb24d44cee2865f4aba7d6a",
    ]


@pytest.mark.parametrize(
    ("result", "said"),
    [
        ({"steps": 3, "loss": 1, "scores": {"f1": {"before": None, "after": 0.5}}, "own": [1]}, None),
        ({"best": 3}, "best is 3, and should be an object"),
        ({"steps": True}, "steps is true, and should be a whole number"),
        ({"scores": {"f1": {"after": "0.5"}}}, 'scores.f1.after is "0.5", and should be a number'),
        ({"samples": [{}, None]}, "samples.1 is null, and should be an object"),
    ],
)
def test_a_value_of_another_type_is_named_by_its_key(result, said):
    assert schema.misfit(result, schema.RESULT) == said
