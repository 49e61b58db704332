"""Implements the commands on finished runs: `score`, `compare`, `chat`, `merge`, `export` and `push`."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from stacks.workspace import Workspace
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, BadInput, Problem
from trainer.runs.folder import MERGED
from tunestack.commands.options import RUN_HELP, AcceptWorse, Json, MovedBase, RunName, require_train_extra
from tunestack.runs.find import local_folders

if TYPE_CHECKING:
    from trainer.local.conversation import Conversation
    from tunestack.servers.chat import ServedConversation


def merge(
    run: RunName,
    output: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder, for a sweep's best; omitted: merged/ in each run's."),
    ] = None,
    base: MovedBase = None,
    precision: Annotated[
        Literal["bf16", "fp16", "fp32"] | None,
        typer.Option(help="Of the saved weights; omitted: the run's, or fp32 if that loses the update."),
    ] = None,
) -> None:
    """Fold a run's adapter into its base model, check the result, and print its path."""
    from trainer.local.finished import FinishedRun
    from tunestack.results.best_run import one_run
    from tunestack.results.whole_model import merge_run, serving_hint

    require_train_extra()
    folders = local_folders(run)
    if output and len(folders) > 1:
        folders = [one_run(run).folder.path]
    merges: list[tuple[FinishedRun, Path]] = []
    problems: list[Problem] = []
    for folder in folders:
        try:
            finished, target = FinishedRun.at(folder), output or folder / MERGED
            if not finished.is_adapter:
                message = "is a whole model, with no adapter to merge; use it as it is"
                raise BadInput(Problem(message, file=str(finished.folder.model)))
            finished.require_free(target)
            merges.append((finished, target))
        except BadInput as error:
            problems += error.problems
    if problems:
        raise BadInput(*problems)
    for finished, target in merges:
        merge_run(finished, target, base, precision)
        print(target)
        print(serving_hint(target), file=sys.stderr)


def chat(
    run: Annotated[str, typer.Argument(metavar="RUN", help=f"{RUN_HELP} With --env, a server's name.")],
    env: Annotated[
        str | None, typer.Option(metavar="E", help="Talk to a server of this environment.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Print the answer to this and end; - reads the input.")
    ] = None,
    base: Annotated[
        bool, typer.Option("--base", help="Talk to the model as it was before training, to compare.")
    ] = False,
    base_model: MovedBase = None,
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
    """Talk to a run's model on this machine, or to a server through a port-forward."""
    from tunestack.results.chat import answer, begin, converse

    text = sys.stdin.read().removesuffix("\n") if prompt == "-" else prompt
    if text is not None and not text.strip():
        raise BadInput(Problem("is empty; give a text, or omit it to type", "--prompt"))
    conversation: Conversation | ServedConversation
    if env:
        if base or base_model:
            raise BadInput("--base and --base-model are for a run on this machine; omit them, or --env")
        from tunestack.servers import chat

        conversation = chat.ServedConversation(
            Workspace(Path.cwd()).target(env), run, max_new_tokens, temperature
        )
    else:
        from tunestack.results.best_run import one_run

        require_train_extra()
        finished = one_run(run)
        if base_model and not base:
            finished.require_adapter_for("--base-model")
        conversation = begin(finished, base, base_model, max_new_tokens, temperature)
    for file in image or ():
        conversation.attach(file)
    if text is None:
        converse(conversation)
    else:
        answer(conversation, text)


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
    from trainer.local.gguf.outputs import Outputs
    from tunestack.results.best_run import one_run
    from tunestack.results.whole_model import export_run

    require_train_extra()
    finished = one_run(run)
    finished.require_language_model()
    if not accept_worse:
        finished.require_no_worse()
    if base:
        finished.require_adapter_for("--base")
    outputs = Outputs.choose(finished, output, quantize)
    export_run(finished, outputs, quantize, base, max_rows)
    print(outputs.model)


def score(
    run: RunName,
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows to score on; omitted: the run's held-out rows.")
    ] = None,
    scores: Annotated[
        list[str] | None,
        typer.Option("--score", metavar="SCORE", help="One of the scores; omitted: the experiment's."),
    ] = None,
    max_rows: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="How many rows; omitted: eval.max_rows.")
    ] = None,
    system: Annotated[
        bool | None,
        typer.Option(help="Whether data.system applies to --data; omitted: both, for rows like the run's."),
    ] = None,
) -> None:
    """Score a finished run's answers before and after training, and write its predictions."""
    require_train_extra()
    from tunestack.results.score import plan_scoring

    for each in [plan_scoring(folder, data, scores or [], max_rows, system) for folder in local_folders(run)]:
        with redirect_stdout(sys.stderr):  # what a library or a score prints would be taken for the result
            lines = each.run()
        print(*lines, sep="\n")


def compare(
    old: Annotated[str, typer.Argument(metavar="OLD", help=RUN_HELP)],
    new: Annotated[str, typer.Argument(metavar="NEW", help=RUN_HELP)],
    data: Annotated[
        str | None, typer.Option(metavar="FILE", help="Rows to answer; omitted: the held-out rows of NEW.")
    ] = None,
    scores: Annotated[
        list[str] | None,
        typer.Option("--score", metavar="SCORE", help="One of the scores; omitted: those of NEW."),
    ] = None,
    max_rows: Annotated[
        int | None, typer.Option(min=1, max=100_000, help="How many rows; omitted: eval.max_rows of NEW.")
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="For a pull request, without any row's text.")
    ] = False,
    as_json: Json = False,
    gate: Annotated[
        bool, typer.Option("--gate", help="Exit with 1 if NEW is worse, and with 2 if that can't be told.")
    ] = False,
) -> None:
    """Have two runs answer rows that neither was trained on, and say whether NEW is worse than OLD."""
    from trainer.runs.comparison import TOO_FEW, UNCHECKED
    from trainer.runs.verdict import WORSE
    from tunestack.results import comparison_text
    from tunestack.results.best_run import one_run
    from tunestack.results.compare import compare_runs

    if markdown and as_json:
        raise BadInput("give either --markdown or --json, not both")
    require_train_extra()
    with redirect_stdout(sys.stderr):  # what a library or a score prints would be taken for the result
        found = compare_runs(one_run(old), one_run(new), data, scores or [], max_rows)
    if as_json:
        print(json.dumps(comparison_text.as_json(found), indent=2))
    else:
        print(comparison_text.as_markdown(found) if markdown else comparison_text.as_text(found))
    if gate:
        raise typer.Exit(
            {WORSE: EXIT_FAILED, TOO_FEW: EXIT_BAD_INPUT, UNCHECKED: EXIT_BAD_INPUT}.get(found.verdict, 0)
        )


def push(
    run: RunName,
    repository: Annotated[str, typer.Argument(metavar="ORG/NAME", help="It is created if need be.")],
    public: Annotated[bool, typer.Option("--public", help="Let everyone see it; omitted: private.")] = False,
    merged: Annotated[bool, typer.Option("--merged", help="Merge the adapter, and push that.")] = False,
    base: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="The adapter's base on the hub; with --merged, wherever it is."),
    ] = None,
    accept_worse: AcceptWorse = False,
) -> None:
    """Upload a run's model and its card to the Hugging Face Hub, and print its address."""
    from tunestack.results.best_run import one_run
    from tunestack.results.push import push_run

    finished = one_run(run)
    if not accept_worse:
        finished.require_no_worse()
    if merged or base:
        finished.require_adapter_for("--merged" if merged else "--base")
        require_train_extra()
    print(push_run(finished, repository, public, merged, base))
