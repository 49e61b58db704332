"""Writes trainer/requirements.txt from Pipfile.lock. Run it after each change of the lock."""

import json
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILE = ROOT / "trainer/requirements.txt"
ONLY_TO_DEPLOY = ("cdktf", "constructs", "jsii", "kubernetes", "py-rattler")


def requirements() -> str:
    locked = json.loads((ROOT / "Pipfile.lock").read_text())["default"]
    versions = {name: entry["version"] for name, entry in locked.items() if "version" in entry}
    versions["torch"] = tomllib.loads((ROOT / "Pipfile").read_text())["packages"]["torch"]
    lines = ["# The image's packages. Written by scripts/image_requirements.py from Pipfile.lock."]
    lines += [name + versions[name] for name in sorted(versions) if not name.startswith(ONLY_TO_DEPLOY)]
    return "\n".join([*lines, ""])


if __name__ == "__main__":
    FILE.write_text(requirements())
