import random

import pytest

from trainer.batches import RowOrder, deal
from trainer.recipe import Train


def test_each_epoch_takes_every_row_once_in_an_order_of_its_own():
    steps = list(RowOrder(10, Train(epochs=2, global_batch_size=4)).after(0))
    assert [len(rows) for rows in steps] == [4, 4, 2, 4, 4, 2]
    first, second = ([row for rows in epoch for row in rows] for epoch in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert steps != list(RowOrder(10, Train(epochs=2, global_batch_size=4, seed=1)).after(0))


def test_a_resumed_run_takes_the_rows_that_are_left():
    order = RowOrder(10, Train(max_steps=8, global_batch_size=4))
    for done in range(9):
        assert list(order.after(done)) == list(order.after(0))[done:]


@pytest.mark.parametrize(
    ("train", "steps"), [({"epochs": 1.1}, 55), ({"epochs": 1e-9}, 1), ({"epochs": 9, "max_steps": 3}, 3)]
)
def test_the_number_of_steps(train, steps):
    assert RowOrder(50, Train(global_batch_size=1, **train)).steps == steps


def test_any_rows_are_dealt_once_and_in_equal_hands_to_any_ranks():
    draw = random.Random(0)
    for _ in range(300):
        lengths = [draw.randint(1, 50) for _ in range(draw.randint(1, 40))]
        ranks, tokens = draw.randint(1, 9), draw.randint(50, 300)
        seats = [
            list(deal(range(len(lengths)), lengths.__getitem__, tokens.__floordiv__, rank, ranks))
            for rank in range(ranks)
        ]
        hands = [hand for seat in seats for hand in seat]
        assert sorted(row for hand in hands if not hand.filler for row in hand.rows) == list(
            range(len(lengths))
        )
        assert len({tuple(len(hand.rows) for hand in seat) for seat in seats}) == 1
        assert sum(hand.filler for hand in hands) == -len(lengths) % ranks
        assert all(len(hand.rows) * max(lengths[row] for row in hand.rows) <= tokens for hand in hands)
