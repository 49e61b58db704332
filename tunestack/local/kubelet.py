"""Turns a pod into a local process, with its own command and variables, and folders for its volumes."""

import re
from dataclasses import dataclass
from pathlib import Path

from stacks.workloads import launcher_source
from trainer import variables
from tunestack.local.operators import HOSTFILE, LocalPod

_REFERENCE = re.compile(r"\$\$|\$\(([^)]*)\)")


@dataclass(frozen=True)
class PodProcess:
    """The command and the variables with which one pod runs as a local process."""

    name: str
    command: list[str]
    environ: dict[str, str]
    serves: bool
    working: Path
    """Its working directory, which starts empty as a pod's does."""


def expand(text: str, known: dict[str, str]) -> str:
    """Expands text as Kubernetes does: $(NAME) is an earlier variable's value, if any, and $$ is $."""
    return _REFERENCE.sub(lambda match: "$" if match[0] == "$$" else known.get(match[1], match[0]), text)


def process(
    pod: LocalPod, folder: Path, python: str, inherited: dict[str, str], local: dict[str, str]
) -> PodProcess:
    """Returns the pod's process. Its variables win over those `inherited`, and `local` wins over both."""
    container = pod.spec["containers"][0]
    environ: dict[str, str] = {}
    for entry in container["env"]:
        environ[entry["name"]] = expand(entry.get("value", ""), environ)
    command = [python, *(expand(word, environ) for word in container["command"][1:] + container["args"])]
    environ |= pod.injected | {variables.SCRATCH: str(folder / "scratch"), variables.POD_IP: pod.address}
    if pod.serves:  # In a shared /tmp, one of Open MPI's daemons removes the folder that another is making.
        environ["OMPI_MCA_orte_tmpdir_base"] = environ[variables.SCRATCH]
    environ.pop(variables.SECRETS, None)  # Here they come from the user's own variables.
    # A rehearsal leaves the bucket alone, has other hardware, and has no supervisor.
    for name in (
        variables.OUTPUT_URL,
        variables.COPY_URL,
        variables.HUB_CACHE_URL,
        variables.HARDWARE,
        variables.SUPERVISED,
    ):
        environ.pop(name, None)

    files = {}
    if launcher_source.MOUNT in command:
        files = {f"launcher/{path}": text for path, text in launcher_source.files().items()}
        command[command.index(launcher_source.MOUNT)] = str(folder / "launcher")
    if pod.hostfile:
        files["hostfile"] = pod.hostfile
        environ |= {
            name: str(folder / "hostfile") for name, value in pod.injected.items() if value == HOSTFILE
        }
    for path, text in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_text(text, "utf-8")
    (working := folder / "home").mkdir(parents=True, exist_ok=True)
    return PodProcess(
        pod.name, command, inherited | environ | local | {"PWD": str(working)}, pod.serves, working
    )
