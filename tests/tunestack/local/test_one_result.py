"""Every workload kind gives the losses of one process."""

import json

import pytest

from tests.fixtures.workspace import KINDS, Folder, read_lines

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def train(tmp_path_factory, quick_model):
    from tests.fixtures.training import chats, write_rows

    workspace = Folder.create(tmp_path_factory.mktemp("kinds"))
    write_rows(workspace.root / "data/rows.jsonl", chats(9))  # The last batch has one row, for two ranks.
    settings = {"global_batch_size": 4, "epochs": 2, "learning_rate": 0.01, "precision": "fp32"}

    def run(name, compute):
        workspace.experiment(model=str(quick_model), train=settings, compute=compute)
        workspace.tunestack("run", "x", "--output", name)
        described = json.loads((workspace.root / name / "run.json").read_text())
        return described, read_lines(workspace.root / name / "metrics.jsonl")

    return run


@pytest.fixture(scope="module")
def alone(train):
    return train("alone", {"kind": "job"})[1]


@pytest.mark.parametrize(
    ("kind", "sharding"),
    [("job", "ddp"), ("jobset", "zero2"), ("open-mpi", "ddp"), ("intel-mpi", "zero3"), ("trainjob", "ddp")],
)
def test_two_nodes_give_the_losses_of_one_process(train, alone, kind, sharding):
    described, metrics = train(kind, KINDS[kind] | {"nodes": 2, "sharding": sharding})
    assert (described["world_size"], described["sharding"]) == (2, sharding)
    assert [line["step"] for line in metrics] == [1, 2, 3, 4, 5, 6]
    assert [line["tokens"] for line in metrics] == [line["tokens"] for line in alone]
    assert [line["loss"] for line in metrics] == pytest.approx([line["loss"] for line in alone], abs=1e-3)
