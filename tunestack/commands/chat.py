"""Implements `tunestack chat`, which talks to a finished run's model."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from trainer.errors import BadInput, Problem
from tunestack.commands.extra import require_train_extra
from tunestack.commands.options import RunName


def chat(
    run: RunName,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Print the answer to this and end; - reads the input.")
    ] = None,
    base: Annotated[
        bool, typer.Option("--base", help="Talk to the model as it was before training, to compare.")
    ] = False,
    base_model: Annotated[
        str | None, typer.Option(metavar="MODEL", help="The base model, if it has moved.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens in an answer.")] = 512,
    temperature: Annotated[
        float, typer.Option(min=0, max=10, help="0 answers greedily, as scoring does.")
    ] = 0,
    image: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE", exists=True, dir_okay=False, help="An image for the first question; repeatable."
        ),
    ] = None,
) -> None:
    """Talk to a run's model on this machine."""
    from tunestack.results.chat import answer, begin, converse
    from tunestack.results.finished import one_run

    require_train_extra()
    finished = one_run(run)
    if base_model and not base:
        finished.require_adapter_for("--base-model")
    text = sys.stdin.read().removesuffix("\n") if prompt == "-" else prompt
    if text is not None and not text.strip():
        raise BadInput(Problem("is empty; give a text, or omit it to type", "--prompt"))
    conversation = begin(finished, base, base_model, max_new_tokens, temperature)
    for file in image or ():
        conversation.attach(file)
    if text is None:
        converse(conversation)
    else:
        answer(conversation, text)
