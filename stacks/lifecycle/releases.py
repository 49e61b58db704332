"""Reads and changes Helm's records of releases, which are ConfigMaps.

Terraform can't spare a resource when it destroys a stack. So a release is kept by hiding its records from
Helm, which then finds nothing to uninstall, and it is taken over again by showing them.
"""

import base64
import gzip
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from stacks.cloud import google_api
from stacks.cloud.errors import CloudError
from stacks.cloud.kubeconfig import kubeconfigs
from stacks.cloud.kubernetes_api import Cluster
from stacks.toolchain.programs import HELM
from trainer.supervisor.objects import CONFIG_MAPS, Manifest

HIDDEN = "tunestack-kept"  # in place of `helm`, as the owner of a kept release's records


@dataclass(frozen=True)
class Release:
    """A Helm release in the cluster."""

    cluster: Cluster
    namespace: str
    name: str
    records: list[Manifest]
    """One for each revision, the newest last."""

    @cached_property
    def _newest(self) -> dict[str, Any]:
        return dict(json.loads(gzip.decompress(base64.b64decode(self.records[-1]["data"]["release"]))))

    @property
    def values(self) -> dict[str, Any]:
        return dict(self._newest.get("config", {}))

    @property
    def ours(self) -> bool:
        return self.values.get("environment") == self.cluster.target.name

    @property
    def kept(self) -> bool:
        return any(record["metadata"]["labels"]["owner"] == HIDDEN for record in self.records)

    @property
    def deployed(self) -> bool:
        return bool(self.records[-1]["metadata"]["labels"]["status"] == "deployed")

    def keep(self) -> None:
        self._set_owner(HIDDEN)

    def take_over(self) -> None:
        self._set_owner("helm")

    def forget(self, gone: Callable[[Manifest], bool]) -> None:
        """Takes these objects out of the record, so that Helm doesn't try to delete them."""
        documents = filter(None, yaml.safe_load_all(self._newest.get("manifest", "")))
        manifests = [each for document in documents for each in document.get("items", [document])]
        if (left := [each for each in manifests if not gone(each)]) != manifests:
            record = json.dumps(self._newest | {"manifest": yaml.safe_dump_all(left)})
            data = {"release": base64.b64encode(gzip.compress(record.encode())).decode()}
            self.cluster.patch(CONFIG_MAPS, self.records[-1], {"data": data})

    def uninstall(self) -> None:
        """Removes a release that Terraform's state doesn't hold."""
        print(f"Removing {self.name}", file=sys.stderr)
        self.take_over()
        with tempfile.TemporaryDirectory() as folder:
            variables = os.environ | {"HELM_DRIVER": "configmap"} | self._access(Path(folder))
            command = ["uninstall", self.name, "--wait", f"--namespace={self.namespace}"]
            done = subprocess.run([HELM.program("helm"), *command], env=variables, stdout=sys.__stderr__)
        if done.returncode:
            raise CloudError(f"couldn't remove the release {self.name}")

    def _access(self, empty: Path) -> dict[str, str]:
        """Returns the variables that point Helm at the cluster."""
        if existing := self.cluster.target.environment.existing_cluster:
            files = os.pathsep.join(str(Path(file).expanduser()) for file in kubeconfigs())
            return {"KUBECONFIG": files, "HELM_KUBECONTEXT": existing.context}
        return {
            "KUBECONFIG": str(empty / "none"),  # or the user's current context would add its own settings
            "HELM_KUBEAPISERVER": self.cluster.api.configuration.host,
            "HELM_KUBETOKEN": google_api.access_token(),
        }

    def _set_owner(self, owner: str) -> None:
        for record in self.records:
            self.cluster.set_metadata(CONFIG_MAPS, record, labels={"owner": owner})


def releases_in(cluster: Cluster, namespace: str, *, needed: bool = True) -> dict[str, Release]:
    """Returns a namespace's releases by name, kept ones too, the oldest first."""
    found = cluster.listed(CONFIG_MAPS, f"owner in (helm,{HIDDEN})", namespace=namespace, needed=needed)
    found.sort(key=lambda r: (r["metadata"]["creationTimestamp"], int(r["metadata"]["labels"]["version"])))
    by_name: dict[str, list[Manifest]] = {}
    for record in found:
        by_name.setdefault(record["metadata"]["labels"]["name"], []).append(record)
    return {name: Release(cluster, namespace, name, records) for name, records in by_name.items()}


def release_of(manifest: Manifest) -> tuple[str | None, str | None]:
    """Returns the namespace and the name of the release that made an object."""
    annotations = manifest["metadata"].get("annotations", {})
    return annotations.get("meta.helm.sh/release-namespace"), annotations.get("meta.helm.sh/release-name")
