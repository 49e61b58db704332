"""Arguments of the commands that look at runs."""

from typing import Annotated

import typer

RUN_HELP = "A run folder, NAME/HASH, or an experiment's name."
RunName = Annotated[str, typer.Argument(metavar="RUN", help=RUN_HELP)]
RunNames = Annotated[list[str], typer.Argument(metavar="RUN...", help=RUN_HELP)]
Where = Annotated[
    str | None, typer.Option("--env", metavar="E", help="A name in environments/; omitted: this machine.")
]
