"""Answers the rows of a file on this machine, and writes them with their answers to a new file."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from trainer.chat.parser import ResponseParser
from trainer.datasets.answer_files import ANSWER, AnswerFile, format_of_output
from trainer.datasets.answer_log import AnswerLog
from trainer.datasets.prompts import PromptReader
from trainer.datasets.rows import counted
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.inference.prediction import answer_rows
from trainer.local.prompted import PromptedModel
from trainer.local.staging import require_new, scratch_in
from trainer.runs.folder import storage_fault

UNFINISHED = ".unfinished"  # ends the name of the log beside the output
PROGRESS_SECONDS = 5
# oneDNN and torch each keep 1,024 CPU kernels by their shapes, and each batch brings new shapes.
KERNEL_CACHES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64", "LRU_CACHE_CAPACITY": "64"}


def predict(model: PromptedModel, data: str, output: Path, new_tokens: int | None) -> None:
    """Checks every row before it loads the weights, and continues the output's log if there is one."""
    for name, size in KERNEL_CACHES.items():
        os.environ.setdefault(name, size)
    reader, encoder, budget = PromptReader(data, model.form), model.encoder(), model.budget(new_tokens)
    file = format_of_output(output)(reader)
    checked = encoder.check(reader, file.admit, _progress(lambda rows: f"checked {rows:,} rows"))
    for name, note in reader.notes.items():
        ranks.say(f"{name}: {note}")
    if file.answer_column != ANSWER:
        ranks.say(f"the rows keep their own '{ANSWER}', and the model's is in '{file.answer_column}'")
    inputs = {
        "another model": model.fingerprint(),
        "other data": checked.records,
        "another prompt, system prompt or image": checked.prompts,
        "another --max-new-tokens": repr(budget),
        "another precision": model.precision,
    }
    unfinished = output.with_name(output.name + UNFINISHED)
    with _writing_to(output.parent), AnswerLog.open(unfinished, inputs) as log:
        if log.count:
            ranks.say(f"continuing after {log.count:,} of {counted(checked.rows, 'row')}")
        if log.count < checked.rows:
            ranks.say(f"loading {model.name}, to answer {counted(checked.rows - log.count, 'row')}")
            progress = _progress(lambda rows: f"answered {rows:,} of {checked.rows:,} rows")
            answer_rows(model.load(), ResponseParser(model.tokenizer), reader, encoder, budget, log, progress)
        _write(file, reader, log, output)
        _summarise(reader, log)
        unfinished.unlink()


@contextmanager
def _writing_to(folder: Path) -> Iterator[None]:
    """Makes the folder, and explains a full disk."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        message = f"can't be written to ({error.strerror}); choose another place"
        raise BadInput(Problem(message, file=str(folder))) from None
    try:
        yield
    except OSError as error:
        if not storage_fault(error):
            raise
        raise SystemExit(f"error: {folder}: {error}; mend that, and the same command continues") from None


def _write(file: AnswerFile, reader: PromptReader, log: AnswerLog, output: Path) -> None:
    """The output appears whole, or not at all."""
    reader.require_unchanged()
    with scratch_in(output.parent) as scratch:
        file.write(staged := scratch / output.name, (answer.text for answer in log))
        reader.require_unchanged()
        with staged.open("rb") as written:  # The log is about to be removed.
            os.fsync(written.fileno())
        require_new(output)
        staged.rename(output)


def _summarise(reader: PromptReader, log: AnswerLog) -> None:
    ranks.say(f"answered {counted(log.count, 'row')}")
    if cut_off := sum(answer.cut_off for answer in log):
        first = next(row for row, answer in zip(reader, log, strict=True) if answer.cut_off)
        where = f"first: {first.file.name}:{first.line}"
        ranks.say(f"warning: {counted(cut_off, 'answer')} ran out of room ({where}); raise --max-new-tokens")


def _progress(line: Callable[[int], str]) -> Callable[[int], None]:
    shown, most = time.monotonic(), 0

    def show(rows: int) -> None:
        nonlocal shown, most
        if rows > most and time.monotonic() - shown > PROGRESS_SECONDS:
            shown = time.monotonic()
            ranks.say(line(rows))
        most = max(most, rows)

    return show
