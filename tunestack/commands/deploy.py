"""Implements the commands on an environment: `doctor`, `plan`, `up`, `down`, `secret` and `cdktf`."""

import json
import os
import sys
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from stacks.toolchain.programs import CDKTF, TERRAFORM, ours_first, search_path
from stacks.workloads.serving.server import servers_of
from stacks.workspace import Workspace
from trainer.errors import EXIT_BAD_INPUT, BadInput, suggest
from tunestack.commands.options import EnvironmentName, Json


def up(
    env: EnvironmentName,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first.")] = False,
    interrupt: Annotated[
        bool, typer.Option("--interrupt", help="Go ahead even if an active run or a server is stopped.")
    ] = False,
    retrain: Annotated[
        bool, typer.Option("--retrain", help="Train a run anew whose id changed only by a stated default.")
    ] = False,
    if_up: Annotated[bool, typer.Option("--if-up", help="Do nothing if the environment is down.")] = False,
    no_forecast: Annotated[
        bool, typer.Option("--no-forecast", help="Start runs even if the forecast refuses them.")
    ] = False,
    no_doctor: Annotated[
        bool, typer.Option("--no-doctor", help="Don't ask first what would stop the runs.")
    ] = False,
) -> None:
    """Create or update an environment, and start its runs and servers. After a failure, run it again."""
    root = Path.cwd()
    workspace = Workspace.load(root, only=env)
    target = workspace.target(env)

    from tunestack.deploy.up import is_up, up
    from tunestack.plan.doctor.examine import preflight
    from tunestack.plan.forecast.run import ceilings_in, forecasts_in
    from tunestack.runs.retraining import refuse_retraining

    if if_up and not is_up(root, target):
        print(f"{env} is down, and stays down.")
        return
    runs = workspace.runs(env)
    forecasts = ceilings_in(target, runs) if no_forecast else forecasts_in(target, runs)
    checks = tuple if no_doctor else partial(preflight, target, runs, servers_of(target, root))
    guard = None if retrain else partial(refuse_retraining, target, runs)
    changed = up(
        root, target, forecasts, yes=yes, interrupt=interrupt, check_deployed=guard, preflight=checks
    )
    print(f"{env} is up." if changed else f"{env} is up. No changes.")
    if target.environment.serve:
        from stacks.cloud.kubernetes_api import connect
        from tunestack.servers import status

        print(status.table(status.statuses(target, connect(target))), file=sys.stderr)


OFFLINE_NOTE = (
    "Planned offline, as a new environment. An empty chart stood in for each operator's, "
    "because planning the real one needs its registry."
)


def plan(
    env: EnvironmentName,
    offline: Annotated[
        bool, typer.Option("--offline", help="Plan it as a new environment, with no credentials or network.")
    ] = False,
) -> None:
    """Show what `up` would change, from Terraform's plan of every stack, as Markdown."""
    root = Path.cwd()
    workspace = Workspace.load(root, only=env)
    target, runs = workspace.target(env), workspace.runs(env)

    from stacks.lifecycle.gate import Admission
    from tunestack.deploy import state
    from tunestack.deploy.up import admit, look_ahead, plan_all
    from tunestack.plan.doctor.examine import examine
    from tunestack.plan.forecast.diagnosis import refusals
    from tunestack.plan.forecast.run import forecasts_in
    from tunestack.plan.review.markdown import Review
    from tunestack.terraform import synthesized

    if not offline and state.stranded(root, target):
        raise BadInput(f"the state of {env} is still in the workspace; `up` moves it into the state bucket")
    forecasts = forecasts_in(target, runs, offline=offline)
    findings = [] if offline else examine(target, runs, servers_of(target, root), permissions=False)
    offline = offline or state.bucket_is_missing(target)
    with synthesized(root, target, "offline" if offline else "deploy") as stacks:
        plans, interrupted = (plan_all(stacks, new=True), {}) if offline else look_ahead(target, stacks)
        if offline:
            admissions = {each.name: Admission.offline(each) for each in servers_of(target, root)}
        else:
            admissions = admit(root, target, stacks)
    review = Review(target, plans, interrupted, forecasts, findings, admissions)
    print(review.markdown())
    if offline:
        print(OFFLINE_NOTE)
    if refused := [*review.refused_pins, *refusals(review.starting)]:
        raise BadInput(*refused)


def down(
    env: EnvironmentName,
    yes: Annotated[bool, typer.Option("--yes", help="Don't ask first, except to purge.")] = False,
    purge: Annotated[bool, typer.Option("--purge", help="Delete the results too, and all the rest.")] = False,
    forget: Annotated[
        bool, typer.Option("--forget", help="An existing cluster is gone for good: only empty the state.")
    ] = False,
    if_idle: Annotated[
        bool,
        typer.Option("--if-idle", help="Do nothing while a run or a server is active, or a pool is in use."),
    ] = False,
    delete_others: Annotated[
        bool,
        typer.Option(
            "--delete-others", help="On GKE, also delete the claims and workloads that aren't ours."
        ),
    ] = False,
) -> None:
    """Remove an environment's runs, servers, operators and cluster, and keep its results."""
    root = Path.cwd()
    target = Workspace(root).target(env)

    from tunestack.deploy.down import down

    print(
        down(root, target, yes=yes, purge=purge, forget=forget, if_idle=if_idle, delete_others=delete_others)
    )


PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def cdktf(context: typer.Context) -> None:
    """Run the real cdktf, with our Terraform, providers and Python: tunestack cdktf deploy 'dev-*'."""
    terraform = TERRAFORM.prefix()
    settings = terraform / "terraform.rc"
    if not settings.exists():
        mirror = f"filesystem_mirror {{ path = {json.dumps(str(terraform / 'plugins'))} }}"
        settings.write_text(f"provider_installation {{\n  {mirror}\n}}\n")
    variables = {
        "PATH": search_path(Path(sys.executable).parent, CDKTF.prefix() / "bin", terraform / "bin"),
        "TF_CLI_CONFIG_FILE": str(settings),
        "CDKTF_SKIP_PROVIDER_LOCK": "true",  # Locking asks the registry, which our providers aren't from.
        "CHECKPOINT_DISABLE": "1",
        "DISABLE_VERSION_CHECK": "true",
    }
    os.execve(
        CDKTF.program("cdktf"), ["cdktf", *context.args], os.environ | ours_first(Path.cwd()) | variables
    )


secret = typer.Typer(help="Give the environment's secrets their values.", no_args_is_help=True)


@secret.command("set")
def set_value(
    name: Annotated[str, typer.Argument(metavar="NAME", help="One of the environment's `secrets`.")],
    env: EnvironmentName,
) -> None:
    """Set a secret, from a hidden prompt or standard input. Pods that start from now on get the new value."""
    target = Workspace(Path.cwd()).target(env)
    if "=" in name:
        raise BadInput("give only the secret's name; its value is read from a prompt or standard input")
    if name not in target.environment.secrets:
        raise BadInput(
            f"'{name}' isn't among the secrets of {env}; {suggest(name, target.environment.secrets)}"
        )

    from stacks.cloud import secrets

    secrets.store(target, name, secrets.read_value(name))
    print(f"{name} is set in {env}.")


def doctor(env: EnvironmentName, as_json: Json = False) -> None:
    """Ask Google or the cluster what would stop a deploy's runs: billing, roles, quota. It only reads."""
    workspace = Workspace.load(Path.cwd(), only=env)

    from tunestack.plan.doctor.examine import examine, failures, line

    target = workspace.target(env)
    findings = examine(target, workspace.runs(env), servers_of(target, workspace.root))
    if as_json:
        print(json.dumps({"environment": env, "checks": [asdict(finding) for finding in findings]}, indent=2))
    else:
        print("\n".join(map(line, findings)))
    if failures(findings):
        raise typer.Exit(EXIT_BAD_INPUT)
