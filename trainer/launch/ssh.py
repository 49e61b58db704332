"""Connects an MPI launcher to its workers over SSH, as a user who isn't root."""

import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

from trainer import variables
from trainer.launch import node
from trainer.launch.options import SSH_KEYS_VARIABLE, SSH_PORT

SERVER_CONFIG = Path(__file__).with_name("sshd_config")


def _mounted(name: str) -> Path:
    return Path(os.environ[SSH_KEYS_VARIABLE], name)


def _write(name: str, text: str, mode: int) -> Path:
    path = node.folder() / name
    path.touch(mode)
    path.write_text(text)
    return path


def _private_key() -> Path:
    """Copies the mounted key, since OpenSSH refuses one that others can read."""
    return _write("key", _mounted("id_rsa").read_text(), 0o600)


def server_command() -> list[str]:
    """Returns sshd's command. Its sessions start with no variables, so a script restores the pod's."""
    exports = [
        f"export {name}={shlex.quote(value)}"
        for name, value in os.environ.items()
        if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII) and not name.startswith("SSH_")
    ]
    session = _write("session", "\n".join([*exports, 'exec /bin/sh -c "$SSH_ORIGINAL_COMMAND"\n']), 0o600)
    return [
        *(shutil.which("sshd") or "/usr/sbin/sshd", "-D", "-e", "-f", str(SERVER_CONFIG)),
        *("-h", str(_private_key())),
        *("-o", f"AuthorizedKeysFile={_mounted('authorized_keys')}"),
        *("-o", f"ForceCommand=/bin/sh {shlex.quote(str(session))}"),
    ]


@cache
def client() -> Path:
    """Writes a program that is ssh with our settings. It checks a worker's key, which is the run's own."""
    known = _write("known_hosts", f"worker {_mounted('authorized_keys').read_text()}", 0o600)
    settings = {
        "BatchMode": "yes",
        "ConnectTimeout": 10,
        "HostKeyAlias": "worker",
        "IdentitiesOnly": "yes",
        "IdentityFile": _private_key(),
        "LogLevel": "ERROR",
        "Port": SSH_PORT,
        "ServerAliveInterval": 15,
        "UserKnownHostsFile": known,
    }
    config = _write("ssh_config", "".join(f'{key} "{value}"\n' for key, value in settings.items()), 0o600)
    ssh = shlex.join([shutil.which("ssh") or "ssh", "-F", str(config)])
    return _write("ssh", f'#!/bin/sh\nexec {ssh} "$@"\n', 0o700)


def _on_each(hosts: list[str], command: str) -> dict[str, str]:
    """Runs a command in each worker's launch folder. Returns the hosts where that failed, and why."""
    ssh, remote = client(), f'cd "${variables.SCRATCH}/launch" && {command}'

    def run(host: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run([ssh, host, remote], stdin=subprocess.DEVNULL, capture_output=True, text=True)

    with ThreadPoolExecutor(32) as pool:
        results = zip(hosts, pool.map(run, hosts), strict=True)
        return {host: result.stderr.strip() for host, result in results if result.returncode}


def unreachable(hosts: list[str]) -> dict[str, str]:
    """Returns the workers that don't answer, and clears what an earlier launcher left on the others."""
    return _on_each(hosts, "rm -f stop rank-*")


def has_no_pod(why: str) -> bool:
    """Tells whether ssh's message means that the worker isn't up. Until it is, its name doesn't resolve."""
    return "Could not resolve hostname" in why


def lost(hosts: list[str]) -> list[str]:
    """Returns the workers that no longer answer."""
    return list(_on_each(hosts, "true"))


def stop(hosts: list[str]) -> None:
    if hosts:
        _on_each(hosts, "touch stop")
