"""Implements `predict`, which has a finished run's model, or any other, answer the rows of a file."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from trainer.errors import EXIT_INTERRUPTED, BadInput, Problem
from trainer.runs.folder import ADAPTER_CONFIG, MODEL, RUNS, is_run_folder
from trainer.spec.data import PromptTemplate
from tunestack.commands.options import RUN_HELP, MovedBase, require_train_extra

if TYPE_CHECKING:
    from trainer.local.finished import FinishedRun


def predict(
    run: Annotated[str, typer.Argument(metavar="RUN", help=f"{RUN_HELP} Or a model's folder or Hub name.")],
    data: Annotated[str, typer.Option(metavar="FILE", help="The rows to answer.")],
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new .csv, .jsonl or .parquet file.")],
    prompt: Annotated[
        str | None,
        typer.Option(metavar="TEMPLATE", help="A text with {column} in it; omitted: the run's data.prompt."),
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="For rows with no system prompt; omitted: the run's data.system."),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, max=2**20, help="The most tokens in an answer; omitted: room to finish."),
    ] = None,
    ignore_column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A column to keep from the model, such as images; repeatable."),
    ] = None,
    fp32: Annotated[bool, typer.Option("--fp32", help="Answer in fp32; omitted: the model's own.")] = False,
    base_model: MovedBase = None,
) -> None:
    """Answer the rows of a file, write them with their answers to another, and print its path."""
    from trainer.datasets.answer_files import format_of_output
    from trainer.local.finished import quiet_libraries
    from trainer.local.staging import require_new

    require_train_extra()
    format_of_output(output)
    require_new(output)
    _check_texts(prompt, system)
    if finished := _finished_run(run):
        finished.require_language_model()
        finished.require_free(output)
        if base_model:
            finished.require_adapter_for("--base-model")
    quiet_libraries()
    with _resumable(), redirect_stdout(sys.stderr):  # what a library prints would be taken for the path
        from trainer.local import predict as local
        from trainer.local.prompted import PromptedModel

        model = (
            PromptedModel.of_run(finished, base_model)
            if finished
            else PromptedModel.of_model(run, base_model)
        )
        model = model.asked_with(prompt, system, tuple(ignore_column or ()))
        local.predict(replace(model, precision="fp32") if fp32 else model, data, output, max_new_tokens)
    print(output)


def _check_texts(prompt: str | None, system: str | None) -> None:
    if system is not None and not system.strip():
        raise BadInput(Problem("is empty; give a text, or omit it", "--system"))
    try:
        if prompt is not None:
            PromptTemplate.parse(prompt)
    except ValueError as error:
        raise BadInput(Problem(str(error), "--prompt")) from None


def _finished_run(name: str) -> "FinishedRun | None":
    """Returns None if the name is a model's. ORG/NAME is on the hub, unless ORG is an experiment here."""
    from tunestack.results.best_run import one_run

    path, (first, slash, _) = Path(name).expanduser(), name.partition("/")
    if path.name == MODEL and is_run_folder(path.parent):
        return one_run(str(path.parent))
    if any((path / file).is_file() for file in ("config.json", ADAPTER_CONFIG)) and not is_run_folder(path):
        return None
    experiments = {each.stem for folder in (RUNS, "experiments") for each in Path(folder).glob("*")}
    is_elsewhere = slash and not path.exists() and first not in (RUNS, "experiments", *experiments)
    return None if is_elsewhere else one_run(name)


@contextmanager
def _resumable() -> Iterator[None]:
    """Ends with the exit code of an interruption, at Ctrl-C or SIGTERM."""
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except KeyboardInterrupt:
        print("interrupted; the same command continues", file=sys.stderr)
        raise typer.Exit(EXIT_INTERRUPTED) from None
    finally:
        signal.signal(signal.SIGTERM, earlier)
