import pytest

from tests.fixtures.rows import Bench


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNESTACK_SCRATCH", str(tmp_path / "scratch"))
    return Bench(tmp_path)
