"""Implements `tunestack export`, which writes a run's model in another program's format."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from tunestack.commands.extra import require_train_extra
from tunestack.commands.options import AcceptWorse, MovedBase, RunName


def export(
    run: RunName,
    format: Annotated[Literal["gguf"], typer.Option(help="For llama.cpp and Ollama.")] = "gguf",
    quantize: Annotated[
        Literal["f16", "bf16", "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0"] | None,
        typer.Option(case_sensitive=False, help="The weights' type; omitted: the run's precision."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="A new .gguf file, or a folder; omitted: export/ in the run's."),
    ] = None,
    base: MovedBase = None,
    accept_worse: AcceptWorse = False,
) -> None:
    """Write a run's model as one GGUF file, with a Modelfile for Ollama, and print its path."""
    from tunestack.using.finished import one_run
    from tunestack.using.gguf import export_gguf
    from tunestack.using.worse import require_no_worse

    require_train_extra()
    finished = one_run(run)
    if not accept_worse:
        require_no_worse(finished)
    if base:
        finished.require_adapter_for("--base")
    exporters = {"gguf": export_gguf}
    print(exporters[format](finished, quantize, output, base))
