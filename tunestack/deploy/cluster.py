"""The environment's Kubernetes API, and what it says about the runs."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import urllib3
from kubernetes import client, config

from stacks import google_api
from stacks.errors import CloudError
from stacks.workloads.target import Target
from stacks.workloads.workload import RUN_LABEL
from trainer.errors import BadInput, Problem

TIMEOUT = (5, 60)
WORKLOADS = {  # by operator
    None: ("batch", "v1", "jobs"),
    "jobset": ("jobset.x-k8s.io", "v1alpha2", "jobsets"),
    "mpi": ("kubeflow.org", "v2beta1", "mpijobs"),
    "kubeflow-trainer": ("trainer.kubeflow.org", "v1alpha1", "trainjobs"),
}
SUCCEEDED = {"Complete", "Completed", "Succeeded"}  # Each operator has its own word.


@dataclass(frozen=True)
class Cluster:
    target: Target
    api: client.ApiClient

    @property
    def core(self) -> client.CoreV1Api:
        return client.CoreV1Api(self.api)

    def workloads(self) -> dict[str, str]:
        """Each release that has a workload, with its state: active, finished or failed."""
        states = {}
        for operator, resource in WORKLOADS.items():
            used = operator in (None, *self.target.environment.operators)
            for workload in self.listed(resource, RUN_LABEL, needed=used):
                if not workload["metadata"].get("ownerReferences"):
                    states[workload["metadata"]["labels"][RUN_LABEL]] = _state(workload)
        return states

    def listed(self, resource: tuple[str, str, str], selector: str, *, needed: bool = True) -> list[Any]:
        """Nothing if the type's operator is missing, or if we may not look and the type isn't `needed`."""
        group, version, plural = resource
        with self.asking(unless=[404] if needed else [403, 404]):
            found = client.CustomObjectsApi(self.api).list_namespaced_custom_object(
                group,
                version,
                self.target.namespace,
                plural,
                label_selector=selector,
                _request_timeout=TIMEOUT,
            )
            return list(found["items"])
        return []

    def config_maps(self, namespace: str, selector: str) -> list[Any]:
        with self.asking():
            found = self.core.list_namespaced_config_map(
                namespace, label_selector=selector, _request_timeout=TIMEOUT
            )
        return list(found.items)

    def merge(self, kind: str, name: str, body: dict[str, Any]) -> None:
        """Set some keys of a `config_map` or a `secret` in the runs' namespace, which is made if need be."""
        namespace, body = self.target.namespace, body | {"metadata": {"name": name}}
        with self.asking(unless=[409]):
            getattr(self.core, f"create_namespaced_{kind}")(namespace, body, _request_timeout=TIMEOUT)
            return
        with self.asking():
            getattr(self.core, f"patch_namespaced_{kind}")(name, namespace, body, _request_timeout=TIMEOUT)

    @contextlib.contextmanager
    def asking(self, unless: Sequence[int] = ()) -> Iterator[None]:
        """Turns a failed request into one line. An answer with a status in `unless` just ends the block."""
        host = self.api.configuration.host
        try:
            yield
        except client.ApiException as error:
            if error.status not in unless:
                fix = "; check your credentials and roles" if error.status in (401, 403) else ""
                raise CloudError(
                    f"the cluster at {host} answered {error.status} {error.reason}{fix}"
                ) from None
        except urllib3.exceptions.HTTPError:
            raise CloudError(f"can't reach the cluster at {host}; check that it is up") from None


def connect(target: Target) -> Cluster | None:
    """None if the environment's GKE cluster doesn't exist, or hasn't got as far as having an address."""
    settings = client.Configuration()
    settings.retries = 1
    if existing := target.environment.existing_cluster:
        try:
            config.load_kube_config(_kubeconfig(), context=existing.context, client_configuration=settings)
        except config.ConfigException:
            message = f"{_kubeconfig()} has no context '{existing.context}'; correct it, or set KUBECONFIG"
            raise BadInput(Problem(message, "existing_cluster.context", target.name)) from None
        return Cluster(target, client.ApiClient(settings))
    path = f"projects/{target.project}/locations/{target.region}/clusters/{target.prefix}"
    found = google_api.find("container", path) or {}
    endpoint = found.get("controlPlaneEndpointsConfig", {}).get("dnsEndpointConfig", {}).get("endpoint")
    if not endpoint or found["status"] in ("PROVISIONING", "STOPPING", "ERROR"):
        return None
    settings.host = f"https://{endpoint}"
    bearer = f"Bearer {google_api.access_token()}"
    return Cluster(target, client.ApiClient(settings, header_name="Authorization", header_value=bearer))


def _kubeconfig() -> str:
    return os.environ.get("KUBECONFIG") or "~/.kube/config"


def _state(workload: dict[str, Any]) -> str:
    conditions = workload.get("status", {}).get("conditions", [])
    holding = {condition["type"] for condition in conditions if condition["status"] == "True"}
    return "finished" if holding & SUCCEEDED else "failed" if "Failed" in holding else "active"
