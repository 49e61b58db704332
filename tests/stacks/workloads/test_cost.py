import os
import random
import re
import subprocess
import sys

import pytest

from stacks.workspace import Workspace
from tests.fixtures.workspace import DEV, ROOT
from trainer.errors import BadInput
from tunestack.plan.forecast import words
from tunestack.plan.forecast.run import ceilings_in

UNPRICED = {"t4": {"capacity": "spot"}}


def limited(workspace, limit, pool="l4", price=None, **keys):
    pools = DEV["pools"] | {pool: DEV["pools"][pool] | {"usd_per_hour": price} | UNPRICED.get(pool, {})}
    workspace.write("environments/dev.yaml", DEV | {"max_run_usd": limit, "pools": pools})
    workspace.experiment(environments=["dev"], compute={"pool": pool, "max_hours": 10}, **keys)
    try:
        Workspace.load(workspace.root)
    except BadInput as error:
        return str(error)


def test_the_limit_counts_the_whole_sweep_at_the_users_price(workspace):
    sweep = {"train.seed": [1, 2, 3]}
    assert limited(workspace, 66, price=2, sweep=sweep) is None
    refusal = limited(workspace, 65, price=2, sweep=sweep)
    assert (
        "experiments/x.yaml:" in refusal and "3 runs x (10 h + 0.833 h to start and wait) x $2.00" in refusal
    )
    assert "raise the limit to 66" in refusal


@pytest.mark.parametrize("seed", range(8))
def test_the_limit_is_the_reviews_at_most_and_the_proposed_hours_keep_to_it(workspace, seed):
    def at_most(hours, limit):
        pool = {"gpu": "h100", "gpus_per_node": 8, "max_nodes": 4}
        workspace.write("environments/dev.yaml", DEV | {"max_run_usd": limit, "pools": {"p": pool}})
        workspace.experiment(environments=["dev"], compute={"nodes": nodes, "max_hours": hours}, sweep=sweep)
        forecasts = ceilings_in(workspace.target(), Workspace.load(workspace.root).runs("dev"))
        return float(words.total_ceiling(forecasts.values()).strip("$").replace(",", ""))

    rng = random.Random(seed)
    nodes, hours = rng.randint(1, 4), rng.choice([0.13, 1, 7.5, 24])
    sweep = {"train.seed": list(range(rng.randint(2, 8)))}
    ceiling = at_most(hours, None)
    assert at_most(hours, ceiling) == ceiling
    with pytest.raises(BadInput, match=re.escape(f"lets it cost ${ceiling:,.2f}")) as refusal:
        at_most(hours, ceiling - 0.01)
    proposed = float(re.search(r"lower it to ([\d.]+)", str(refusal.value))[1])
    assert at_most(proposed, ceiling - 0.01) < ceiling and proposed == pytest.approx(hours - 0.01)


def test_an_unknown_price_is_refused_only_under_a_limit(workspace):
    assert "pools.t4.usd_per_hour" in limited(workspace, 500, "t4")
    assert limited(workspace, None, "t4") is None
    assert limited(workspace, 500, "t4", price=0) is None


def test_a_script_is_held_to_the_limit_too(workspace):
    workspace.write("program.py", "pass")
    assert "max_run_usd" in limited(workspace, 5, script="program.py")


def test_a_run_above_the_limit_can_still_be_found_and_so_stopped(workspace):
    assert limited(workspace, 1)
    assert Workspace(workspace.root).runs("dev") and workspace.load(env="dev")


@pytest.mark.slow
def test_the_limit_stops_up_and_the_app(workspace):
    limited(workspace, 1)
    assert "max_run_usd" in workspace.tunestack("up", "--env", "dev", "--yes", code=2).stderr
    variables = os.environ | {"CDKTF_OUTDIR": "out"}
    app = subprocess.run(
        [sys.executable, ROOT / "main.py"], cwd=workspace.root, env=variables, capture_output=True, text=True
    )
    assert app.returncode == 2 and "max_run_usd" in app.stderr and not (workspace.root / "out").exists()
