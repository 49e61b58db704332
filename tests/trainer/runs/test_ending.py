"""Endings are stored in the bytes that every release has written, and that Terraform looks for."""

import pytest

from trainer.runs.ending import Ending, EndingNote

TEXT = '{"attempt": 2, "reason": "time", "message": "used up"}'


@pytest.mark.parametrize(
    ("note", "data"),
    [
        (EndingNote(), {}),
        (EndingNote(over=2, stopped=2), {"x-1": "2", "x-1.stopped": "2"}),
        (
            EndingNote(2, failed=2, by_supervisor=Ending(2, "time", "used up")),
            {"x-1": "2", "x-1.failed": "2", "x-1.ended": TEXT},
        ),
    ],
)
def test_a_note_and_its_keys(note, data):
    assert note.data("x-1") == data
    assert EndingNote.read(data | {"y-1": "7"}, "x-1") == note


@pytest.mark.parametrize(
    ("content", "ending"),
    [
        (None, None),
        ({}, None),
        ({"attempt": 1}, Ending(1, "failed", None)),
        ({"attempt": "1", "reason": ["time"], "message": 3}, Ending(0, "failed", "3")),
    ],
)
def test_a_file_that_someone_else_wrote_is_read_as_far_as_it_goes(content, ending):
    assert Ending.parse(content) == ending
