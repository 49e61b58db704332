"""Chooses and runs an environment's checks, and prints their findings."""

import sys
import time
from collections.abc import Sequence
from functools import partial

from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads.serving.server import Server
from stacks.workloads.workload import Workload
from trainer.errors import BadInput
from trainer.location import experiment_in, names_a_run
from tunestack.plan.doctor import existing, images, judge, machines, models, network, parents, project, quotas
from tunestack.plan.doctor.deploy import Deploy
from tunestack.plan.doctor.findings import Check, Finding, gather, summary

SECONDS = 11  # With the start of the program, within 15.


def examine(
    target: Target, runs: Sequence[Run], servers: Sequence[Server] = (), *, permissions: bool = True
) -> list[Finding]:
    """Runs the checks. A reviewer, who isn't the one that deploys, leaves out `permissions`."""
    deploy, deadline = Deploy(target, runs, servers), time.monotonic() + SECONDS
    first, check = ("credentials", project.access) if target.on_gke else ("context", existing.context)
    findings = gather({first: partial(check, deploy)}, deadline)
    if failures(findings) or time.monotonic() >= deadline:
        return findings
    checks = _on_gke(deploy, permissions) if target.on_gke else _on_existing_cluster(deploy)
    workloads = [Workload(target, run) for run in runs]
    engines = [each.settings.image for each in deploy.servers]
    for name in filter(None, [target.environment.image, *map(images.image_of, workloads), *engines]):
        checks[f"image {name}"] = partial(images.image, deploy, name)
    for name in filter(None, [*map(models.hub_model_of, workloads), *map(models.base_of, deploy.servers)]):
        checks[f"model {name}"] = partial(models.model, deploy, name)
    for run in runs:
        if spec := run.experiment.eval.judge:
            checks[judge.name_of(spec)] = partial(judge.judge, deploy, spec)
        for model in filter(names_a_run, run.locations):
            if not experiment_in(model):
                checks[f"model {model}"] = partial(parents.earlier_run, deploy, run, model)
        for _, parent in run.parents if target.on_gke else ():
            checks[f"model run://{parent.name}"] = partial(parents.parent, deploy, run, parent)
    return findings + gather(checks, deadline)


def failures(findings: Sequence[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.status == "failed"]


def line(finding: Finding) -> str:
    return f"{finding.status:<8} {finding.check}: {finding.words}"


def preflight(target: Target, runs: Sequence[Run], servers: Sequence[Server]) -> list[Finding]:
    """Runs the checks before a deploy, prints what didn't pass, and raises on a failure."""
    findings = examine(target, runs, servers)
    print(f"Doctor: {summary(findings)}", file=sys.stderr)
    for finding in findings:
        if finding.status in ("warning", "unknown"):
            print(f"  {line(finding)}", file=sys.stderr)
    if failed := failures(findings):
        raise BadInput(*(f"{f.check}: {f.words}" for f in failed), "if the doctor is wrong, pass --no-doctor")
    return findings


def _on_gke(deploy: Deploy, permissions: bool) -> dict[str, Check]:
    checks = {"billing": project.billing, "APIs": project.services}
    if permissions:
        checks["permissions"] = project.permissions
    if deploy.environment.github:
        checks["state bucket"] = project.state_bucket
    checks["quota"] = quotas.quotas
    for name, pool in deploy.environment.pools.items():
        checks[f"pool {name}"] = partial(machines.zones, name=name)
        if pool.reservation:
            checks[f"reservation of {name}"] = partial(machines.reservation, name=name)
    if theirs := deploy.environment.network:
        checks |= {"subnet": network.subnet, "NAT": network.nat}
        if theirs.is_shared(deploy.target.project):
            checks |= {"Shared VPC": network.attachment, "grants": network.grants}
    return {name: partial(check, deploy) for name, check in checks.items()}


def _on_existing_cluster(deploy: Deploy) -> dict[str, Check]:
    environment = deploy.environment
    return {
        "claim": partial(existing.claim, deploy),
        **{f"operator {name}": partial(existing.operator, deploy, name) for name in environment.operators},
        **{f"pool {name}": partial(existing.nodes, deploy, name) for name in environment.pools},
    }
