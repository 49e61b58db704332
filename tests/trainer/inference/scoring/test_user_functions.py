import sys

import pytest

from trainer.errors import BadInput
from trainer.inference.scoring.user_functions import load_rewards

REWARD = "def score(**_):\n    import marking\n    return marking.POINTS\n"


@pytest.fixture(autouse=True)
def own_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("marking", None)


def rewards(workspace, **points):
    for folder, value in points.items():
        workspace.write(f"{folder}/marking.py", f"POINTS = {value}")
    return [
        f"{workspace.write(f'{folder}/reward.py', f'import marking{chr(10)}{REWARD}')}:score"
        for folder in points
    ]


def test_reward_files_import_the_modules_beside_them(workspace):
    assert [score() for score in load_rewards(rewards(workspace, a=3, b=3))] == [3, 3]


def test_two_different_modules_of_one_name_are_refused(workspace):
    with pytest.raises(BadInput, match="another of your files has a different one"):
        load_rewards(rewards(workspace, a=3, b=4))


def test_a_module_that_a_loaded_library_would_hide_is_refused(workspace):
    workspace.write("json.py", "")
    with pytest.raises(BadInput, match=r"imports json\.py, but the trainer has loaded a library"):
        load_rewards([f"{workspace.write('reward.py', 'import json')}:score"])
