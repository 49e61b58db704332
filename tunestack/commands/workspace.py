"""Implements the commands on a workspace's files: `init`, `import`, `ci`, `render`, `data`."""

import json
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer
import yaml

from stacks.config.schemas import schemas
from stacks.config.target import Target
from stacks.workloads.manifests import manifests
from stacks.workspace import Workspace
from trainer import variables
from trainer.errors import BadInput
from tunestack.commands.options import EnvironmentName, ExperimentName, Overrides, require_train_extra
from tunestack.local.paths import local_paths


def data(
    experiment: ExperimentName,
    as_json: Annotated[
        bool, typer.Option("--json", help="Print a line of JSON for each training row.")
    ] = False,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=0, help="How many rows to show, without --json.")] = 3,
) -> None:
    """Show the rows as the model sees them: what is trained, their lengths, and what is cut or dropped."""
    run, *swept = Workspace(Path.cwd()).experiment(experiment, overrides or ())
    if run.recipe is None:
        raise BadInput(f"{experiment} has no model and data to show; its script reads its own")
    if run.recipe.generates:
        fix = "to see a few answers, run it with `--set data.max_rows=3`"
        raise BadInput(f"{experiment} trains on no rows; {fix}")
    require_train_extra()
    if swept:
        print(
            f"Showing the sweep's first run ({run.swept_text}); choose another with --set.", file=sys.stderr
        )
    os.environ[variables.PATHS] = json.dumps(local_paths(run, to_train=False))

    from trainer.local.preview import show_rows

    show_rows(run.recipe, rows, as_json)


STARTER = Path(__file__).parents[1] / "starter"
# Under their real names, git and packaging tools would act on these files here.
HIDDEN = ("gitignore", "github")


def starter_files() -> dict[str, bytes]:
    files = {
        f"schemas/{name}.json": f"{json.dumps(schema, indent=2)}\n".encode()
        for name, schema in schemas().items()
    }
    for path in STARTER.rglob("*"):
        name = path.relative_to(STARTER)
        if path.is_file() and "__pycache__" not in name.parts:
            files[f".{name}" if name.parts[0] in HIDDEN else str(name)] = path.read_bytes()
    return dict(sorted(files.items()))


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="It may exist, and hold other files.")],
) -> None:
    """Write a new workspace, and list its files. Files that exist are kept."""
    for name, content in starter_files().items():
        path = folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            if path.exists():
                print(f"Kept {path}, which exists.", file=sys.stderr)
                continue
            with path.open("xb") as file:
                file.write(content)
        except OSError as error:
            raise BadInput(f"can't write {path}: {error.strerror}; choose another folder") from None
        print(path)
    print(
        f"Next: cd {shlex.quote(str(folder))}, and set your project in environments/dev.yaml.",
        file=sys.stderr,
    )


def ci(
    env: Annotated[str | None, typer.Option(metavar="E", help="Only this environment.")] = None,
    nightly: Annotated[bool, typer.Option("--nightly", help="Only those with github.nightly_down.")] = False,
) -> None:
    """List the environments that the GitHub workflows act on, with their identities, as JSON."""
    listed = []
    for name, environment in Workspace(Path.cwd(), env).environments.items():
        target, github = Target(name, environment), environment.github
        if env and not github:
            raise BadInput(f"{name} has no identities for the workflows; add a github block, and run `up`")
        if github and (github.nightly_down or not nightly):
            pool = f"projects/{github.project_number}/locations/global/workloadIdentityPools/{target.prefix}"
            accounts = {"planner": target.account_email("plan"), "deployer": target.account_email("deploy")}
            listed.append(
                {"name": name, "branch": github.branch, "provider": f"{pool}/providers/github", **accounts}
            )
    print(json.dumps(listed))


class _ManifestDumper(yaml.SafeDumper):
    """A YAML dumper for manifests, which writes no aliases and quotes what Kubernetes would misread."""

    def ignore_aliases(self, data: object) -> bool:
        return True


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.ScalarNode:
    # Kubernetes reads more as numbers and booleans than PyYAML does: 1e-4, 0o7, y.
    ambiguous = (text[:1] in "+-.0123456789" and not text.startswith("--")) or text.lower() in ("y", "n")
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if "\n" in text else "'" if ambiguous else None
    )


_ManifestDumper.add_representer(str, _text)


def render(experiment: ExperimentName, env: EnvironmentName, overrides: Overrides = None) -> None:
    """Print an experiment's Kubernetes manifests."""
    workspace = Workspace(Path.cwd())
    runs = workspace.experiment(experiment, overrides or (), env)
    target = workspace.target(env)
    objects = [manifest for run in runs for manifest in manifests(target, run)]
    yaml.dump_all(objects, sys.stdout, _ManifestDumper, sort_keys=False, width=sys.maxsize)


def import_(
    file: Annotated[
        Path, typer.Argument(help="An Axolotl, LLaMA-Factory or TRL YAML file, or a manifest that runs one.")
    ],
    devices: Annotated[
        int | None,
        typer.Option(
            min=1, help="How many GPUs it ran on, which sets the batch size. Omitted: as FILE says, or 1."
        ),
    ] = None,
    dataset_dir: Annotated[
        Path | None, typer.Option(help="The folder with LLaMA-Factory's dataset_info.json.")
    ] = None,
) -> None:
    """Print an experiment that does what FILE does. Keys that can't be carried over go to standard error."""
    from tunestack.importing import import_file

    imported = import_file(file, devices, dataset_dir)
    for note in imported.notes:
        print(note, file=sys.stderr)
    print(imported.yaml(), end="")
