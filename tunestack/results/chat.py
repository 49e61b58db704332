"""Lets a person or a script talk to a finished run's model, or to a server."""

import sys
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from trainer.errors import BadInput
from trainer.local.finished import FinishedRun, quiet_libraries

if TYPE_CHECKING:
    from trainer.chat.parser import Answer
    from trainer.local.conversation import Conversation
    from tunestack.servers.chat import ServedAnswer, ServedConversation

CLEAR, EXIT, IMAGE = "/clear", "/exit", "/image"


def begin(
    run: FinishedRun, before: bool, moved: str | None, new_tokens: int, temperature: float
) -> "Conversation":
    run.require_language_model()
    quiet_libraries()
    with redirect_stdout(sys.stderr):  # what a library prints would be taken for the answer
        from trainer.local.conversation import conversation_with

        return conversation_with(run, before, moved, new_tokens, temperature)


def answer(conversation: "Conversation | ServedConversation", text: str) -> None:
    """Streams the answer to standard output, which gets nothing else, and its reasoning to standard error."""
    thought, said = _TextPrinter(sys.stderr), _TextPrinter(sys.stdout)

    def show(so_far: "Answer | ServedAnswer") -> None:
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


def converse(conversation: "Conversation | ServedConversation") -> None:
    """Answers each line of standard input. At a terminal, a mistake or Ctrl-C ends only that answer."""
    at_terminal = sys.stdin.isatty()
    if not conversation.is_chat:
        print("This model has no chat template, so it continues each line on its own.", file=sys.stderr)
    if at_terminal:
        print(f"{CLEAR} forgets the conversation, and {EXIT} or Ctrl-D ends it.", file=sys.stderr)
        if conversation.takes_images:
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
