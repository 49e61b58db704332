"""Plans every stack of an environment, and says in Markdown what would change."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from stacks.purpose import Lookup
from stacks.workloads.target import IN_CLUSTER, Target
from tunestack.deploy.runs import Deployed
from tunestack.deploy.terraform import Plan, Stack

ACTIONS = ("create", "update", "replace", "delete")


def plan_all(stacks: Mapping[str, Stack], *, new: bool) -> dict[str, Plan]:
    """With `new`, nothing is looked up. What `base` holds never is: its plan may be about to add it."""
    lookups: list[Lookup] = [] if new else ["cluster"]

    def plan(part: str) -> Plan:
        sys.stderr.write(f"Planning {stacks[part].name}\n")
        # With no cluster, what the state says is inside it can't be refreshed.
        options = ["-refresh=false"] if new and part in IN_CLUSTER else []
        return stacks[part].plan(*options, lookups=lookups)

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(stacks, pool.map(plan, stacks), strict=True))


def summary(
    target: Target, plans: Mapping[str, Plan], interrupted: Mapping[str, str], *, folded: bool = True
) -> str:
    """Names here are checked ones, of letters, digits and a little punctuation, so backticks hold them.

    With `folded`, every change follows in a block that GitHub shows closed.
    """
    lines = [f"## Plan for `{target.name}`", ""]
    if not any(plan.changes for plan in plans.values()):
        return "\n".join([*lines, "No changes.", ""])
    lines += ["| Stack | Create | Update | Replace | Delete |", "|---|--:|--:|--:|--:|"]
    for part, plan in plans.items():
        counts = Counter(change.action for change in plan.changes)
        lines.append(f"| `{target.name}-{part}` | {' | '.join(str(counts[action]) for action in ACTIONS)} |")
    runs = [
        f"{change.action} `{run.run}` on `{run.pool}`"
        for change in plans["workloads"].changes
        for run in Deployed.among([change.after or change.before])
    ]
    changes = [(part, change) for part, plan in plans.items() for change in plan.changes]
    listed = [(change, f"{change.action} `{change.address}` in {part}") for part, change in changes]
    sections = {
        "Interrupted": [f"`{run}`: {cause}" for run, cause in interrupted.items()],
        "Destroyed or replaced": [
            line for change, line in listed if change.destroys and change.type != "terraform_data"
        ],
        "Runs": runs,
    }
    for title, items in sections.items():
        if items:
            lines += ["", f"### {title}", "", *(f"- {item}" for item in items)]
    if folded:
        lines += ["", f"<details><summary>All {len(listed)} changes</summary>", ""]
        lines += [*(f"- {line}" for _, line in listed), "", "</details>"]
    return "\n".join([*lines, ""])
