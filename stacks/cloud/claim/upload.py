"""Copies a file or folder that is too large for ConfigMaps to an existing cluster's claim.

The workloads stack runs this, as a provisioner.
"""

import base64
import json
import sys
import tempfile
from pathlib import Path

from stacks.cloud.claim.manifest import claim_pod
from stacks.cloud.errors import CloudError
from stacks.config.inputs import Input
from stacks.config.target import Target
from stacks.workloads.volumes import uploads


def argument(target: Target, found: Input, kubeconfig: str, staging: Path | None = None) -> str:
    """Returns what `main` takes. It is in base64, in which Terraform finds nothing to evaluate.

    The names of the input's images are too many for an argument, so they are written into `staging`.
    """
    assert target.environment.existing_cluster
    order = {
        "kubeconfig": kubeconfig,
        "context": target.environment.existing_cluster.context,
        "pod": claim_pod(target, writable=True),
        "input": [str(found.path), found.is_code, found.digest],
        **({"images": _listed(found, staging)} if found.images else {}),
        **({"holds_rows": True} if found.is_packed and not found.images else {}),
    }
    return base64.b64encode(json.dumps(order).encode()).decode()


def _listed(found: Input, staging: Path | None) -> str:
    assert staging
    staging.mkdir(parents=True, exist_ok=True)
    (file := staging / f"{found.digest[:16]}.json").write_text(json.dumps(found.images))
    return str(file)


def main(encoded: str) -> None:
    from kubernetes import config

    from stacks.cloud.claim.pod import opened

    order = json.loads(base64.b64decode(encoded))
    path, is_code, digest = order["input"]
    images = json.loads(Path(order["images"]).read_text()) if "images" in order else ()
    found = Input(Path(path), is_code, tuple(images), "holds_rows" in order)
    if found.digest != digest:
        raise CloudError(f"{path} has changed since the plan was made; deploy again")
    client = config.new_client_from_config(order["kubeconfig"], order["context"])
    with tempfile.TemporaryDirectory() as staging, opened(client, order["pod"]) as claim:
        for file in uploads(found, Path(staging)):
            if not claim.holds(file.object_name, file.source):
                print(f"Copying {file.source} to the claim {claim.name}", flush=True)
                claim.write(file.object_name, file.source)


if __name__ == "__main__":
    try:
        main(sys.argv[1])
    except CloudError as error:
        sys.exit(str(error))
