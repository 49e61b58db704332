"""The gate's decision on a pin, and the record from which it is made."""

import json

import pytest

from stacks.config.promotion import GateDecision, Promotion, promotion_path
from stacks.workspace import Workspace
from tests.fixtures.pins import compared, pin, promoted
from trainer.errors import BadInput
from trainer.runs.replicas import served_digests, served_name

OLD, REFUSED, NEW = (promoted(f"x/{digit}") for digit in "123")


def decide(served, follows=None, accept=None, **outcomes):
    models = {"old": OLD, "refused": REFUSED}
    comparisons = {models[name].pin: compared(outcome) for name, outcome in outcomes.items()}
    promotion = Promotion(follows=follows and follows.pin, comparisons=comparisons, model=NEW)
    decision = GateDecision.of(promotion, accept and accept.pin, [each.digest for each in served])
    return decision.kind, decision.refusal(NEW.pin)


@pytest.mark.parametrize("outcome", ["better", "no clear change", "same weights"])
def test_a_candidate_that_is_no_worse_deploys(outcome):
    assert decide([OLD], OLD, old=outcome) == ("candidate", None)


@pytest.mark.parametrize("outcome", ["worse", "can't be compared"])
@pytest.mark.parametrize("served", [[], [OLD]], ids=["pinned", "serving"])
def test_any_other_is_refused_until_the_file_accepts_that_very_one(outcome, served):
    for accept in None, REFUSED:
        refusal = decide(served, OLD, accept, old=outcome)[1]
        assert outcome in refusal and OLD.pin in refusal and f"`accept: {NEW.pin}`" in refusal
    assert decide(served, OLD, NEW, old=outcome) == ("candidate", None)


def test_a_first_model_and_a_revert_need_no_comparison():
    assert decide([]) == ("first", None)
    assert decide([NEW, OLD], OLD, old="worse") == ("revert", None)


def test_a_refused_pin_is_no_stepping_stone():
    assert "is worse than" in decide([OLD], REFUSED, refused="better", old="worse")[1]
    assert "promote it again" in decide([OLD], REFUSED, refused="better")[1]


def test_a_first_model_of_another_branch_must_be_compared_with_the_one_that_serves():
    assert "can't be compared" in decide([OLD])[1]


def test_the_model_that_served_last_is_found_by_time_and_not_by_name():
    names = [served_name(*each) for each in (("aa", 999), ("bb", 1000), ("cc", 1001), ("aa", 1002))]
    assert served_digests([*sorted(names), "replicas/x.json"]) == ["bb", "cc", "aa"]


def edit_scores(file):
    record = json.loads(file.read_text())
    record["model"]["scores"] = {"exact_match": 1}
    file.write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda file: file.unlink(), "can't be read"),
        (lambda file: file.write_text(f"<<<<<<< HEAD\n{file.read_text()}"), "is damaged"),
        (lambda file: file.write_text("[" * 2**21), "is damaged"),
        (edit_scores, "has been edited"),
    ],
)
def test_a_pin_without_its_record_is_refused_at_its_line(workspace, damage, cause):
    pin(workspace.root, NEW, pool="l4")
    damage(workspace.root / promotion_path("dev", "router", NEW.pin))
    with pytest.raises(BadInput, match=rf"dev.yaml:\d+: serve.router.model: its record .* {cause}"):
        Workspace.load(workspace.root)


def test_a_record_that_git_has_given_other_line_ends_is_the_same(workspace):
    pin(workspace.root, NEW, pool="l4")
    file = workspace.root / promotion_path("dev", "router", NEW.pin)
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert Promotion.read(workspace.root, "dev", "router", NEW.pin).model == NEW


def test_the_digest_of_a_released_record_never_changes():
    assert promoted().pin == "x/1a@7b05fb8c8d07"
