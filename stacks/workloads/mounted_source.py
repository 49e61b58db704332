"""Ships one of the trainer's standard-library programs in a ConfigMap, to run in any image with Python."""

from collections.abc import Iterable
from pathlib import Path

import trainer
from stacks.workloads.workload import Manifest


def files(program: str, *others: str) -> dict[str, str]:
    """Returns the texts of the folder `program` and of the globs `others` in trainer/, by mounted path."""
    package = Path(trainer.__file__).parent
    paths = [path for pattern in (*others, f"{program}/*.py") for path in sorted(package.glob(pattern))]
    texts = {path.relative_to(package.parent).as_posix(): path.read_text("utf-8") for path in paths}
    return {"__main__.py": texts.pop(f"trainer/{program}/__main__.py"), "trainer/__init__.py": "", **texts}


def config_map_data(texts: dict[str, str]) -> dict[str, str]:
    return {_key(path): text for path, text in texts.items()}


def volume(name: str, config_map: str, paths: Iterable[str]) -> Manifest:
    items = [{"key": _key(path), "path": path} for path in paths]
    return {"name": name, "configMap": {"name": config_map, "items": items}}


def _key(path: str) -> str:
    return path.replace("/", ".")
