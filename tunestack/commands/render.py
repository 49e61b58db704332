"""Implements `tunestack render`, which prints an experiment's Kubernetes manifests."""

import sys
from pathlib import Path

import yaml

from stacks.workloads.manifests import manifests
from stacks.workspace import Workspace
from tunestack.commands.options import EnvironmentName, ExperimentName, Overrides


class _ManifestDumper(yaml.SafeDumper):
    """A YAML dumper for manifests, which writes no aliases."""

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
