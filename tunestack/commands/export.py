"""Implements `tunestack export`, which writes a run's model in another program's format."""

import sys
from contextlib import redirect_stdout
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
    max_rows: Annotated[
        int | None,
        typer.Option(min=0, metavar="N", help="The most scored rows that the file answers; omitted: all."),
    ] = None,
    accept_worse: AcceptWorse = False,
) -> None:
    """Write a run's model as a GGUF file, with a Modelfile for Ollama, check it, and print its path."""
    from tunestack.results.finished import one_run, quiet_libraries, require_no_worse
    from tunestack.results.gguf.outputs import Outputs

    require_train_extra()
    finished = one_run(run)
    finished.require_language_model()
    if not accept_worse:
        require_no_worse(finished)
    if base:
        finished.require_adapter_for("--base")
    outputs = Outputs.choose(finished, output, quantize)
    quiet_libraries()
    with redirect_stdout(sys.stderr):  # What a library prints would be taken for the result.
        from tunestack.results.gguf.export import export_gguf

        {"gguf": export_gguf}[format](finished, outputs, quantize, base, max_rows)
    print(outputs.model)
