"""Synthesizes an environment, and runs the real Terraform on its stacks."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from stacks.cloud.errors import CloudError
from stacks.config.purpose import LOOKUPS, PURPOSE, Lookup, Purpose
from stacks.config.target import Target
from stacks.toolchain.programs import TERRAFORM, ours_first, search_path

QUIET = {"CHECKPOINT_DISABLE": "1", "TF_IN_AUTOMATION": "1", "TF_INPUT": "0"}
# The Google provider wants a token even to plan; any request that it made would go to a closed port.
OFFLINE = {
    "GOOGLE_OAUTH_ACCESS_TOKEN": "offline",
    "GCE_METADATA_HOST": "127.0.0.1:9",
    "HTTPS_PROXY": "http://127.0.0.1:9",
    "NO_PROXY": "",
}


@dataclass(frozen=True)
class ResourceChange:
    """What a Terraform plan would do to one resource."""

    address: str
    type: str
    action: str
    """create, update, replace, delete or no-op."""
    before: dict[str, Any]
    after: dict[str, Any]
    forced_by: tuple[str, ...] = ()
    """The attributes that make it a replacement."""

    @property
    def destroys(self) -> bool:
        return self.action in ("delete", "replace")


@dataclass(frozen=True)
class Plan:
    """A saved Terraform plan of one stack, with its resources."""

    file: Path
    resources: list[ResourceChange]

    @property
    def changes(self) -> list[ResourceChange]:
        return [change for change in self.resources if change.action != "no-op"]


class StackFolder:
    """The folder of one synthesized stack, in which Terraform is run."""

    def __init__(self, folder: Path, *, offline: bool = False) -> None:
        self.folder, self.name = folder, folder.name
        hidden = ("GOOGLE_", "GCLOUD_", "KUBE_", "TF_VAR_") if offline else ()
        self._variables = {key: value for key, value in os.environ.items() if not key.startswith(hidden)}
        self._variables |= QUIET | (OFFLINE if offline else {})

    def plan(self, *options: str, lookups: Sequence[Lookup] | None = None) -> Plan:
        """Plans without a lock, so that a reviewer needs no right to write. A stale plan can't be applied."""
        file = self.folder / "saved.tfplan"
        variables = [] if lookups is None else [f"-var={LOOKUPS}={json.dumps(lookups)}"]
        self.run("plan", "-lock=false", f"-out={file}", *variables, *options)
        resources = json.loads(self.run("show", "-json", str(file))).get("resource_changes", [])
        return Plan(file, [_change(resource) for resource in resources if resource["mode"] == "managed"])

    def assign(self, variable: str, value: Any) -> None:
        """Sets a variable for every later plan. A stack that lacks the variable ignores it."""
        self._variables[f"TF_VAR_{variable}"] = json.dumps(value)

    def export(self, name: str, value: str) -> None:
        """Sets an environment variable for Terraform, and so for its provisioners."""
        self._variables[name] = value

    def apply(self, plan: Plan) -> None:
        self.run("apply", "-lock-timeout=30s", str(plan.file), progress=True)

    def resources(self) -> dict[str, dict[str, Any]]:
        """Returns each resource's attributes in the state, by address."""
        state = json.loads(self.run("state", "pull") or "{}")
        return {
            f"{resource['type']}.{resource['name']}": instance["attributes"]
            for resource in state.get("resources", [])
            for instance in resource["instances"]
            if resource["mode"] == "managed"
        }

    def forget(self, addresses: Iterable[str]) -> None:
        if addresses := list(addresses):
            self.run("state", "rm", *addresses)

    def run(self, *arguments: str, progress: bool = False) -> str:
        """Runs Terraform and returns its output; with `progress`, that streams to standard error instead."""
        return self._run(self._program, arguments, progress)

    @cached_property
    def _program(self) -> Path:
        """Terraform's path, once `init` has linked this stack's providers."""
        program = TERRAFORM.program("terraform")
        self._run(program, ("init", f"-plugin-dir={TERRAFORM.prefix() / 'plugins'}"), progress=False)
        return program

    def _run(self, program: Path, arguments: Sequence[str], progress: bool) -> str:
        colourless = {} if sys.stderr.isatty() else {"TF_CLI_ARGS": "-no-color"}
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(
                [program, *arguments],
                cwd=self.folder,
                env=colourless | self._variables,
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__ if progress else output,
                stderr=errors,
            )
            # Ctrl-C reaches Terraform too, which must be left to save its state.
            while process.returncode is None:
                with contextlib.suppress(KeyboardInterrupt):
                    process.wait()
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                raise CloudError(f"terraform {arguments[0]} failed in {self.name}\n{errors.read().rstrip()}")
            return output.read()


@contextlib.contextmanager
def synthesized(root: Path, target: Target, purpose: Purpose) -> Iterator[dict[str, StackFolder]]:
    """Yields the environment's stacks in the order of a deploy, by the names of `Target.stacks`."""
    # The workspace's own app may add resources, which the stock one would plan to destroy.
    own_app = (root / "cdktf.json").exists() and (root / "main.py").exists()
    app = ["main.py"] if own_app else ["-m", "stacks.app"]
    with tempfile.TemporaryDirectory(prefix="tunestack-") as folder:
        print(f"Synthesizing {target.name}", file=sys.stderr)
        variables = {"CDKTF_OUTDIR": folder, "TUNESTACK_ENV": target.name, PURPOSE: purpose}
        # For some constructs that the workspace may add, CDKTF runs `terraform version`.
        variables |= QUIET | ours_first(root) | {"PATH": search_path(TERRAFORM.prefix() / "bin")}
        done = subprocess.run(
            [sys.executable, *app], cwd=root, env=os.environ | variables, stdout=sys.__stderr__
        )
        if done.returncode:
            raise SystemExit(done.returncode)  # It has said why.
        stacks = Path(folder, "stacks")
        yield {
            part: StackFolder(stacks / f"{target.name}-{part}", offline=purpose == "offline")
            for part in target.stacks
        }


def _change(resource: dict[str, Any]) -> ResourceChange:
    change = resource["change"]
    action = "replace" if len(change["actions"]) == 2 else change["actions"][0]
    paths = [[step for step in path if isinstance(step, str)] for path in change.get("replace_paths", [])]
    before, after = change["before"] or {}, change["after"] or {}
    return ResourceChange(
        resource["address"], resource["type"], action, before, after, tuple(map(".".join, paths))
    )
