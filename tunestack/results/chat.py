"""Loads a finished run's model, and lets a person or a script talk to it."""

import atexit
import shutil
import sys
import tempfile
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from trainer.errors import BadInput, Problem
from trainer.runs.folder import ROWS
from tunestack.results.finished import FinishedRun, quiet_libraries

if TYPE_CHECKING:
    from trainer.chat.parser import Answer
    from trainer.local.conversation import Conversation
    from trainer.model.origin import Origin

CLEAR, EXIT, IMAGE = "/clear", "/exit", "/image"


def begin(
    run: FinishedRun, before: bool, moved: str | None, new_tokens: int, temperature: float
) -> "Conversation":
    """`before` takes the model that the run began with. It gets the run's template and system prompt too."""
    run.require_language_model()
    quiet_libraries()
    with redirect_stdout(sys.stderr):  # what a library prints would be taken for the answer
        from trainer.card.saved import Prompting
        from trainer.local.conversation import Conversation
        from trainer.model.trained import load_to_generate, saved_tokenizer
        from trainer.tokenize.image_encoder import ImageEncoder

        trained = _origin(run, str(run.folder.model.absolute()), None, moved)
        origin = _before_training(run, trained, moved) if before else trained
        if before:
            run.require_start(origin.source)
        print(f"Loading {origin.source.name if before else run.name}")
        tokenizer = saved_tokenizer(trained, run.settings.trust_remote_code)
        model = load_to_generate(origin, run.settings, run.description.precision)
        options = dict(Prompting.of(run.settings, run.folder.path / ROWS).template_arguments)
        image_encoder = None
        if origin.vision:
            atexit.register(shutil.rmtree, folder := Path(tempfile.mkdtemp(prefix="tunestack-chat-")))
            image_encoder = ImageEncoder.find(trained.processors, tokenizer, {}, folder)
        return Conversation(model, tokenizer, options, new_tokens, temperature, image_encoder)


def _before_training(run: FinishedRun, trained: "Origin", moved: str | None) -> "Origin":
    """That is the experiment's `model`, which may itself be an adapter."""
    model = run.description.recipe.get("model")
    if not (model or moved or trained.adapter):
        raise BadInput(Problem("the run doesn't say which model it began with; add --base-model", "--base"))
    if not model:
        return _origin(run, moved or trained.base.path, None if moved else trained.base.revision, None)
    try:
        first = _origin(run, model, run.description.model_revision, moved)
    except BadInput:
        if not moved:
            raise
    else:
        if first.adapter or not moved:
            return first
    return _origin(run, moved, None, None)


def _origin(run: FinishedRun, model: str, revision: str | None, base: str | None) -> "Origin":
    from trainer.model.origin import find_origin

    try:
        return find_origin(model, run.settings.trust_remote_code, revision, base)
    except BadInput as error:
        causes = [problem for problem in error.problems if "--base" not in problem.message]
        raise BadInput(*causes, "if the base model has moved, give its place with --base-model") from None


def answer(conversation: "Conversation", text: str) -> None:
    """Streams the answer to standard output, which gets nothing else, and its reasoning to standard error."""
    thought, said = _TextPrinter(sys.stderr), _TextPrinter(sys.stdout)

    def show(so_far: "Answer") -> None:
        if not said.shown:
            thought.extend(so_far.reasoning)
        if so_far.text:
            thought.end()
            said.extend(so_far.text)

    with redirect_stdout(sys.stderr):
        whole = conversation.answer(text, show)
    if not whole.text.startswith(said.shown):  # What looked like its text turned out to be reasoning.
        said.end()
        said = _TextPrinter(sys.stdout)
    show(whole)
    thought.end()
    print(flush=True)
    if whole.cut_off:
        print("warning: the answer was cut off; raise --max-new-tokens", file=sys.stderr)


@dataclass
class _TextPrinter:
    """A printer of a text that grows, which writes only what is new."""

    file: TextIO
    shown: str = ""
    is_open: bool = False

    def extend(self, text: str) -> None:
        if text.startswith(self.shown) and text != self.shown:
            print(text.removeprefix(self.shown), end="", file=self.file, flush=True)
            self.shown, self.is_open = text, True

    def end(self) -> None:
        if self.is_open:
            print(file=self.file, flush=True)
            self.is_open = False


def converse(conversation: "Conversation") -> None:
    """Answers each line of standard input. At a terminal, a mistake or Ctrl-C ends only that answer."""
    at_terminal = sys.stdin.isatty()
    if not conversation.template:
        print("This model has no chat template, so it continues each line on its own.", file=sys.stderr)
    if at_terminal:
        print(f"{CLEAR} forgets the conversation, and {EXIT} or Ctrl-D ends it.", file=sys.stderr)
        if conversation.image_encoder:
            print(f"{IMAGE} PATH adds an image to your next line.", file=sys.stderr)
    while True:
        print("> " if at_terminal else "", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        if not line or line.strip() == EXIT:
            return
        if line.strip() == CLEAR:
            conversation.history.clear()
            conversation.attached.clear()
        elif line.strip():
            try:
                if line.startswith(f"{IMAGE} "):
                    conversation.attach(Path(line.removeprefix(IMAGE).strip().strip("'\"")).expanduser())
                else:
                    answer(conversation, line.rstrip("\r\n"))
            except (BadInput, KeyboardInterrupt) as error:
                if not at_terminal:
                    raise
                print(error, file=sys.stderr)
