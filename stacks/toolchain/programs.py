"""Pins the programs that tunestack runs, and installs each from conda-forge on first use.

`python -m stacks.toolchain.programs` installs ahead of time what synthesis and a plan need.
"""

import asyncio
import fcntl
import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


class InstallFailed(RuntimeError):
    """The error for a tool that couldn't be downloaded. Nothing is left behind that would pass for it."""


@dataclass(frozen=True)
class Tool:
    """A pinned external program: the conda-forge packages that are installed for it, in its own folder."""

    name: str
    specs: tuple[str, ...]
    """conda-forge packages, such as `terraform=1.14.9`."""
    npm: tuple[str, ...] = ()
    """npm packages, installed with the Node among `specs`."""
    pip: tuple[str, ...] = ()
    """Python packages, installed without their dependencies into python/, with the pip among `specs`."""

    def prefix(self) -> Path:
        """Returns the tool's folder, with programs in bin/. Installs it if it is missing or out of date."""
        root = Path(os.environ.get("TUNESTACK_TOOLS") or Path(sys.prefix, "tools")).resolve()
        prefix = root / self.name
        # Written last, so a folder without it is half an install. Programs have their prefix built in.
        receipt = prefix / ".installed"
        wanted = json.dumps([str(prefix), self.specs, self.npm, *self.pip])

        def installed() -> bool:
            return receipt.is_file() and receipt.read_text() == wanted

        if not installed():
            root.mkdir(parents=True, exist_ok=True)
            with (root / f"{self.name}.lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not installed():
                    shutil.rmtree(prefix, ignore_errors=True)
                    self._install(prefix)
                    receipt.write_text(wanted)
        return prefix

    def program(self, name: str) -> Path:
        return self.prefix() / "bin" / name

    def _install(self, prefix: Path) -> None:
        import rattler

        async def download() -> None:
            system = rattler.VirtualPackage.detect()
            records = await rattler.solve(["conda-forge"], self.specs, virtual_packages=system)
            await rattler.install(records, prefix, show_progress=False)

        print(f"Installing {', '.join([*self.specs, *self.npm, *self.pip])} into {prefix}", file=sys.stderr)
        try:
            asyncio.run(download())
            if self.npm:
                subprocess.run(
                    [prefix / "bin/npm", "install", "--global", "--prefix", prefix, "--silent", *self.npm],
                    env=os.environ | {"PATH": search_path(prefix / "bin")},
                    stdout=sys.__stderr__,
                    check=True,
                )
            if self.pip:
                pip = [str(prefix / "bin/python"), "-I", "-m", "pip", "install", "--quiet", "--no-deps"]
                subprocess.run(
                    [*pip, "--root-user-action=ignore", "--target", prefix / "python", *self.pip],
                    stdout=sys.__stderr__,
                    check=True,
                )
        except Exception as error:  # rattler's errors share no base class
            raise InstallFailed(f"couldn't install {self.name}; check the network: {error}") from error


TERRAFORM = Tool(
    "terraform",
    (
        "terraform=1.14.9",
        "terraform-provider-external=2.3.5",
        "terraform-provider-google=6.49.2",
        "terraform-provider-helm=3.1.1",
        "terraform-provider-http=3.5.0",
        "terraform-provider-kubernetes=2.38.0",
    ),
)
NODE = Tool("node", ("nodejs=22",))
CDKTF = Tool("cdktf", ("nodejs=20",), npm=("cdktf-cli@0.21.0",))
HELM = Tool("helm", ("kubernetes-helm=3.19.0",))
# Later builds come without the converter. It runs in our own Python, which has torch and transformers.
LLAMA_CPP = Tool(
    "llama-cpp",
    ("llama.cpp ==8646 cpu*", f"python={sys.version_info.major}.{sys.version_info.minor}", "pip"),
    pip=("gguf==0.19.0", "sentencepiece==0.2.1"),
)

# For the tests.
OLLAMA = Tool("ollama", ("ollama ==0.24.0 cpu*",))
KUBERNETES = Tool("kubernetes", ("etcd=3.4.16", "kubernetes-client=1.34.3", "kubernetes-server=1.34.3"))
OPENTOFU = Tool("opentofu", ("opentofu=1.11.5",))


def search_path(*folders: Path) -> str:
    """Returns PATH with these folders first."""
    return os.pathsep.join([*map(str, folders), os.environ.get("PATH", os.defpath)])


def ours_first(workspace: Path) -> dict[str, str]:
    """Returns the variables that put our packages on the path before the workspace's own modules."""
    folders = [Path(__file__).parents[2], workspace, *filter(None, [os.environ.get("PYTHONPATH")])]
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(map(str, folders))}


if __name__ == "__main__":
    for tool in (NODE, TERRAFORM):
        tool.prefix()
