"""Lists the public names, for people's own CDKTF apps. docs/reference/python-api.md describes them.

Import this before cdktf or a provider: it finds Node, and makes the providers' bindings load lazily.
"""

from stacks.app import add_environment, main
from stacks.cluster.stack import Stack
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.workloads.manifests import manifests
from stacks.workspace import Workspace
from trainer.errors import BadInput

__all__ = ["BadInput", "Run", "Stack", "Target", "Workspace", "add_environment", "main", "manifests"]
