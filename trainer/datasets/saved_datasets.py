"""Finds the rows of a folder that `datasets`' `save_to_disk` wrote, by the lists that it keeps of them."""

import json
from pathlib import Path, PurePosixPath

from trainer.errors import BadInput, Problem
from trainer.sources.data_files import SAVED_STATE

SAVED_SPLITS = "dataset_dict.json"
SAVE_AGAIN = "copy the whole folder, or save the data set again"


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
