"""`make e2e`: runs these tests in a throwaway cluster, or in the one that E2E_KUBECONFIG names.

Arguments go to pytest.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from huggingface_hub import snapshot_download

from stacks.toolchain.programs import CDKTF, HELM, KUBERNETES, NODE, TERRAFORM
from tests.e2e import images, sandbox
from tests.e2e.throwaway import KUBELET
from tests.fixtures.models import LARGER_SMOLLM, SMOLLM
from tunestack.local.mpi import OPENSSH

PROGRAMS = (
    "buildah",
    "containerd",
    "debootstrap",
    "ip",
    "iptables",
    "openssl",
    "runc",
    "/usr/lib/cni/bridge",
)
PACKAGES = "buildah containerd containernetworking-plugins debootstrap iproute2 iptables openssl runc"


def main(arguments):
    for tool in (CDKTF, HELM, KUBERNETES, NODE, OPENSSH, TERRAFORM):  # The throwaway cluster has no way out.
        tool.prefix()
    os.environ.pop("KUBECONFIG", None)
    markers = "e2e" if os.environ.get("E2E_CONTROLLERS") else "e2e and not controllers"
    pytest = [sys.executable, "-m", "pytest", "-m", markers, *(arguments or ["tests/e2e"])]
    for model in SMOLLM, LARGER_SMOLLM:
        snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    os.environ["HF_HUB_OFFLINE"] = "1"
    if os.environ.get("E2E_KUBECONFIG"):
        return subprocess.run(pytest).returncode
    if os.geteuid():
        return "A throwaway cluster needs root. To use another cluster, set E2E_KUBECONFIG."
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{', '.join(missing)} not found. On Debian: apt-get install {PACKAGES}"
    KUBELET.prefix()
    archives = images.archive()
    if controllers := os.environ.get("E2E_CONTROLLERS"):
        archives += sorted(Path(controllers).absolute().glob("*.tar"))
    with tempfile.TemporaryDirectory(prefix="tunestack-e2e-") as folder:
        Path(folder, "images").mkdir()
        for file in archives:
            Path(folder, "images", file.name).symlink_to(file)
        return sandbox.run(pytest, Path(folder))


sys.exit(main(sys.argv[1:]))
