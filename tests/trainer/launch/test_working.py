import threading
from pathlib import Path

from trainer import variables
from trainer.launch import working


def test_only_what_the_run_wrote_is_kept_and_it_is_copied_while_it_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(variables.OUTPUT, str(tmp_path / "out"))
    monkeypatch.setenv(variables.SCRATCH, str(tmp_path / "scratch"))

    def write(*names):
        for name in names:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).write_text(name)

    def kept():
        return sorted(file.read_text() for file in Path("out/working").rglob("*") if file.is_file())

    write("of-the-image.txt")
    working.note_what_is_there()
    directory = working.WorkingDirectory.of_node(0, 1)
    write("step-1/weights", "notes.txt", ".netrc", ".cache/model")
    done, answers = threading.Event(), iter([False, True])
    monkeypatch.setattr(done, "wait", lambda _: next(answers))
    directory.keep_until(done)
    assert kept() == ["notes.txt", "step-1/weights"]
    Path("step-1/weights").unlink()
    write("step-2/weights")
    directory.keep()
    assert kept() == ["notes.txt", "step-2/weights"]

    Path("notes.txt").unlink()  # The next pod begins without it.
    working.note_what_is_there()
    directory.keep()
    assert kept() == ["notes.txt", "step-2/weights"]
