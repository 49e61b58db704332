import itertools
import random

import pytest

from trainer.runs.noise import difference, sign_flip_p_value


@pytest.mark.parametrize(
    ("better", "worse", "p_value"),
    [
        (0, 0, 1),
        (3, 3, 1),
        (5, 0, 1 / 16),
        (6, 0, 1 / 32),
        (1, 9, 22 / 1024),
        (1000, 1000, 1),
        (1044, 956, 0.049),
    ],
)
def test_scores_of_right_or_wrong_get_mcnemars_test(better, worse, p_value):
    found = difference([(0, 1)] * better + [(1, 0)] * worse + [(1, 1), (0, 0), (None, 1)])
    assert (found.rows, found.better, found.worse) == (better + worse + 2, better, worse)
    assert found.p_value == pytest.approx(p_value, rel=0.01) and found.within_noise == (p_value >= 0.05)


@pytest.mark.parametrize(("count", "tolerance"), [(8, 1e-9), (16, 0.02)])
def test_other_scores_get_the_share_of_sign_changes_that_differ_as_much(count, tolerance):
    draw = random.Random(0)
    values = [draw.randint(1, 40) * draw.choice([1, 1, 1, -1]) for _ in range(count)]
    totals = list(map(sum, itertools.product(*((value, -value) for value in values))))
    share = sum(abs(total) >= abs(sum(values)) for total in totals) / len(totals)
    assert sign_flip_p_value([value / 10 for value in values]) == pytest.approx(share, abs=tolerance)
