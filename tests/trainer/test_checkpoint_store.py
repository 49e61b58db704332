import pytest

from trainer.checkpoints.store import MARKER, Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "checkpoints")


@pytest.fixture
def save(store, tmp_path):
    def save(step, finish=True):
        source = tmp_path / f"local-{step}"
        source.mkdir()
        (source / "weights").write_text(f"weights of step {step}")
        files = store.add_files(step, source)
        if finish:
            store.complete(step, files, keep=2)

    return save


@pytest.mark.parametrize(
    ("file", "content"),
    [
        (MARKER, None),
        (MARKER, ""),
        (MARKER, '{"step": 10, "fi'),
        (MARKER, "[]"),
        ("weights", None),
        ("weights", "weights of"),
        ("weights", "weights of step 11"),
    ],
)
def test_a_damaged_checkpoint_is_passed_over(store, save, capsys, file, content):
    save(9)
    save(10)
    assert store.newest() == 10
    (store.folder(10) / file).unlink()
    if content is not None:
        (store.folder(10) / file).write_text(content)
    assert store.newest() == 9
    assert "passing over checkpoint step-10" in capsys.readouterr().err


def test_old_checkpoints_go_only_once_the_new_one_is_complete(store, save):
    save(1)
    save(2)
    save(3, finish=False)
    save(9, finish=False)
    assert store.steps() == [9, 3, 2, 1]
    save(4)
    assert store.steps() == [4, 2]
