"""Implements `tunestack doctor`, which asks Google or the cluster what would stop a deploy's runs."""

import json
from dataclasses import asdict
from pathlib import Path

import typer

from stacks.workspace import Workspace
from trainer.errors import EXIT_BAD_INPUT
from tunestack.commands.options import EnvironmentName, Json


def doctor(env: EnvironmentName, as_json: Json = False) -> None:
    """Ask Google or the cluster what would stop a deploy's runs: billing, roles, quota. It only reads."""
    workspace = Workspace.load(Path.cwd(), only=env)

    from tunestack.plan.doctor.examine import examine, failures, line

    findings = examine(workspace.target(env), workspace.runs(env))
    if as_json:
        print(json.dumps({"environment": env, "checks": [asdict(finding) for finding in findings]}, indent=2))
    else:
        print("\n".join(map(line, findings)))
    if failures(findings):
        raise typer.Exit(EXIT_BAD_INPUT)
