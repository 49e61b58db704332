"""Each name that the run folder writes is one that it can read again."""

from trainer.runs import folder as run_folder


def test_a_runs_id_is_found_in_any_path_of_its_folder():
    assert run_folder.run_of(f"{run_folder.run_path('x/1')}/{run_folder.FIRST_START}") == "x/1"


def test_start_records_are_found_by_number(tmp_path):
    folder = run_folder.RunFolder(tmp_path)
    for number in 10, 1:
        folder.write(run_folder.start_name(number), {})
    assert list(folder.starts()) == [1, 10] and run_folder.is_run_folder(tmp_path)
    assert folder.starts()[1] == tmp_path / run_folder.FIRST_START


def test_only_a_checkpoint_with_a_marker_is_complete(tmp_path):
    folder = run_folder.RunFolder(tmp_path)
    for step, name in (2, run_folder.MARKER), (3, "state.json"), ("x", run_folder.MARKER):
        folder.write(f"{run_folder.checkpoint_name(step)}/{name}", {})
    assert run_folder.complete_steps(folder.markers()) == [2]


def test_a_logs_name_gives_its_time_and_node():
    began, node = run_folder.log_origin(f"{run_folder.LOGS}/{run_folder.log_stem(2, 13)}.000.log")
    assert (len(began), node) == (len("20260101T000000Z"), 13)
    assert run_folder.log_origin("logs/a-scripts-own.log") == ("", 0)
