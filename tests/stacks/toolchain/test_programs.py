import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stacks.toolchain.programs import Tool


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """The specs of each download. Real downloads are what every test that starts a program relies on."""
    done = []

    def install(tool, prefix):
        (prefix / "bin").mkdir(parents=True)
        time.sleep(0.1)
        done.append(tool.specs)

    monkeypatch.setenv("TUNESTACK_TOOLS", str(tmp_path))
    monkeypatch.setattr(Tool, "_install", install)
    return done


def test_many_first_uses_at_once_install_once(installs, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        prefixes = set(pool.map(Tool.prefix, [Tool("x", ("x=1",))] * 4))
    assert (prefixes, installs) == ({tmp_path / "x"}, [("x=1",)])


def test_half_an_install_is_done_again(installs, tmp_path):
    (tmp_path / "x/bin").mkdir(parents=True)
    (tmp_path / "x/bin/torn").touch()
    assert not Tool("x", ("x=1",)).program("torn").exists()
    assert installs == [("x=1",)]


def test_a_new_pin_replaces_the_old(installs):
    for version in (1, 1, 2):
        Tool("x", (f"x={version}",)).prefix()
    assert installs == [("x=1",), ("x=2",)]
