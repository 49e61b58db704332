"""Decides how `tunestack score --data` reads a file, which may or may not be like the run's own rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from trainer.datasets.files import listing
from trainer.datasets.reader import RowReader
from trainer.datasets.schemas import Example
from trainer.errors import BadInput
from trainer.spec import Data, Recipe
from trainer.spec.training import Images

SAMPLED_ROWS = 1000  # that are looked at to decide
SHOWN_CHARACTERS = 60


@dataclass(frozen=True)
class Reading:
    """One way to read and prompt the rows of the file that `score --data` names."""

    recipe: Recipe
    description: str
    """What applied, for the output."""
    suffix: str = ""
    """Of the predictions' file."""


def readings(recipe: Recipe, file: str, system: bool | None) -> list[Reading]:
    """`system` says whether the run's system prompt applies. Where the file can't tell, both are scored."""
    task, data, examples = _fitting(recipe, file)
    is_mapped = bool(data.prompt or data.columns.model_dump(exclude_none=True))
    has_images = any(example.images for example in examples)
    changes = {"task": task, "images": recipe.images if has_images else Images()}
    columns = f"{file}, read by {'the columns of the run' if is_mapped else 'its own columns'}"

    def reading(prompt: str | None, said: str, suffix: str = "") -> Reading:
        own = data.model_copy(update={"system": prompt})
        return Reading(recipe.model_copy(update=changes | {"data": own}), f"{columns}, {said}", suffix)

    own = recipe.data.system
    if system and not own:
        raise BadInput("--system: the run has no data.system; omit it")
    if examples and all(example.prompt[:1] and example.prompt[0]["role"] == "system" for example in examples):
        return [reading(own if system is not False else None, "with each row's own system prompt")]
    without = reading(None, "with no system prompt of the run's")
    if not own or system is False or all(example.template == "never" for example in examples):
        return [without]
    shown = own if len(own) <= SHOWN_CHARACTERS else f"{own[:SHOWN_CHARACTERS]}..."
    with_it = reading(own, f"with the run's system prompt, {shown!r}")
    if system:
        return [with_it]
    if not is_mapped and all(_mappings(recipe.data)):  # The task's rows have other columns.
        return [without]
    return [with_it, reading(None, "without it", "-no-system")]


def _mappings(data: Data) -> list[dict[str, object]]:
    """Returns the `columns` and the `prompt` of each of the run's entries, where they are set."""
    found: list[dict[str, object]] = []
    for source in data.sources("eval") + data.sources("train"):
        columns, prompt = data.columns_of(source), data.prompt_of(source)
        is_mapped = prompt or columns.model_dump(exclude_none=True)
        found.append({"columns": columns, "prompt": prompt} if is_mapped else {})
    return found


def _fitting(recipe: Recipe, file: str) -> tuple[str, Data, list[Example]]:
    """Returns the first shape that the file's rows have, or else the run's, whose errors say what lacks."""
    own = recipe.data
    plain = Data(train=(file,), eval=(file,), chat_template=own.chat_template, train_on=own.train_on)
    plain = plain.model_copy(update={"ignore_columns": own.ignore_columns})
    shapes = [(recipe.task, plain.model_copy(update=mapping)) for mapping in filter(None, _mappings(own))]
    shapes += [(task, plain) for task in dict.fromkeys([recipe.task, "sft", "dpo"])]
    encodings = dict.fromkeys([None, *map(own.encoding_of, own.sources("eval") + own.sources("train"))])
    for task, data in shapes:
        fitting = None
        for encoding in encodings:  # UTF-8 comes first, since the others take any bytes.
            encoded = data.model_copy(update={"encoding": encoding})
            reader = RowReader(encoded, task, "eval")
            rows = _examples(reader, file, encoding)
            if examples := list(islice(rows, SAMPLED_ROWS)):
                fitting = task, encoded, examples
                if len(encodings) == 1 or (all(rows) and not reader.problems):
                    break
        # A table that lacks one of the run's columns would pass for plain text, if it has a column `text`.
        if fitting and not (all(_mappings(own)) and data is plain and fitting[2][0].text_keys):
            return fitting
    return *shapes[0], []


def _examples(reader: RowReader, file: str, encoding: str | None) -> Iterator[Example]:
    try:
        for each in listing(file, "eval", encoding=encoding).files:
            yield from (example for _, _, example in reader.examples(each))
    except BadInput as error:
        reader.problems += error.problems
