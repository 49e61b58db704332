"""Tells which of a folder's files hold rows, and of which split: by their names, or `save_to_disk`."""

import json
import re
from collections.abc import Set
from pathlib import Path, PurePosixPath

from trainer.errors import BadInput, Problem

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".txt", ".md")
SAVED_STATE = "state.json"  # of `save_to_disk`
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
NOT_DATA = re.compile(
    r"(^|/)(\.|__|~\$|(readme|licen[cs]e|notice|dataset_infos?|dataset_dict)\.[^/]*$)", re.I
)

_HELD_OUT = (*EVAL_SPLITS[:-1], "evaluation", "test", "testing", "tests", "held.?out", "hold.?out")
_SPLIT = rf"(?:{'|'.join(f'({name})' for name in _HELD_OUT)})(?:[ _-]?(?:set|data|split))?"
_WHOLE_NAME = re.compile(
    rf"(?:^|/)(?:split=)?{_SPLIT}(?:[ _.-]?\d+(?:-of-\d+)?(?:-[0-9a-f]+)?)?(?:/|\.)", re.I
)
_WORD = re.compile(rf"(?:^|[^a-z]){_SPLIT}(?![a-z])", re.I)
_TRAINING = re.compile(r"(?<![a-z])train(ing)?(set|data)?(?![a-z])", re.I)
_ALSO_A_TOPIC = re.compile(
    r"(?<![a-z])(training|testing|tests|dev|evaluation)(?![a-z]|.?(set|data|split))", re.I
)
SAVED_SPLITS = "dataset_dict.json"
SAVE_AGAIN = "copy the whole folder, or save the data set again"


def format_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def not_data(names: list[str]) -> dict[str, str]:
    """Returns the files that hold no rows, each with the reason."""
    saved = {PurePosixPath(name).with_name(SAVED_STATE) for name in names if name.endswith(".arrow")}
    reasons = {}
    for name in names:
        path = PurePosixPath(name)
        if NOT_DATA.search(name) or path in saved:
            reasons[name] = "it is hidden, or describes the data"
        elif path.match("cache-*.arrow"):
            reasons[name] = "it is a cache of the datasets library"
        elif format_of(name) not in FORMATS:
            reasons[name] = "it isn't in a known format"
    return reasons


def in_split(name: str, split: str) -> bool:
    return bool(re.search(rf"(^|[^a-z]){re.escape(split.lower())}([^a-z]|$)", name.lower()))


def split_files(
    names: list[str], key: str, trained_on: bool = False, prose: Set[str] = frozenset()
) -> list[str]:
    """Picks a folder's files for `train` or for `eval`, so that test files aren't trained on.

    A folder that has no training file, and isn't `trained_on` either, is all for `eval`.
    """
    ranks = _held_out(names, prose)
    if key == "eval":
        has_splits = trained_on or any(_TRAINING.search(name) for name in names)
        best = min(ranks.values(), default=None) if has_splits else None
        return [name for name, rank in ranks.items() if rank == best] or names
    return [name for name in names if name not in ranks] or names


def notes(names: list[str], prose: Set[str]) -> list[str]:
    """Returns the plain text that lies beside files of rows. A `.txt` may be a split that those lack."""
    held_out = _held_out(names, prose)
    sides = {name in held_out for name in names if name not in prose}
    return [n for n in names if n in prose and sides and (format_of(n) == ".md" or (n in held_out) in sides)]


def exported(names: list[str], prose: Set[str]) -> list[str]:
    """Returns the workbooks that have a file of rows of the same name, which would be their rows again."""
    stems = {_stem(name) for name in names if format_of(name) != ".xlsx" and name not in prose}
    return [name for name in names if format_of(name) == ".xlsx" and _stem(name) in stems]


def documents(names: list[str], prose: Set[str]) -> set[str]:
    """Returns the plain text that is a row a file: all but an only file, and files such as `train.txt`."""
    held_out = _held_out(names, prose)
    topics = {_topic(name, _WORD) for name in held_out}

    def is_split(name: str) -> bool:
        pattern = _WORD if name in held_out else _TRAINING
        topic = _topic(name, pattern)
        is_plain = not topic and not _ALSO_A_TOPIC.search(name)
        return bool(pattern.search(PurePosixPath(name).name)) and (is_plain or topic in topics)

    return {name for name in names if name in prose and len(names) > 1 and not is_split(name)}


def _held_out(names: list[str], prose: Set[str]) -> dict[str, tuple[bool, int]]:
    """Ranks the held-out files. The lowest rank is the one to evaluate on.

    A split's name is a file's or a folder's whole name. It is a word in a name only beside a training file.
    A document may be about testing, so plain text needs its counterpart for training, unless it is a `.txt`
    that stands out, as `test.txt` does beside one other file.
    """
    training, every = {name for name in names if _TRAINING.search(name)}, set(names)
    unmarked = sum(name not in training and not _WORD.search(name) for name in names)
    topics = {_topic(name, _TRAINING) for name in training}
    sure_topics = {_topic(name, _TRAINING) for name in training if not _ALSO_A_TOPIC.search(name)}
    beside_training, ranks = bool(training - prose), {}
    for name in names:
        whole = _WHOLE_NAME.search(name)
        if name in training or not (found := whole or _WORD.search(name)):
            continue
        has_twin = _WORD.sub("", name) in every
        if name not in prose:
            is_held_out = bool(whole) or beside_training or has_twin
        else:
            is_clear, is_folder = not _ALSO_A_TOPIC.search(found[0]), found[0].endswith("/")
            counterparts = topics if not unmarked or (is_clear and is_folder) else sure_topics
            stands_out = has_twin or (bool(whole) and (is_folder or unmarked <= 1))
            is_held_out = _topic(name, _WORD) in counterparts
            is_held_out |= is_clear and stands_out and format_of(name) == ".txt"
        if is_held_out:
            ranks[name] = not whole, found.lastindex or 0
    return ranks


def _topic(name: str, split: re.Pattern[str]) -> str:
    """Returns the letters of a path up to the part that names a split, without that word."""
    before, _, after = split.sub("\0", _stem(name), count=1).partition("\0")
    return "".join(filter(str.isalpha, before + after.partition("/")[0].replace("-of-", "")))


def _stem(name: str) -> str:
    return name.lower().removesuffix(".gz").removesuffix(format_of(name))


def leftovers(folder: Path, names: list[str], location: str) -> set[str]:
    """Returns the shards and splits that an earlier save left. Refuses a save that lacks any of its own."""
    found, problems, every = set[str](), list[Problem](), set(names)
    saved = {PurePosixPath(name).parent for name in names if name.endswith((".arrow", "dataset_info.json"))}
    for index in map(PurePosixPath, names):
        is_state = index.name == SAVED_STATE and index.parent in saved
        if not is_state and index.name != SAVED_SPLITS:
            continue
        try:
            content = json.loads((folder / index).read_bytes())
            if is_state:
                members = [index.parent / shard["filename"] for shard in content["_data_files"]]
            else:
                members = [index.parent / split / SAVED_STATE for split in content["splits"]]
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            problems.append(Problem(f"can't be read; {SAVE_AGAIN}", file=f"{location}/{index}"))
            continue
        missing = (member for member in members if str(member) not in every)
        problems += [Problem(f"is missing; {SAVE_AGAIN}", file=f"{location}/{each}") for each in missing]
        shards = (PurePosixPath(name) for name in names if name.endswith(".arrow"))
        if is_state:
            found |= {str(each) for each in shards if each.parent == index.parent and each not in members}
        else:
            inside = (each for each in shards if each.parent != index.parent == each.parent.parent)
            found |= {str(each) for each in inside if each.with_name(SAVED_STATE) not in members}
    if problems:
        raise BadInput(*problems)
    return found
