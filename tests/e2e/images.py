"""The images of the throwaway cluster: the trainer's, built from its Dockerfile, and its base.

No container registry is asked, so the base is a bootstrapped Debian 12 with Python 3.11.
"""

import configparser
import hashlib
import inspect
import os
import shutil
import ssl
import subprocess
import sys
import tempfile
from pathlib import Path

from stacks.config.image import CONTEXT, image_tag

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "tunestack-e2e")
BASE, TRAINER = "localhost/tunestack-base:e2e", "localhost/tunestack-trainer:e2e"
CERTIFICATES = "/usr/local/share/ca-certificates/build-machine.crt"


def buildah(*arguments):
    storage = ["--root", CACHE / "storage", "--runroot", CACHE / "run", "--storage-driver", "overlay"]
    variables = os.environ | {"BUILDAH_ISOLATION": "chroot"}
    # In a mount namespace of its own, the storage's mounts end with the command.
    command = ["unshare", "--mount", "buildah", *storage, *arguments]
    return subprocess.run(command, env=variables, stdout=sys.stderr, check=True)


def archive():
    """Both images, as archives. They are built again only when the trainer has changed."""
    recipe = hashlib.sha256(inspect.getsource(_bootstrap).encode()).hexdigest()[:8]
    base, trainer = CACHE / f"base-{recipe}.tar", CACHE / f"trainer-{recipe}-{image_tag()}.tar"
    CACHE.mkdir(parents=True, exist_ok=True)
    if not base.exists():
        _bootstrap()
        _export(BASE, base)
    if not trainer.exists():
        wheels = [f"--volume={folder}:{folder}:ro" for folder in _wheel_folders()]
        arguments = ("--build-arg", f"BASE={BASE}", "--build-arg", "DEVICE=cpu")
        buildah("build", "--layers", "--pull-never", *wheels, *arguments, "--tag", TRAINER, CONTEXT)
        _export(TRAINER, trainer)
    return [base, trainer]


def _wheel_folders():
    """Where pip on this machine finds wheels, such as PyTorch's small one for CPUs."""
    return [folder for folder in os.environ.get("PIP_FIND_LINKS", "").split() if Path(folder).is_dir()]


def _bootstrap():
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        root = Path(folder, "root")
        packages = "--include=ca-certificates,python3-dev,python3-venv"
        command = ["unshare", "--mount", "debootstrap", "--variant=minbase", packages, "bookworm", root]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        # The build reaches the package indexes as this machine does.
        shutil.copy(ssl.get_default_verify_paths().cafile, f"{root}{CERTIFICATES}")
        pip = configparser.ConfigParser()
        pip["global"] = {"cert": CERTIFICATES, "find-links": " ".join(_wheel_folders()), "timeout": "180"}
        with (root / "etc/pip.conf").open("w") as file:
            pip.write(file)
        Path(folder, "Dockerfile").write_text(
            "FROM scratch\n"
            "COPY root /\n"
            "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin\n"
            "RUN python3 -m venv /usr/local && apt-get clean\n"
            'CMD ["sleep", "infinity"]\n'  # so that it also serves as each pod's sandbox
        )
        buildah("build", "--tag", BASE, folder)


def _export(image, file):
    for earlier in CACHE.glob(f"{file.name.partition('-')[0]}-*.tar"):
        earlier.unlink()
    partial = file.with_suffix(".partial")
    partial.unlink(missing_ok=True)
    buildah("push", image, f"docker-archive:{partial}:{image}")  # An OCI archive would be compressed, slowly.
    partial.rename(file)
