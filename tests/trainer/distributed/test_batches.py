import random
from itertools import product

import pytest

from trainer.distributed.batches import StepSchedule, split_packed, split_padded
from trainer.spec import Train


def test_each_epoch_takes_every_row_once_in_an_order_of_its_own():
    steps = list(StepSchedule(10, Train(epochs=2, global_batch_size=4)).after(0))
    assert [len(rows) for rows in steps] == [4, 4, 2, 4, 4, 2]
    first, second = ([row for rows in epoch for row in rows] for epoch in (steps[:3], steps[3:]))
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert steps != list(StepSchedule(10, Train(epochs=2, global_batch_size=4, seed=1)).after(0))


def test_a_resumed_run_takes_the_rows_that_are_left():
    order = StepSchedule(10, Train(max_steps=8, global_batch_size=4))
    for done in range(9):
        assert list(order.after(done)) == list(order.after(0))[done:]


@pytest.mark.parametrize(
    ("train", "steps"), [({"epochs": 1.1}, 55), ({"epochs": 1e-9}, 1), ({"epochs": 9, "max_steps": 3}, 3)]
)
def test_the_number_of_steps(train, steps):
    assert StepSchedule(50, Train(global_batch_size=1, **train)).steps == steps


def test_any_rows_are_taken_once_and_in_equal_micro_batches_to_any_ranks():
    draw = random.Random(0)
    for _ in range(300):
        lengths = [draw.randint(1, 50) for _ in range(draw.randint(1, 40))]
        ranks, tokens = draw.randint(1, 9), draw.randint(50, 300)
        by_rank = [
            list(split_padded(range(len(lengths)), lengths.__getitem__, tokens.__floordiv__, rank, ranks))
            for rank in range(ranks)
        ]
        batches = [batch for own in by_rank for batch in own]
        assert sorted(row for batch in batches if not batch.filler for row in batch.rows) == list(
            range(len(lengths))
        )
        assert len({tuple(len(batch.rows) for batch in own) for own in by_rank}) == 1
        assert sum(batch.filler for batch in batches) == -len(lengths) % ranks
        assert all(len(batch.rows) * max(lengths[row] for row in batch.rows) <= tokens for batch in batches)


@pytest.mark.parametrize("even", [False, True])
def test_packed_rows_are_taken_once_and_within_the_limits(even):
    draw = random.Random(0)
    for _ in range(300):
        lengths = [draw.randint(1, 90) for _ in range(draw.randint(1, 40))]
        ranks, tokens, most = draw.randint(1, 9), draw.randint(50, 300), draw.randint(1, 12)
        by_rank = [
            list(split_packed(range(len(lengths)), lengths.__getitem__, tokens, most, rank, ranks, even))
            for rank in range(ranks)
        ]
        batches = [batch for own in by_rank for batch in own]
        taken = sorted(row for batch in batches if not batch.filler for row in batch.rows)
        assert taken == list(range(len(lengths)))
        assert len({tuple(len(batch.rows) * even for batch in own) for own in by_rank}) == 1
        assert not any(all(batch.filler for batch in turn) for turn in zip(*by_rank, strict=True))
        for batch in batches:
            assert 1 <= len(batch.rows) <= most
            assert len(batch.rows) == 1 or sum(lengths[row] for row in batch.rows) <= tokens


def test_ranks_get_equal_tokens_in_few_rounds():
    lengths = [400, 100, 100, 90, 60, 50]
    by_rank = [list(split_packed(lengths, int, 500, 6, rank, 2, even=False)) for rank in range(2)]
    assert [[sum(batch.rows) for batch in own] for own in by_rank] == [[400], [400]]


@pytest.mark.parametrize("schedule", ["constant", "linear", "cosine"])
def test_no_step_has_a_learning_rate_of_zero(schedule):
    for steps, ratio in product((1, 2, 10, 100), (0, 0.03, 0.99)):
        order = StepSchedule(1, Train(max_steps=steps, warmup_ratio=ratio, schedule=schedule))
        shares = [order.rate_share(done) for done in range(steps)]
        assert min(shares) > 0 and max(shares) == 1


def test_after_the_warm_up_the_schedules_are_those_of_transformers():
    train = {"max_steps": 6, "warmup_ratio": 0.3}
    shares = {
        name: list(map(StepSchedule(1, Train(schedule=name, **train)).rate_share, range(6)))
        for name in ("linear", "cosine")
    }
    assert shares["linear"] == pytest.approx([1 / 3, 2 / 3, 1, 0.75, 0.5, 0.25])
    assert shares["cosine"][2:] == pytest.approx([1, 0.8536, 0.5, 0.1464], abs=1e-4)
