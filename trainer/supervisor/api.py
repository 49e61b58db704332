"""Calls the Kubernetes API in one namespace, with the standard library alone."""

from __future__ import annotations

import json
import os
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlencode
from urllib.request import Request, urlopen

from trainer.supervisor.objects import Manifest, Resource, path_of

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class KubernetesClient:
    """The supervisor's client for the Kubernetes API in one namespace."""

    url: str
    namespace: str
    token: str
    certificate: Path

    @classmethod
    def in_pod(cls) -> KubernetesClient:
        host, port = os.environ["KUBERNETES_SERVICE_HOST"], os.environ["KUBERNETES_SERVICE_PORT"]
        url = f"https://[{host}]:{port}" if ":" in host else f"https://{host}:{port}"
        namespace, token = ((ACCOUNT / name).read_text() for name in ("namespace", "token"))
        return cls(url, namespace, token, ACCOUNT / "ca.crt")

    def items(self, resource: Resource, selector: str) -> list[Manifest]:
        return list(self.call("GET", resource, labelSelector=selector)["items"])

    def call(self, method: str, resource: Resource, name: str = "", body: Any = None, **query: str) -> Any:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = Request(
            f"{self.url}/{path_of(resource, self.namespace, name)}?{urlencode(query)}",
            None if body is None else json.dumps(body).encode(),
            {"Authorization": f"Bearer {self.token}", "Content-Type": kind},
            method=method,
        )
        trust = ssl.create_default_context(cafile=self.certificate)
        with urlopen(request, timeout=TIMEOUT_SECONDS, context=trust) as answer:
            return json.load(answer)
