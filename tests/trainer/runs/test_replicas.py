"""A replica's record of its time."""

from calendar import timegm

from trainer.runs.replicas import ReplicaRecord


def test_each_stretch_counts_in_its_own_month_at_its_own_price():
    new_year = timegm((2027, 1, 1, 0, 0, 0))
    record = ReplicaRecord("router", "x/1@a", new_year - 3600)
    for hours, price in (2, 1.5), (1, 99), (3, 4), (4, None):  # The clock is set back once.
        record.count(new_year + hours * 3600, price)
    assert record.months == {
        "2026-12": {"seconds": 3600, "usd": 1.5},
        "2027-01": {"seconds": 4 * 3600, "usd": 7, "unpriced_seconds": 3600},
    }
