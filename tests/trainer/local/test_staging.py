import subprocess
import sys

import pytest

from trainer.local.staging import remove_abandoned, scratch_in

WRITER = """
import pathlib, sys
from trainer.local.staging import scratch_in
with scratch_in(pathlib.Path(sys.argv[1])) as scratch:
    (scratch / "half.safetensors").touch()
    print(flush=True)
    input()
"""


@pytest.mark.slow
def test_a_killed_commands_folder_is_removed_but_no_live_ones_nor_anyone_elses(tmp_path):
    (tmp_path / ".unfinished-novel").mkdir()
    (tmp_path / ".unfinished-novel/chapter.txt").touch()
    command, pipes = (
        [sys.executable, "-c", WRITER, tmp_path],
        dict.fromkeys(("stdin", "stdout"), subprocess.PIPE),
    )
    with subprocess.Popen(command, **pipes) as writer:
        writer.stdout.readline()
        remove_abandoned(tmp_path)
        writer.kill()
    assert len(list(tmp_path.rglob("half.safetensors"))) == 1
    with scratch_in(tmp_path) as own:
        remove_abandoned(tmp_path)
        assert own.is_dir()
    assert sorted(path.name for path in tmp_path.rglob("*")) == [".unfinished-novel", "chapter.txt"]
