"""Builds the pod's command, which first checks that a pinned image's trainer isn't too old for it."""

from stacks.config.target import Target
from stacks.workloads.workload import Workload
from trainer import PROTOCOL, variables
from trainer.errors import EXIT_BAD_INPUT
from trainer.launch.options import LauncherOptions
from trainer.runs.ending import Ending
from trainer.runs.folder import ENDED_JSON, RESULT_JSON

TOO_OLD = (
    "the environment's `image` is too old for this release; build it again from its trainer/, and set it"
)
# It may run in any release's image, so it asks the trainer for nothing but its number.
CHECK = f"""\
import os, pathlib, sys, trainer
folder = pathlib.Path(os.environ[{variables.OUTPUT!r}])
if getattr(trainer, "PROTOCOL", 0) < {PROTOCOL} and not (folder / {RESULT_JSON!r}).exists():
    print({f"error: {TOO_OLD}"!r}, file=sys.stderr, flush=True)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / {ENDED_JSON!r}).write_text(sys.argv[1])
    finally:
        sys.exit({EXIT_BAD_INPUT})
os.execv(sys.executable, [sys.executable, "-m", "trainer.launch", *sys.argv[2:]])
"""
# For a server's containers, which have no attempt to end.
MODULE_CHECK = f"""\
import os, sys, trainer
if getattr(trainer, "PROTOCOL", 0) < {PROTOCOL}:
    print({f"error: {TOO_OLD}"!r}, file=sys.stderr)
    sys.exit({EXIT_BAD_INPUT})
os.execv(sys.executable, [sys.executable, "-m", *sys.argv[1:]])
"""


def module_command(target: Target, module: str) -> list[str]:
    return ["python", "-c", MODULE_CHECK, module] if target.environment.image else ["python", "-m", module]


def command(workload: Workload, options: LauncherOptions) -> list[str]:
    """Returns the command. An MPI worker skips the check, since only its launcher can end the run."""
    if not workload.target.environment.image or options.worker:
        return ["python", "-m", "trainer.launch"]
    return ["python", "-c", CHECK, Ending(options.attempt, "bad input", TOO_OLD).as_json()]
