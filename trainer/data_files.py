"""Which of a folder's files hold rows, going by their names."""

import re
from pathlib import PurePosixPath

FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".txt")
EVAL_SPLITS = ("validation", "valid", "val", "dev", "eval", "test")
NOT_DATA = re.compile(
    r"(^|/)(\.|__|~\$|(readme|licen[cs]e|notice|dataset_infos?|dataset_dict)\.[^/]*$)", re.I
)


def format_of(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(".gz")).suffix


def is_data_file(name: str) -> bool:
    return format_of(name) in FORMATS and not NOT_DATA.search(name)


def in_split(name: str, split: str) -> bool:
    return bool(re.search(rf"(^|[^a-z]){re.escape(split.lower())}([^a-z]|$)", name.lower()))


def split_files(names: list[str], key: str) -> list[str]:
    """Of a folder that holds several splits, the files for `train` or for `eval`: tests aren't trained on."""
    others = [name for name in names if not in_split(name, "train")]
    held_out = [found for split in EVAL_SPLITS if (found := [n for n in others if in_split(n, split)])]
    if len(others) == len(names) or not held_out:
        return names
    return held_out[0] if key == "eval" else [n for n in names if not any(n in found for found in held_out)]
