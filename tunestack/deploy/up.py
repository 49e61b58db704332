"""Deploys an environment: plans it, shows the review, asks, and applies each stack."""

import re
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from google.api_core.exceptions import NotFound

from stacks.cloud import buckets, secrets
from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import Cluster, connect
from stacks.config.purpose import HEALTHY, STORED_KEYS, Lookup
from stacks.config.target import IN_CLUSTER, Target
from stacks.lifecycle import gate
from stacks.lifecycle.webhooks import NOT_READY
from stacks.workloads.serving.server import servers_of
from trainer.errors import BadInput
from trainer.runs.folder import ANY_RUN, CHECKPOINTS, RESULT_JSON, RUNS, run_of, run_path
from trainer.storage.bucket import start_clock
from trainer.storage.client import PATIENTLY
from tunestack.deploy import leftovers, runs, state
from tunestack.plan.doctor.findings import Finding
from tunestack.plan.forecast.diagnosis import refusals
from tunestack.plan.forecast.run import Forecast
from tunestack.plan.review.markdown import Review
from tunestack.terraform import Plan, ResourceChange, StackFolder, synthesized

# The stacks wait for the webhooks. One may still drop out afterwards, and Helm has then undone the release.
PAUSES_SECONDS = (10, 30)


def up(
    root: Path,
    target: Target,
    forecasts: Mapping[str, Forecast],
    *,
    yes: bool,
    interrupt: bool,
    check_deployed: Callable[[set[str]], None] | None = None,
    preflight: Callable[[], Sequence[Finding]] = tuple,
) -> bool:
    """Deploys, and returns whether there was anything to do.

    `preflight` raises to stop it, and so does `check_deployed`, which gets the ids of the deployed runs.
    """
    unanswered = any(finding.status == "unknown" for finding in preflight())
    if state.bucket_is_missing(target):
        confirm(f"Create the state bucket {target.environment.state_bucket}?", yes=yes)
        state.create_bucket(target)
    with synthesized(root, target, "deploy") as stacks:
        state.move_to_bucket(root, target, stacks)
        plans, interrupted = look_ahead(target, stacks)
        changed = any(plan.changes for plan in plans.values())
        if changed:
            deployed = runs.DeployedRun.among(change.before for change in plans["workloads"].resources)
            if check_deployed:
                check_deployed({each.run for each in deployed})
            review = Review(target, plans, interrupted, forecasts, (), admit(root, target, stacks))
            print(review.markdown(folded=False), file=sys.stderr)
            if review.refused_pins:
                raise BadInput(*review.refused_pins)
            if refused := refusals(review.starting):
                raise BadInput(*refused, "if the forecast is wrong, pass --no-forecast")
            if interrupted and not interrupt:
                raise BadInput(*(_interruption(target, *each) for each in interrupted.items()))
            confirm(f"Apply this to {target.name}?", yes=yes)
        stale = False
        for part, stack in stacks.items():
            if part == next(part for part in stacks if part != "base"):
                secrets.ask_for_missing(target)  # now, rather than after the wait for a cluster
            if stale or plans[part].changes:
                print(f"Applying {stack.name}", file=sys.stderr)
                # On GKE the review looked nothing up in `base`, and an earlier stack may have changed more.
                plan = stack.plan() if target.on_gke else plans[part]
                require_reviewed(plans[part], plan)
                apply(stack, plan, connect(target) if part in IN_CLUSTER else None)
                stale = target.on_gke
                if part == "base" and unanswered:
                    preflight()  # A new project's APIs are on only now, and no cluster is billed yet.
        expire_checkpoints(target)
        return changed


def _interruption(target: Target, name: str, cause: str) -> str:
    if name in target.environment.serve:
        return f"{name} is serving, and {cause}; first move it to another pool, or pass --interrupt"
    return f"{name} is active, and {cause}; wait for it, or pass --interrupt"


def is_up(root: Path, target: Target) -> bool:
    """Returns whether the state holds a deploy. Half of one counts, so that the next completes it."""
    if state.bucket_is_missing(target):
        return False
    with synthesized(root, target, "teardown") as stacks:
        return any(stack.resources() for part, stack in stacks.items() if part != "base")


def look_ahead(target: Target, stacks: Mapping[str, StackFolder]) -> tuple[dict[str, Plan], dict[str, str]]:
    """Returns every stack's plan, and the runs that they would interrupt."""
    cluster = deployed_cluster(target, stacks)
    states = cluster.workloads() if cluster else {}
    stacks["workloads"].assign(HEALTHY, runs.healthy(cluster, stacks["workloads"], states) if cluster else {})
    reads_data = not (cluster and target.on_gke) or may_read_data(target)
    plans = plan_all(stacks, new=cluster is None, reads_data=reads_data)
    if stored := runs.restated(plans["workloads"]):
        stacks["workloads"].assign(STORED_KEYS, stored)
        plans |= plan_all({"workloads": stacks["workloads"]}, new=cluster is None, reads_data=reads_data)
    return plans, runs.interrupted(plans, states)


def admit(root: Path, target: Target, stacks: Mapping[str, StackFolder]) -> dict[str, gate.Admission]:
    servers = servers_of(target, root)
    return gate.admissions(servers, deployed_cluster(target, stacks)) if servers else {}


def deployed_cluster(target: Target, stacks: Mapping[str, StackFolder]) -> Cluster | None:
    """Connects to the cluster only if the state has one, since a new project's API is still off."""
    if target.on_gke and not any(
        name.startswith("google_container_cluster.") for name in stacks["cluster"].resources()
    ):
        return None
    return connect(target)


def apply(stack: StackFolder, plan: Plan, cluster: Cluster | None) -> None:
    """Applies a plan, and retries if a webhook isn't ready. `cluster` is the one it deploys into."""
    reviewed = plan
    if cluster and leftovers.adopt(cluster, stack, plan):
        plan = stack.plan()
        require_reviewed(reviewed, plan, again=True)
    pauses = list(PAUSES_SECONDS)
    while plan.changes:
        try:
            stack.apply(plan)
            return
        except CloudError as error:
            # Terraform wraps its messages, and on a terminal rules a line beside them.
            words = re.sub(r"(\x1b\[\d*m|[\s│])+", " ", str(error))
            if not (pauses and NOT_READY.search(words)):
                raise
        print(f"An operator's webhook wasn't ready; trying again in {pauses[0]} s", file=sys.stderr)
        time.sleep(pauses.pop(0))
        plan = stack.plan()
        require_reviewed(reviewed, plan, again=True)


# What starts a run, or a bill by the hour.
STARTS = ("helm_release.run_", "helm_release.serve_", "google_container_", "google_filestore_instance.")


def require_reviewed(reviewed: Plan, fresh: Plan, *, again: bool = False) -> None:
    """Raises if `fresh` goes beyond `reviewed`. `again` allows for what our own try left half made.

    A stack is planned again once those before it are applied, and the world may have changed by then.
    """
    shown = {change.address: change.action for change in reviewed.changes}

    def allowed(change: ResourceChange) -> bool:
        was = shown.get(change.address)
        if change.type == "terraform_data":  # a step, or the record of a release that is judged itself
            return True
        if was in (change.action, "replace") or (again and (was, change.action) == ("create", "replace")):
            return True
        starts = change.action == "create" and change.address.startswith(STARTS)
        # GKE makes new nodes for most updates of a pool.
        return not (change.destroys or starts or (change.type == "google_container_node_pool" and not was))

    surprises = [f"  {change.action} {change.address}" for change in fresh.changes if not allowed(change)]
    if surprises:
        head = "stopped, because the plan has changed since the review; run `up` again to review this:"
        raise CloudError("\n".join([head, *surprises]))


def expire_checkpoints(target: Target) -> None:
    """Starts the expiry of checkpoints for finished runs that didn't do so themselves, such as scripts."""
    if not target.environment.keep_checkpoints_days:
        return
    bucket = buckets.bucket(target.bucket)

    def runs_with(glob: str, *, timed: bool = True) -> set[str]:
        blobs = bucket.list_blobs(prefix=f"{RUNS}/", match_glob=f"{ANY_RUN}/{glob}", **PATIENTLY)
        return {run_of(blob.name) for blob in blobs if timed or not blob.custom_time}

    with buckets.translate_errors(target.bucket):
        for run in runs_with(RESULT_JSON) & runs_with(f"{CHECKPOINTS}/**", timed=False):
            start_clock(bucket, run_path(run), **PATIENTLY)


def answer(question: str, otherwise: str) -> str:
    print(question, end=" ", file=sys.stderr, flush=True)
    line = sys.stdin.readline()
    if not line:
        print(file=sys.stderr)
        raise BadInput(f"there was no answer, so nothing was changed; {otherwise}")
    return line.strip()


def confirm(question: str, *, yes: bool) -> None:
    if not yes and answer(f"{question} [y/N]", "pass --yes to go ahead").lower() not in ("y", "yes"):
        raise SystemExit("Nothing was changed.")


def plan_all(stacks: Mapping[str, StackFolder], *, new: bool, reads_data: bool = True) -> dict[str, Plan]:
    """Plans the stacks. With `new` nothing is looked up; `base` never is, as its plan may add to it."""
    lookups: list[Lookup] = [] if new else ["cluster"]

    def plan(part: str) -> Plan:
        sys.stderr.write(f"Planning {stacks[part].name}\n")
        # With no cluster, what is inside it can't be refreshed. Nor can an upload that may not be read.
        stale = (new and part in IN_CLUSTER) or (part == "workloads" and not reads_data)
        options = ["-refresh=false"] if stale else []
        return stacks[part].plan(*options, lookups=lookups)

    with ThreadPoolExecutor(4) as pool:
        return dict(zip(stacks, pool.map(plan, stacks), strict=True))


def may_read_data(target: Target) -> bool:
    """Tells whether the caller may read the uploaded files. The review workflow's account may not."""
    with buckets.translate_errors(target.bucket), suppress(NotFound):
        return bool(buckets.bucket(target.bucket).test_iam_permissions(["storage.objects.get"], **PATIENTLY))
    return True
