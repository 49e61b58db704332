"""Where a checkpoint waits for its upload, on hosts with more or less room."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from trainer.checkpoints import host_memory, staging, tensors
from trainer.checkpoints.staging import StagingFolder
from trainer.checkpoints.tensors import TrainedTensors

GIB = 2**30
V2 = {"memory.max": 50 * GIB, "memory.current": 45 * GIB, "memory.stat": f"anon 1\ninactive_file {20 * GIB}"}
V1 = {
    "memory.limit_in_bytes": 50 * GIB,
    "memory.usage_in_bytes": 45 * GIB,
    "memory.stat": f"active_file 0\ntotal_active_file {20 * GIB}",
}


@pytest.mark.parametrize(
    ("membership", "groups", "gib"),
    [
        ("0::/", {"": V2}, 15),
        ("0::/", {"": V2 | {"memory.max": "max"}}, 60),
        ("0::/", {"": V2 | {"memory.max": 1000 * GIB}}, 60),
        ("0::/", {"": V2 | {"memory.stat": f"file {20 * GIB}\nshmem {20 * GIB}"}}, -5),
        ("0::/pod/trainer", {"pod": V2, "pod/trainer": V2 | {"memory.max": "max"}}, 15),
        ("5:cpu:/other\n4:memory:/as/the/node/names/it", {"memory": V1}, 15),
        ("", {}, 60),
    ],
    ids=["v2", "no limit", "a larger limit", "shared memory", "a parent's limit", "v1", "no cgroup"],
)
def test_the_room_is_under_the_tightest_limit_less_a_fifth(tmp_path, monkeypatch, membership, groups, gib):
    (tmp_path / "cgroup").write_text(membership)
    for group, files in groups.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        for name, content in files.items():
            (tmp_path / group / name).write_text(f"{content}\n")
    monkeypatch.setattr(host_memory, "MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(host_memory, "CGROUPS", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(total=100 * GIB, available=80 * GIB))
    assert host_memory.room() == gib * GIB


def in_memory():
    """The bytes of this process's staged files."""
    opened = [Path("/proc/self/fd", name) for name in os.listdir("/proc/self/fd")]  # noqa: PTH208
    return sum(file.stat().st_size for file in opened if "memfd:staged" in os.path.realpath(file))


@pytest.mark.parametrize(
    ("options", "fitting"), [({}, 4), ({"writers": 2}, 3), ({"peak": 250}, 2), ({"peak": 450}, 0)], ids=str
)
def test_what_memory_has_no_room_for_goes_to_disk(tmp_path, monkeypatch, options, fitting):
    monkeypatch.setattr(host_memory, "room", lambda: 450 - in_memory())
    monkeypatch.setattr(host_memory, "held", lambda: 0)
    folder = StagingFolder(tmp_path / "checkpoint", **options)
    for number in range(5):
        with folder.create(f"staged-{number}", 100) as file:
            file.write(bytes([number]) * 100)
    assert [file.read_bytes() for file in sorted(folder.path.iterdir())] == [
        bytes([n]) * 100 for n in range(5)
    ]
    assert in_memory() == 100 * fitting
    folder.clear()
    assert in_memory() == 0 and not folder.path.exists()


def test_the_expected_pause_follows_the_room_that_there_is_now(tmp_path, monkeypatch):
    """Memory takes a second for each file of 100 bytes, and the disk 50 for each that it is given."""
    now, room, on_disk = [0], [1000], StagingFolder._on_disk

    def slowly(folder, name):
        now[0] += 1 if name == "probe" else 49
        return on_disk(folder, name)

    monkeypatch.setattr(staging, "time", SimpleNamespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(host_memory, "room", lambda: room[0])
    monkeypatch.setattr(StagingFolder, "_on_disk", slowly)
    folder = StagingFolder(tmp_path / "checkpoint")
    with folder.create("staged", 100):
        now[0] += 1
    folder.clear()
    assert folder.expected_seconds([100] * 4) == 4
    room[0] = 100
    assert folder.expected_seconds([100] * 51) == pytest.approx(1 + 50, rel=0.02)  # by a probe of one file
    assert not folder.path.exists()


def test_the_files_are_what_safetensors_reads(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "FILE_BYTES", 100)
    monkeypatch.setattr(tensors, "COPIED_AT_ONCE", 7)
    model = torch.nn.Sequential(torch.nn.Linear(5, 6), torch.nn.Linear(6, 3)).bfloat16()
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(5).bfloat16()).sum().backward()
    optimizer.step()
    trained, folder = (
        TrainedTensors(model, SimpleNamespace(optimizer=optimizer), "ddp"),
        StagingFolder(tmp_path),
    )
    trained.save(folder)
    assert len(list(tmp_path.iterdir())) == len(trained.file_sizes) == 6
    for kind in "weights", "exp_avg", "exp_avg_sq":
        found = load_file(tmp_path / f"{kind}-0.safetensors") | load_file(
            tmp_path / f"{kind}-0.1.safetensors"
        )
        expected = {
            f"{name}@0": optimizer.state[each].get(kind, each).detach().flatten().float()
            for name, each in model.named_parameters()
        }
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
    folder.clear()
