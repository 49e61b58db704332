import pytest

from tests.fixtures.workspace import DEV
from tunestack.plan.forecast import words


def test_a_pool_that_falls_back_shows_both_prices_and_its_ceiling_takes_the_dearer(workspace, forecast):
    def on(capacity):
        workspace.write(
            "environments/dev.yaml", DEV | {"pools": {"l4": DEV["pools"]["l4"] | {"capacity": capacity}}}
        )
        return forecast(words=9)

    spot, demand, either = on("spot"), on("on-demand"), on(["spot", "on-demand"])
    assert either.ceiling_usd == demand.ceiling_usd > spot.ceiling_usd
    assert either.expected_usd == (spot.expected_usd[0], demand.expected_usd[1])
    assert either.as_json()["spot_usd_per_hour"] == pytest.approx(1.1248)
    assert dict(words.details(either))["Cost"].endswith("at $2.00; on Spot, $1.12)")
    assert words.hardware(either.workload) == "2 l4, spot or on-demand"
    assert words.both_prices(either) and not words.both_prices(spot)
