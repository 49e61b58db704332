"""Implements `tunestack data`, which shows an experiment's rows as the model sees them."""

import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from stacks.workspace import Workspace
from trainer import variables
from trainer.errors import BadInput
from tunestack.commands.extra import require_train_extra
from tunestack.commands.options import ExperimentName, Overrides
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
    require_train_extra()
    if swept:
        print(
            f"Showing the sweep's first run ({run.swept_text}); choose another with --set.", file=sys.stderr
        )
    os.environ[variables.PATHS] = json.dumps(local_paths(run, to_train=False))

    from rich.console import Console

    from trainer.chat.tokenizer import load_tokenizer
    from trainer.chat.untrained import config_of
    from trainer.sizing.lengths import width_of
    from trainer.sources.locations import resolve_model
    from trainer.spec import defaults
    from trainer.spec.training import chosen_in_words
    from trainer.tokenize.account import account
    from trainer.train.rows import RunRows
    from tunestack.data_view import view

    recipe, source = run.recipe, resolve_model(run.recipe.model)
    tokenizer, config = load_tokenizer(recipe, source), config_of(source)
    with tempfile.TemporaryDirectory(prefix="tunestack-data-") as cache:
        rows_of = RunRows(source, config, [source], tokenizer, Path(cache))
        prepared, _ = rows_of.prepare(recipe, {"chooses": False})
        lines = account(prepared) + chosen_in_words(
            defaults.choose(recipe, len(prepared.train), width_of(config))
        )
        if as_json:
            print(*lines, sep="\n", file=sys.stderr)
            for row in prepared.train:
                print(json.dumps(row))
        else:
            options = run.recipe.trl_arguments.get("chat_template_kwargs")
            Console(highlight=False).print(view(prepared, tokenizer, rows, lines, options), soft_wrap=True)
