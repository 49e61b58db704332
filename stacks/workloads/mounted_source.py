"""Ships the trainer's standard-library programs in ConfigMaps, to run in any image with Python."""

from dataclasses import dataclass
from pathlib import Path

import trainer
from stacks.workloads.workload import Manifest


@dataclass(frozen=True)
class MountedProgram:
    """One of the trainer's programs, as files that a pod mounts."""

    folder: str
    """Its folder in trainer/."""
    mount: str
    """Where a pod has it. Python runs a folder's __main__.py, with the folder on its path."""
    needs: tuple[str, ...]
    """Globs for the other files of trainer/ that it needs."""

    def files(self) -> dict[str, str]:
        """Returns the texts by their paths under the mount."""
        package = Path(trainer.__file__).parent
        patterns = *self.needs, f"{self.folder}/*.py"
        paths = [path for pattern in patterns for path in sorted(package.glob(pattern))]
        texts = {path.relative_to(package.parent).as_posix(): path.read_text("utf-8") for path in paths}
        main = texts.pop(f"trainer/{self.folder}/__main__.py")
        return {"__main__.py": main, "trainer/__init__.py": "", **texts}

    def config_map_data(self) -> dict[str, str]:
        return {_key(path): text for path, text in self.files().items()}

    def volume(self, name: str, config_map: str) -> Manifest:
        items = [{"key": _key(path), "path": path} for path in self.files()]
        return {"name": name, "configMap": {"name": config_map, "items": items}}


def _key(path: str) -> str:
    return path.replace("/", ".")


LAUNCHER = MountedProgram(
    "launch",
    "/etc/tunestack/launcher",
    ("activity.py", "errors.py", "location.py", "variables.py", "runs/*.py", "launch/sshd_config"),
)
SUPERVISOR = MountedProgram(
    "supervisor",
    "/etc/tunestack/supervisor",
    (
        "errors.py",
        "variables.py",
        *(f"runs/{name}.py" for name in ("__init__", "ending", "notification", "time_limit", "webhook")),
    ),
)
