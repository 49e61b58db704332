"""The log of answers survives a kill at any byte, and continues only the work that began it."""

import pytest

from trainer.datasets.answer_log import AnswerLog, LoggedAnswer
from trainer.errors import BadInput

INPUTS = {"another model": "a", "other data": "b"}
ANSWERS = [LoggedAnswer("two\nlines é", False), LoggedAnswer("", True)]


@pytest.fixture
def path(tmp_path):
    with AnswerLog.open(tmp_path / "log", INPUTS) as log:
        log.extend(ANSWERS)
    return tmp_path / "log"


def test_a_log_that_is_cut_at_any_byte_keeps_its_whole_lines(path):
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        with AnswerLog.open(path, INPUTS) as log:
            assert list(log) == ANSWERS[: max(0, whole[:size].count(b"\n") - 1)]
            log.extend(ANSWERS[log.count :])
        assert path.read_bytes() == whole


def test_other_inputs_and_other_files_are_refused_and_left_alone(path):
    whole = path.read_bytes()
    with (
        pytest.raises(BadInput, match="made with other data"),
        AnswerLog.open(path, INPUTS | {"other data": "c"}),
    ):
        pass
    assert path.read_bytes() == whole
    path.write_text("My notes")
    with pytest.raises(BadInput, match="is in the way"), AnswerLog.open(path, INPUTS):
        pass
    assert path.read_text() == "My notes"


def test_one_command_writes_at_a_time_and_leaves_no_empty_log(tmp_path):
    with AnswerLog.open(path := tmp_path / "log", INPUTS):
        with pytest.raises(BadInput, match="another command"), AnswerLog.open(path, INPUTS):
            pass
        assert path.exists()
    assert not path.exists()
