"""Defines the arguments, options and checks that several commands share."""

import importlib.util
from typing import Annotated

import typer

from trainer.errors import BadInput

ExperimentName = Annotated[
    str, typer.Argument(metavar="EXPERIMENT", help="A name in experiments/, or the path of a file.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, as in train.max_steps=20."),
]
EnvironmentName = Annotated[str, typer.Option("--env", metavar="E", help="A name in environments/.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MovedBase = Annotated[str | None, typer.Option(metavar="MODEL", help="The base model, if it has moved.")]

RUN_HELP = "A run folder, NAME/HASH, or an experiment's name."
RunName = Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)]
RunNames = Annotated[list[str], typer.Argument(metavar="RUN...", help=RUN_HELP)]
Where = Annotated[
    str | None, typer.Option("--env", metavar="E", help="A name in environments/; omitted: this machine.")
]
AcceptWorse = Annotated[
    bool, typer.Option("--accept-worse", help="Take a result even if it is worse than its start.")
]


def require_train_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("datasets", "peft", "torch", "trl")):
        raise BadInput("this needs the training libraries; install tunestack again, as tunestack[train]")
