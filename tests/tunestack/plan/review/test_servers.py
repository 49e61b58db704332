"""The review of servers, from plans that the real Terraform and providers make."""

from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from stacks.config.promotion import GateDecision
from stacks.lifecycle.gate import Admission
from stacks.workloads.serving.server import servers_of
from tests.fixtures.pins import LLAMA_8B, compared, pin, promoted
from tests.fixtures.plans import state_after
from tests.fixtures.workspace import DEV, Folder
from tunestack.deploy.runs import interrupted
from tunestack.plan.review.markdown import Review
from tunestack.terraform import synthesized

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("deploy_tools")]

POOLS = {
    "l4": {"gpu": "l4", "max_nodes": 8, "usd_per_hour": 1},
    "one": {"gpu": "l4", "usd_per_hour": 2},
}
HOSTILE = "json_fields.a|b` @octocat <img src=x>"
OLD = promoted("x/1", LLAMA_8B)
FORGETS = {"arc_easy": {"before": 0.6, "after": 0.4, "finding": "worse"}}
NEW = promoted("x/2", LLAMA_8B, scores={HOSTILE: 0.8}, scored_rows=100, benchmarks=FORGETS, verdict="better")


@pytest.fixture(scope="module")
def review(tmp_path_factory, deploy_tools):
    """Of a pull request that does something else to each of several servers."""
    folder = Folder.create(tmp_path_factory.mktemp("served"))

    def planned():
        with synthesized(folder.root, folder.target(), "offline") as stacks:
            stack = stacks["workloads"]
            if state:
                (stack.folder / "offline.tfstate").write_text(state)
            plan = stack.plan("-refresh=false", lookups=[])
            return plan, state or state_after(stack, plan)

    def start_anew():
        folder.write("environments/dev.yaml", DEV | {"pools": POOLS, "operators": [], "secrets": []})
        pin(folder.root, OLD, "untouched", pool="l4")

    start_anew()
    for name, pool in {
        "better": "l4",
        "worse": "l4",
        "scaled": "l4",
        "gone": "l4",
        "accepted": "one",
    }.items():
        pin(folder.root, OLD, name, pool=pool)
    state = None
    _, state = planned()

    start_anew()
    worse = compared("worse", better=2, worse=22)
    pin(folder.root, NEW, "better", pool="l4", follows=OLD, comparison=compared("better", 33, 3, HOSTILE))
    pin(folder.root, NEW, "worse", pool="l4", follows=OLD, comparison=worse)
    pin(folder.root, NEW, "accepted", pool="one", follows=OLD, comparison=worse, accept=NEW.pin)
    pin(folder.root, OLD, "scaled", pool="l4", replicas=3)
    pin(folder.root, OLD, "first", pool="l4")
    found = {
        each.name: Admission(
            each, GateDecision.of(each.promotion, each.settings.accept, [OLD.digest] * (each.name != "first"))
        )
        for each in servers_of(folder.target(), folder.root)
    }
    return Review(folder.target(), {"workloads": planned()[0]}, {}, {}, (), found)


def part(review, name):
    return review.markdown().split(f"#### `{name}`")[1].split("###")[0]


def test_a_candidate_is_shown_with_its_scores_its_worse_rows_and_what_it_forgot(review):
    text = part(review, "better")
    assert f"It is **better** than `{OLD.pin}`." in text
    assert "| 0.500 (0.400 to 0.600) | 0.800 (0.700 to 0.900) | 33 | 3 | better, p = 0.002 |" in text
    assert "Both answered 100 prompts that neither was trained on, and **3 got worse**" in text
    assert "`arc_easy` went from 0.600 to 0.400 in training (**worse**)" in text
    assert "the rollout drops no request" in text


def test_only_the_worse_one_that_the_file_does_not_accept_stops_the_deploy(review):
    assert [problem.key for problem in review.refused_pins] == ["serve.worse.model"]
    assert "**So the deploy is refused.**" in part(review, "worse")
    assert "**The file accepts it.**" in part(review, "accepted")


def test_it_says_beforehand_what_pauses_what_stops_and_what_a_month_costs(review):
    text = review.markdown()
    assert "**It will pause**" in part(review, "accepted") and text.count("will pause") == 1
    assert "**`gone` stops answering.**" in text and "**Destroyed**: the server `gone`" in text
    assert "The servers cost up to **$6,570.00 a month**, from $5,110.00" in text
    assert "fits: 18.0 of 20." in text and "`replicas`: `1` → `3`." in part(review, "scaled")
    assert "**first model**" in part(review, "first") and "`untouched`" not in text


def test_a_server_whose_nodes_are_replaced_is_interrupted(review):
    nodes = {"name": "l4", "node_config": [{}], "node_locations": ["a"]}
    change = next(each for each in review.plans["workloads"].changes if each.action == "delete")
    change = replace(change, type="google_container_node_pool", before=nodes)
    plans = {"cluster": replace(review.plans["workloads"], resources=[change])} | review.plans
    stopped = interrupted(plans, {})
    assert stopped == dict.fromkeys(["better", "scaled", "untouched", "worse"], "the nodes of l4 go")
    assert "drops no request" not in replace(review, interrupted=stopped).markdown()


def test_a_scores_name_stays_text(review):
    page = MarkdownIt("gfm-like", {"linkify": False}).render(review.markdown())
    assert "<img" not in page and page.count("a|b` @octocat &lt;img src=x&gt;</code>") == 4
