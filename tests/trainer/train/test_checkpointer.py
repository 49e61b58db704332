"""When a run saves, on a simulated clock: its steps take ten seconds, and its pauses as long as is said."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from trainer.checkpoints import host_memory, staging
from trainer.distributed import interruption
from trainer.runs.billed_time import SAVING, TRAINING, phases_name
from trainer.runs.folder import RunFolder, start_name, write_json
from trainer.sizing.layout import Layout
from trainer.spec import Recipe
from trainer.train import checkpointer, clock

SIZE, UPLOAD_SECONDS = 50_000, 5


class Run:
    def __init__(self, folder, monkeypatch, hours, disk_seconds, has_room, **checkpoint):
        self.now, self.saved, self.has_room = 0.0, [], has_room
        on_disk = staging.StagingFolder._on_disk

        def slowly(owner, name):
            self.now += disk_seconds * (staging.PROBE_SHARE if name == "probe" else 1)
            return on_disk(owner, name)

        def upload(store, step, staged, *_):
            self.saved.append(self.now)
            staged.clear()
            return Mock(seconds=UPLOAD_SECONDS, is_alive=lambda: False)

        for module in checkpointer, clock, staging:
            monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: self.now, time=lambda: 0))
        monkeypatch.setattr(host_memory, "room", lambda: 2**60 if self.has_room else 0)
        monkeypatch.setattr(staging.StagingFolder, "_on_disk", slowly)
        monkeypatch.setattr(checkpointer, "CheckpointUpload", upload)
        self.state = SimpleNamespace(
            step=0,
            recipe=Recipe(model="m", data={"train": "rows.jsonl"}, checkpoint=checkpoint),
            plan=SimpleNamespace(layout=Layout("ddp", False, False, 1), footprint=None),
            order=SimpleNamespace(steps=round(hours * 360), steps_per_epoch=100),
            history=SimpleNamespace(latest={"seconds": 10}),
        )
        self.clock = clock.PhaseClock(RunFolder(folder, start=2))
        self.checkpointer = checkpointer.Checkpointer(
            self.state, Mock(cache=folder / "c"), {}, self.clock, folder
        )
        self.checkpointer.begin(SimpleNamespace(tensors=Mock(file_sizes=[SIZE]), save=self.write))
        self.clock.switch(TRAINING)
        while self.state.step < self.state.order.steps:
            self.now, self.state.step = self.now + 10, self.state.step + 1
            self.checkpointer.save_if_due()

    def write(self, staged, *_):
        with staged.create("weights", SIZE):
            self.now += 1

    @property
    def share(self):
        return self.clock.seconds[SAVING] / self.now


@pytest.fixture
def run(tmp_path, monkeypatch):
    return lambda *arguments, **keys: Run(tmp_path, monkeypatch, *arguments, **keys)


def test_with_room_in_memory_a_slow_disk_changes_nothing(run):
    found = run(1.05, 400, has_room=True)
    assert found.saved == pytest.approx([600 * n for n in range(1, 7)], abs=15)
    assert found.share < 0.002 and found.checkpointer.affords_last()


@pytest.mark.parametrize(("hours", "saves"), [(0.5, 0), (4, 1), (12, 3)])
def test_without_room_the_default_interval_stretches(run, hours, saves):
    found = run(hours, 400, has_room=False)
    assert len(found.saved) == saves and found.share <= 0.03
    assert not found.checkpointer.affords_last()


def test_a_start_that_was_lost_without_a_save_brings_the_next_ones_nearer(run, tmp_path):
    write_json(tmp_path / start_name(1), {})
    write_json(tmp_path / phases_name(1), {"starting": 0, "training": 3 * 3600, "evaluating": 0, "saving": 0})
    assert len(run(1, 400, has_room=False).saved) == 1


@pytest.mark.parametrize("interval", [{"every_minutes": 10}, {"every_steps": 60}], ids=str)
def test_a_users_own_interval_stands(run, interval):
    found = run(1.05, 100, has_room=False, **interval)
    assert len(found.saved) >= 6 and found.share > 0.1
    assert found.checkpointer.affords_last()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_notice_is_enough_only_while_memory_has_room(run, monkeypatch, has_room):
    found = run(0.2, 400, has_room=True)
    found.has_room = has_room
    monkeypatch.setattr(interruption, "seconds_left", lambda: 12)
    found.checkpointer.save_before_stopping()
    assert len(found.saved) == 1 + has_room
