"""Reviews of plans that the real Terraform and providers make, with no credentials and no network."""

import json
import re
from dataclasses import replace

import pytest
from markdown_it import MarkdownIt

from stacks.workspace import Workspace
from tests.fixtures.configs import LLAMA_1B
from tests.fixtures.plans import state_after
from tests.fixtures.workspace import Folder
from tunestack.commands.workspace import ci
from tunestack.deploy.runs import interrupted
from tunestack.deploy.up import plan_all
from tunestack.plan.forecast.run import forecasts_in
from tunestack.plan.review.markdown import Review
from tunestack.terraform import Plan, synthesized

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("deploy_tools")]

HOSTILE = "`` | @octocat #1 <img src=x> ${var.x} %{if}\n\n## [pay](https://example.com) </details> <!-- `"
ENVIRONMENT = {
    "project": "acme-ml",
    "region": "us-central1",
    "state_bucket": "acme-state",
    "github": {"repository_id": 42, "project_number": 123456789012},
    "operators": [],
    "image": "example.com/trainer:1",
    "pools": {"l4": {"gpu": "l4", "usd_per_hour": 1}, "a100": {"gpu": "a100-40gb", "usd_per_hour": 4}},
}


def deploy(folder, name, pool="l4", hours=10, kind=None, **keys):
    compute = {"pool": pool, "max_hours": hours, "kind": kind}
    folder.experiment(name, model="model", environments=["dev"], compute=compute, **keys)


def review_of(folder, plans, active=()):
    target = folder.target()
    forecasts = forecasts_in(target, Workspace.load(folder.root).runs("dev"), offline=True)
    states = {run.replace("/", "-"): "active" for run in active}
    return Review(target, plans, interrupted(plans, states), forecasts)


@pytest.fixture(scope="module")
def reviews(tmp_path_factory, deploy_tools):
    """Of a new environment, and of one pull request against it."""
    folder = Folder.create(tmp_path_factory.mktemp("reviewed"))
    folder.write("environments/dev.yaml", ENVIRONMENT)
    folder.write("model/config.json", json.dumps(LLAMA_1B))
    for name in ("edited", "longer", "removed", "restated"):
        deploy(folder, name)
    deploy(folder, "bystander", "a100")
    with synthesized(folder.root, folder.target(), "offline") as stacks:
        del stacks["operators"]  # of which there are none
        new = review_of(folder, plan_all(stacks, new=True))
        states = {part: state_after(stacks[part], new.plans[part]) for part in ("cluster", "workloads")}
        # Given a state, the provider adds the empty values that it would have read back.
        (stacks["cluster"].folder / "offline.tfstate").write_text(states["cluster"])
        states["cluster"] = state_after(
            stacks["cluster"], stacks["cluster"].plan("-refresh=false", lookups=[])
        )
    ids = {run.partition("/")[0]: run for run in new.forecasts}

    pools = ENVIRONMENT["pools"] | {"a100": ENVIRONMENT["pools"]["a100"] | {"capacity": "spot"}}
    folder.write("environments/dev.yaml", ENVIRONMENT | {"pools": pools})
    deploy(folder, "edited", train={"learning_rate": 1e-4})
    deploy(folder, "longer", hours=20, env_vars={"NOTE": HOSTILE})
    deploy(folder, "slip", train={"epochs": 250})
    deploy(folder, "restated", kind="job")  # which it was already
    deploy(folder, "large", method="full", train={"precision": "fp32"}, sweep={"train.max_length": [200_000]})
    (folder.root / "experiments/removed.yaml").unlink()
    with synthesized(folder.root, folder.target(), "offline") as stacks:
        for part, state in states.items():
            (stacks[part].folder / "offline.tfstate").write_text(state)
        plans = {part: stacks[part].plan("-refresh=false", lookups=[]) for part in states}
    return (
        new,
        review_of(folder, plans, active=[ids["bystander"], ids["removed"], ids["restated"]]),
        ids,
        folder,
    )


def sections(review):
    return {part.partition("\n")[0]: part for part in review.markdown().split("\n### ")[1:]}


def test_a_new_environment_has_its_runs_their_ceiling_and_its_idle_cost(reviews):
    new, _, ids, _ = reviews
    found = sections(new)
    assert list(found) == ["Runs", "Idle cost"] and "a merge deploys nothing" in new.markdown()
    assert all(f"| New | `{run}` |" in found["Runs"] for run in ids.values())
    lead = r"The new .* expected to cost \*\*\$[\d.]+ to \$[\d.]+\*\*, and cost \*\*at most \$86.65\*\*"
    assert re.match(lead, new.markdown().splitlines()[2]) and found["Runs"].count("| fits: ") == 5
    trains = (
        "trains `model` (sft, lora) on `data/rows.jsonl`: 1 row, 20 steps, 20 epochs; chosen for the data"
    )
    assert all(f"- `{run}` {trains}" in found["Runs"] for run in ids.values())
    assert re.search(r"The time of `\S+`: starting .+, training .+, evaluating 0 s, saving ", found["Runs"])
    assert "$0.00 → **$131.58** a month" in found["Idle cost"]
    assert "create `google_container_cluster.gke_cluster`" in new.markdown().partition("<details>")[2]


def test_a_replaced_pool_comes_first_with_its_cause_and_the_run_that_it_interrupts(reviews):
    _, changed, ids, _ = reviews
    found = sections(changed)
    assert list(found) == ["Destroyed or replaced", "Interrupted", "Refused", "Warnings", "Runs", "Idle cost"]
    (line,) = found["Destroyed or replaced"].splitlines()[2:]
    assert line == "- **Replaced**: the pool `a100`, because of `node_config.spot`"
    assert f"`{ids['bystander']}`: the nodes of a100 go" in found["Interrupted"]
    assert "Unchanged" in found["Idle cost"]


def test_an_edited_run_shows_the_keys_that_differ_and_whether_it_starts_afresh(reviews):
    _, changed, ids, _ = reviews
    runs = sections(changed)["Runs"]
    assert f"in place of `{ids['edited']}`:\n  - `train.learning_rate`: not set → `0.0001`\n" in runs
    assert f"`{ids['longer']}` keeps its checkpoints:\n  - `compute.max_hours`: `10.0` → `20.0`\n" in runs
    assert f"`{ids['bystander']}` keeps its checkpoints:\n  - Its keys are the same" in runs  # now on Spot
    assert runs.count("| Changed |") == 3


def test_keys_that_change_no_manifest_leave_a_run_alone(reviews):
    changed = reviews[1]
    assert "restated" not in changed.markdown(folded=False)
    assert not any(c.destroys for c in changed.plans["workloads"].changes if "restated" in c.address)


def test_a_removed_run_is_listed_and_is_interrupted_if_active(reviews):
    _, changed, ids, _ = reviews
    assert f"| Removed | `{ids['removed']}` |" in sections(changed)["Runs"]
    assert f"`{ids['removed']}`: it is no longer in the workspace" in sections(changed)["Interrupted"]


def test_a_run_that_does_not_fit_is_shown_with_what_would_make_it(reviews):
    found = sections(reviews[1])
    assert "**doesn't fit**" in found["Runs"] and "\n  - `train.max_length: " in found["Refused"]


def test_it_has_the_warnings_of_check(reviews):
    warnings = json.loads(reviews[3].tunestack("check", "--json", code=2).stdout)["warnings"]
    assert any("250 epochs" in each["message"] for each in warnings)
    assert all(each["message"] in sections(reviews[1])["Warnings"] for each in warnings)


def test_the_users_text_stays_text(reviews):
    blocks = MarkdownIt("commonmark").enable("table").parse(reviews[1].markdown())
    pieces = [piece for block in blocks for piece in block.children or [block]]
    (holder,) = [piece for piece in pieces if "octocat" in piece.content or "example.com" in piece.content]
    assert (holder.type, holder.content) == ("code_inline", HOSTILE.replace("\n", "\\n"))


def test_a_huge_plan_still_fits_a_comment_and_says_what_is_left_out(reviews):
    changed = reviews[1]
    many = {
        part: Plan(plan.file, [change for change in plan.resources if change.action == "replace"] * 300)
        for part, plan in changed.plans.items()
    }
    text = replace(changed, plans=many).markdown()
    assert len(text) < 65_000 and "more, for which a comment has no room" in text
    assert "the pool `a100`" in text and "### Idle cost" in text and text.endswith("</details>\n")


def test_only_one_branch_may_deploy_and_the_planner_only_reads(reviews, monkeypatch, capsys):
    new, _, _, folder = reviews
    made = {change.address.partition(".")[2]: change.after for change in new.plans["base"].changes}
    grants = [made[name] for name in made if name.startswith("github_plan_") and "sign_in" not in name]
    on_project = {each["role"] for each in grants if "role" in each and "bucket" not in each}
    assert on_project == {"roles/iam.workloadIdentityPoolViewer"}  # and its own, whose name isn't known yet
    verbs = {name.rpartition(".")[2] for name in made["github_plan_role"]["permissions"]}
    assert verbs == {"get", "list", "getIamPolicy", "connect"}
    assert not any(
        name.startswith(("logging.", "storage.")) for name in made["github_plan_role"]["permissions"]
    )
    on_state = {each["role"]: each["condition"] for each in grants if each.get("bucket") == "acme-state"}
    assert "roles/iam.securityReviewer" in on_state  # for its policy, in whichever project it is
    [condition] = on_state["roles/storage.objectViewer"]
    assert condition["expression"].count("/objects/tunestack/dev-") == len(
        condition["expression"].split("||")
    )
    granted = {resource.get("role") for resource in made.values()}
    assert not granted & {"roles/viewer", "roles/editor", "roles/owner"}
    provider = made["github_provider"]
    assert provider["attribute_condition"] == "assertion.repository_id == '42'"
    assert "assertion.ref == 'refs/heads/main'" in provider["attribute_mapping"]["attribute.stage"]
    assert not any(change.type == "google_service_account_key" for change in new.plans["base"].changes)
    monkeypatch.chdir(folder.root)
    ci()
    (listed,) = json.loads(capsys.readouterr().out)
    assert (listed["planner"], listed["deployer"]) == (
        made["github_plan"]["email"],
        made["github_deploy"]["email"],
    )
    pool, name = provider["workload_identity_pool_id"], provider["workload_identity_pool_provider_id"]
    assert listed["provider"].endswith(f"/{pool}/providers/{name}")
