"""Sets up MPI on this machine, with SSH or a stand-in for it between the launcher and the workers."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

from stacks.toolchain.programs import Tool, search_path
from trainer.errors import BadInput
from trainer.launch.options import SSH_KEYS_VARIABLE
from tunestack.local.operators import LocalPod

# Open MPI 5 refuses to let its daemons talk over loopback.
OPEN_MPI = Tool("openmpi", ("openmpi=4.1.6",))
INTEL_MPI = Tool("intel-mpi", ("impi_rt=2021.17",))
OPENSSH = Tool("openssh", ("openssh=10.5p1",))

# Stand-ins that open no port. The "server" only leaves its session's command where the client finds it.
_DIRECT_SERVER = """\
for argument; do
  case $argument in ForceCommand=*) printf %s "${argument#*=}" > "$here/$TUNESTACK_POD_IP";; esac
done
exec sleep 2147483647
"""
_DIRECT_CLIENT = """\
until case $1 in 127.0.*) true;; *) false;; esac; do shift; done
session=$(cat "$here/$1") && [ -n "$session" ] || exit 255
shift
exec env -i SSH_ORIGINAL_COMMAND="$*" /bin/sh -c "exec $session"
"""


def variables(pods: list[LocalPod], folder: Path, *, real_ssh: bool, port: int) -> dict[str, str]:
    """Installs what these pods need, makes the keys that the operator would, and returns variables."""
    if not any(pod.serves for pod in pods):
        return {}
    programs, keys = folder / "bin", folder / "keys"
    programs.mkdir()
    keys.mkdir()
    if real_ssh:
        scripts = _real_ssh(keys, port)
    else:
        scripts = {"sshd": _DIRECT_SERVER, "ssh": _DIRECT_CLIENT}
        for name in ("id_rsa", "authorized_keys"):
            (keys / name).touch()
    for name, script in scripts.items():
        (programs / name).write_text(f"#!/bin/sh\nhere={shlex.quote(str(programs))}\n{script}")
        (programs / name).chmod(0o755)
    if "I_MPI_HYDRA_HOST_FILE" in pods[-1].injected:
        prefix = INTEL_MPI.prefix()
        own = {"I_MPI_ROOT": str(prefix), "I_MPI_HYDRA_IFACE": "lo"}
    else:
        prefix = OPEN_MPI.prefix()
        own = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        own |= {
            "OMPI_MCA_oob_tcp_if_include": "lo",
            "OMPI_MCA_btl": "self,tcp",
            "OMPI_MCA_btl_tcp_if_include": "lo",
        }
        own |= {"OMPI_MCA_pml": "ob1", "MLX_MPI_LIBNAME": str(prefix / "lib/libmpi.so")}
    return own | {"PATH": search_path(programs, prefix / "bin"), SSH_KEYS_VARIABLE: str(keys)}


def _real_ssh(keys: Path, port: int) -> dict[str, str]:
    if os.geteuid() == 0:
        raise BadInput(
            "--ssh rehearses an sshd that isn't root's; run it as an ordinary user, or leave it out"
        )
    key = keys / "id_rsa"
    subprocess.run([OPENSSH.program("ssh-keygen"), "-q", "-t", "ecdsa", "-N", "", "-f", key], check=True)
    shutil.copy(f"{key}.pub", keys / "authorized_keys")
    key.chmod(0o644)  # as the operator mounts it
    server, client = (shlex.quote(str(OPENSSH.program(name))) for name in ("sshd", "ssh"))
    return {
        "sshd": f'exec {server} -o "ListenAddress=$TUNESTACK_POD_IP:{port}" "$@"\n',
        "ssh": f'exec {client} -p {port} "$@"\n',
    }
