"""Implements `tunestack cdktf`, which runs the real cdktf with our Terraform, providers and Python."""

import json
import os
import sys
from pathlib import Path

import typer

from stacks.toolchain.programs import CDKTF, TERRAFORM, ours_first, search_path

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
