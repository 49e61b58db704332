import pytest

from trainer.runs.progress_line import format_line, parse_last

METRICS = {"step": 7, "loss": 1.25, "learning_rate": 2e-4}


def test_the_line_keeps_the_text_that_released_images_print():
    assert (
        format_line(METRICS, 90, 1234.4, 61)
        == "step 7/90  loss 1.2500  lr 2.00e-04  1,234 tokens/s  0:01:01 left"
    )


@pytest.mark.parametrize("seconds_left", [0, 3661, 86400, 3 * 86400 + 59])
@pytest.mark.parametrize("metrics", [METRICS, METRICS | {"loss": -0.5, "reward": 0.75}])
def test_the_last_line_of_a_log_is_parsed_as_it_was_written(metrics, seconds_left):
    lines = (
        format_line(METRICS | {"step": 6}, 90, 1, 5),
        format_line(metrics, 90, 1e6, seconds_left),
        "saving",
    )
    assert parse_last("\n".join(lines).encode()) == (7, 90, metrics["loss"], seconds_left)


def test_other_lines_are_no_progress():
    assert parse_last(b"loading\nstep 7/90  eval loss 1.2500\n") is None
