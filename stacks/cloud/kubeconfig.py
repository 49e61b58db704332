"""Finds the user's kubeconfig files."""

import os
from pathlib import Path


def kubeconfigs() -> list[str]:
    """Returns their paths, in a form that holds in Terraform's working directory too."""
    files = (os.environ.get("KUBECONFIG") or "~/.kube/config").split(os.pathsep)
    return [file if file.startswith("~") else str(Path(file).absolute()) for file in files if file]


def kubeconfig() -> str:
    """Returns those paths as a value for KUBECONFIG."""
    return os.pathsep.join(kubeconfigs())
