"""Takes one rank through a run of `task: generate`, from its recipe to its answers."""

import os
from importlib.metadata import version
from pathlib import Path
from typing import Any

from trainer import activity, variables
from trainer.chat.parser import ResponseParser
from trainer.checkpoints.answers import AnswerStore
from trainer.datasets.answer_files import JsonLinesFile
from trainer.datasets.prompts import PromptFormat, PromptReader
from trainer.datasets.rows import counted
from trainer.distributed import interruption, ranks, watchdog
from trainer.errors import BadInput, Problem
from trainer.generate import lines
from trainer.generate.loop import AnswerRecorder, GenerationLoop
from trainer.generate.result import write_result
from trainer.generate.selection import KEY, AnswerSelector
from trainer.generate.teacher import Teacher
from trainer.inference.scoring.judge.client import JudgeClient, JudgeUnavailable
from trainer.inference.scoring.judge.start import checked_judge
from trainer.inference.scoring.scores import Scorer
from trainer.model import weights
from trainer.runs.folder import Description, RunFolder
from trainer.sources import remote_inputs
from trainer.sources.locations import local_path
from trainer.spec import Recipe
from trainer.spec.inputs import require_unchanged
from trainer.storage import storage_for

LIBRARIES = "bitsandbytes", "peft", "torch", "transformers"
PROGRESS_ROWS = 2**16  # between two lines, while the rows are checked


def run(recipe: Recipe, folder: RunFolder, scratch: Path) -> None:
    if problems := list(recipe.problems()):
        raise BadInput(*problems)
    folder.start = ranks.on_first(lambda: folder.start)  # only the first node's launcher knows it
    storage = storage_for(folder)
    store = AnswerStore(storage, scratch) if ranks.rank() == 0 else None
    earlier = Description(ranks.on_first(lambda: store.description if store else {}))
    if earlier and earlier.run != folder.run:
        raise BadInput(f"{folder.path} holds the answers of {earlier.run}; choose another folder")
    ranks.on_first(lambda: require_unchanged(recipe, local_path))
    judge = checked_judge(recipe, folder)
    teacher = Teacher.find(recipe, earlier)
    # Before the rows are read, so that an edit in between can't pass for what was answered.
    inputs = earlier.get("inputs") or ranks.on_first(lambda: remote_inputs.record_of(recipe))
    reader = PromptReader(str(recipe.data.prompts), PromptFormat.of_experiment(recipe.data))
    selector = AnswerSelector(recipe.generate, _scorer(recipe, teacher.tokenizer, judge))
    found = earlier or ranks.on_first(lambda: _checked_rows(teacher, reader, selector))
    rows, column = found["steps"], found["answer_column"]

    if missing := ranks.on_first(lambda: store.missing(rows) if store else []):
        left = sum(map(len, missing))
        ranks.say(
            f"continuing after {rows - left:,} rows" if left < rows else f"answering {counted(rows, 'row')}"
        )
        answerer, recorder = teacher.load(), None
        if store:
            store.description = _description(recipe, folder, teacher, earlier)
            store.description |= {"inputs": inputs, "steps": rows, "answer_column": column}
            folder.describe(store.description)
            recorder = AnswerRecorder(recipe, folder, store, selector, lines.LineWriter(recipe, column), rows)
        parser = ResponseParser(teacher.tokenizer)
        _answer(
            GenerationLoop(recipe, reader, teacher.encoder(), parser, answerer, selector, recorder), missing
        )
    ranks.on_first(lambda: write_result(storage, store, scratch) if store else None)
    watchdog.retire()


def _scorer(recipe: Recipe, tokenizer: Any, judge: JudgeClient | None) -> Scorer:
    try:
        return Scorer([recipe.generate.score] if recipe.generate.score else [], [], tokenizer, judge)
    except BadInput as error:
        raise BadInput(*(Problem(each.message, KEY, each.file) for each in error.problems)) from None


def _checked_rows(teacher: Teacher, reader: PromptReader, selector: AnswerSelector) -> dict[str, Any]:
    """Reads every row, and returns the keys of run.json that follow from them."""

    def progress(rows: int) -> None:
        if rows % PROGRESS_ROWS == 0:
            ranks.say(f"checked {rows:,} rows")

    file = JsonLinesFile(reader)
    checked = teacher.encoder().check(reader, file.admit, progress, selector.unscorable)
    for name, note in reader.notes.items():
        ranks.say(f"{name}: {note}")
    return {"steps": checked.rows, "answer_column": file.free_column(lines.SUFFIXES)}


def _description(recipe: Recipe, folder: RunFolder, teacher: Teacher, earlier: Description) -> dict[str, Any]:
    """Returns fields of run.json. The weights must have been loaded, or the hub's wouldn't be here."""
    return {
        "run": folder.run,
        "recipe": recipe.model_dump(mode="json", exclude_defaults=True),
        "model_revision": teacher.origin.source.revision,
        "weights": earlier.weights or weights.record_of(teacher.origin.sources),
        "precision": teacher.precision,
        "versions": {library: version(library) for library in LIBRARIES},
        "device": ranks.device().type,
        "hardware": os.environ.get(variables.HARDWARE),
        "world_size": ranks.world_size(),
    }


def _answer(loop: GenerationLoop, missing: list[range]) -> None:
    interruption.worth_saving.set()
    watchdog.training.set()
    try:
        with loop.answerer.model.get_input_embeddings().register_forward_pre_hook(activity.pulse):
            loop.answer(missing)
    except interruption.Interrupted as error:
        ranks.gather(None)  # A rank that left now would end the first one's saving.
        why = f"{error}, so the run " if isinstance(error, JudgeUnavailable) else ""
        raise interruption.Interrupted(f"{why}stopped; start it again to answer the remaining rows") from None
    finally:
        watchdog.training.clear()
