"""Implements `tunestack report`, which writes an HTML page that compares runs."""

from pathlib import Path
from typing import Annotated

import typer

from trainer.errors import BadInput, Problem
from tunestack.commands.options import RunNames, Where


def report(
    runs: RunNames,
    env: Where = None,
    output: Annotated[Path, typer.Option(metavar="FILE", help="The page.")] = Path("report.html"),
) -> None:
    """Write one self-contained HTML page that compares runs, and print its path."""
    from tunestack.results.report.page import page
    from tunestack.runs.find import find_with_claim
    from tunestack.runs.site import RunSite
    from tunestack.runs.sweeps import overview

    if output.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"--output: '{output}' isn't a page's name; end it in .html")
    with RunSite(Path.cwd(), env, ask_cluster=False) as site:
        shown = overview(find_with_claim(site, runs), whole=True)
        html = page(shown)
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(html, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BadInput(Problem(f"{error.strerror}; choose another --output", file=str(output))) from None
    print(output)
    shown.require_undamaged()
