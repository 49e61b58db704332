"""Connects to an environment's Kubernetes API, and reads and changes the runs' objects there."""

import contextlib
import json
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import urllib3
from kubernetes import client, config
from kubernetes.dynamic import DynamicClient

from stacks.cloud import google_api
from stacks.cloud.errors import CloudError
from stacks.cloud.kubeconfig import kubeconfig
from stacks.config.target import ENVIRONMENT_LABEL, Target
from trainer.errors import BadInput, Problem
from trainer.supervisor import objects, usage
from trainer.supervisor.objects import RUN_LABEL, Manifest, Resource, path_of
from trainer.supervisor.usage import Usage

TIMEOUT = (5, 60)
NODES, NAMESPACES = ("", "v1", "nodes"), ("", "v1", "namespaces")
CLAIMS, VOLUMES = ("", "v1", "persistentvolumeclaims"), ("", "v1", "persistentvolumes")
SECRETS, SERVICE_ACCOUNTS = ("", "v1", "secrets"), ("", "v1", "serviceaccounts")
CRON_JOBS = ("batch", "v1", "cronjobs")
RUNTIMES = ("trainer.kubeflow.org", "v1alpha1", "trainingruntimes")


def request(api: client.ApiClient, method: str, path: str, **options: Any) -> Any:
    """Sends one request, and returns the answer's JSON. `options` are those of `DynamicClient.request`."""
    if method == "PATCH":  # A strategic merge would join lists, and so never shorten one.
        options["content_type"] = "application/merge-patch+json"
    # We know each type's path. Discovery would cost requests, and cache what a deploy is about to change.
    dynamic = DynamicClient(api, discoverer=lambda *_: None)
    return dynamic.request(method, path, serialize=False, _request_timeout=TIMEOUT, **options).json()


@dataclass(frozen=True)
class Cluster:
    """A client for the cluster that an environment is deployed to."""

    target: Target
    api: client.ApiClient

    def run_workloads(self, selector: str = RUN_LABEL) -> Iterator[tuple[Resource, Manifest]]:
        """Yields the runs' workloads, without the objects that an operator made from them."""
        for operator, resource in objects.WORKLOADS.items():
            used = operator in (None, *self.target.environment.operators)
            for workload in self.listed(resource, selector, needed=used):
                if not workload["metadata"].get("ownerReferences"):
                    yield resource, workload

    def workloads(self) -> dict[str, objects.Phase]:
        """Returns the phase of each release that has a workload."""
        usages, phases = self.usages(), dict[str, objects.Phase]()
        for _, workload in self.run_workloads():
            release = workload["metadata"]["labels"][RUN_LABEL]
            phases[release] = "failed" if self.why_halted(workload, usages) else objects.outcome(workload)
        return phases

    def servers(self) -> dict[str, Manifest]:
        """Returns the Deployments of the environment's servers, by name."""
        selector = f"{objects.SERVER_LABEL},{ENVIRONMENT_LABEL}={self.target.name}"
        found = self.listed(objects.DEPLOYMENTS, selector, needed=False)
        return {each["metadata"]["name"]: each for each in found}

    def why_halted(self, workload: Manifest, usages: Mapping[str, Usage]) -> str | None:
        """Returns why a workload will never go on, though its controller hasn't said that it has failed."""
        name = workload["metadata"]["name"]
        if objects.outcome(workload) != "active":
            return None
        if objects.suspended(workload):
            given_back = name in usages and usages[name].retry_at
            if not given_back and objects.deactivated(self.queued(workload)):
                return "its Workload in Kueue is deactivated, so it won't start"
        elif workload.get("kind") == "MPIJob" and not self.target.environment.supervisor.enabled:
            pods = self.listed(objects.PODS, f"{RUN_LABEL}={name}", needed=False)
            for worker in objects.failed_workers(pods):
                return f"its worker {worker['metadata']['name']} has failed, and no supervisor replaces it"
        return None

    def queued(self, workload: Manifest) -> Manifest | None:
        """Returns its Workload in Kueue."""
        selector = f"{objects.KUEUE_OWNER_LABEL}={workload['metadata']['uid']}"
        return next(iter(self.listed(objects.KUEUE_WORKLOADS, selector, needed=False)), None)

    def deployed_attempt(self, release: str) -> int:
        """Returns the attempt in a sweep's file at the last deploy. A healthy run has kept a lower one."""
        return int(json.loads(self.config_map(self.target.supervisor).get("attempts", "{}")).get(release, 1))

    def usages(self) -> dict[str, Usage]:
        """Returns the supervisor's records, by release."""
        return usage.decode(self.config_map(self.target.supervisor))

    def listed(
        self, resource: Resource, selector: str, *, needed: bool = True, namespace: str | None = None
    ) -> list[Any]:
        """Lists objects; none if the type is missing, or if we may not look and the type isn't `needed`.

        The `namespace` is the runs', unless one is given. An empty one stands for the whole cluster.
        """
        where = self.target.namespace if namespace is None else namespace
        with self.translate_errors(unless=[404] if needed else [403, 404]):
            return list(request(self.api, "GET", path_of(resource, where), label_selector=selector)["items"])
        return []

    def delete(self, resource: Resource, manifest: Manifest, **options: Any) -> None:
        options |= {"propagationPolicy": "Background", "preconditions": {"uid": manifest["metadata"]["uid"]}}
        with self.translate_errors(unless=[404, 409]):
            request(self.api, "DELETE", _own_path(resource, manifest), body=options)

    def get(self, resource: Resource, name: str, namespace: str = "") -> Manifest | None:
        with self.translate_errors(unless=[404]):
            return dict(request(self.api, "GET", path_of(resource, namespace, name)))
        return None

    def create(self, resource: Resource, manifest: Manifest) -> None:
        """Creates an object, unless it exists."""
        with self.translate_errors(unless=[409]):
            request(self.api, "POST", path_of(resource, manifest["metadata"].get("namespace")), body=manifest)

    def refusal(self, resource: Resource, manifest: Manifest) -> str | None:
        """Returns why the server wouldn't create an object, after a dry run through its webhooks."""
        with self.translate_errors():
            try:
                namespace = manifest["metadata"].get("namespace")
                request(self.api, "POST", path_of(resource, namespace), body=manifest, dry_run="All")
            except client.ApiException as error:
                return _reason(error)
        return None

    def set_metadata(self, resource: Resource, manifest: Manifest, **fields: Any) -> None:
        self.patch(resource, manifest, {"metadata": fields})

    def patch(self, resource: Resource, manifest: Manifest, body: Manifest) -> None:
        """Merges `body` into an object, if it is still there."""
        with self.translate_errors(unless=[404]):
            request(self.api, "PATCH", _own_path(resource, manifest), body=body)

    def kinds(self, group: str, version: str) -> list[Resource]:
        """Returns the types that the cluster serves in that version of an API group."""
        with self.translate_errors(unless=[404]):
            served = request(self.api, "GET", f"apis/{group}/{version}")["resources"]
            return [(group, version, each["name"]) for each in served if "/" not in each["name"]]
        return []

    def served_kinds(self, groups: Collection[str]) -> set[tuple[str, str]]:
        """Returns the group and the name of each kind that the cluster serves, in any version."""
        kinds = set()
        with self.translate_errors():
            for group in request(self.api, "GET", "apis")["groups"]:
                for version in group["versions"] if group["name"] in groups else ():
                    served = request(self.api, "GET", f"apis/{version['groupVersion']}")["resources"]
                    kinds |= {(group["name"], each["kind"]) for each in served}
        return kinds

    def remove_finalizers(self, resource: Resource, manifest: Manifest) -> None:
        """Removes the finalizers that Kubernetes and Kueue put on an object of ours, and no others."""
        with self.translate_errors(unless=[404, 409, 422]):
            if change := objects.without_finalizers(manifest):
                request(self.api, "PATCH", _own_path(resource, manifest), body=change)

    def give_up(self, pod: Manifest) -> None:
        """Removes a pod whose kubelet will never confirm its end."""
        metadata = pod["metadata"]
        print(f"Giving up {metadata['name']}, whose node doesn't answer", file=sys.stderr)
        self.delete(objects.PODS, pod, gracePeriodSeconds=0)
        left = self.get(objects.PODS, metadata["name"], metadata["namespace"])
        if left and left["metadata"]["uid"] == metadata["uid"]:
            self.remove_finalizers(objects.PODS, left)

    def config_map(self, name: str) -> dict[str, str]:
        """Returns a ConfigMap's data, which is empty if it doesn't exist."""
        return dict((self.get(objects.CONFIG_MAPS, name, self.target.namespace) or {}).get("data", {}))

    def merge(self, resource: Resource, name: str, data: Mapping[str, str]) -> None:
        """Sets some keys of a ConfigMap or a Secret in the runs' namespace, creating it if need be."""
        body = {"metadata": {"name": name}, "data": data}
        with self.translate_errors(unless=[409]):
            request(self.api, "POST", path_of(resource, self.target.namespace), body=body)
            return
        with self.translate_errors():
            request(self.api, "PATCH", path_of(resource, self.target.namespace, name), body=body)

    @contextlib.contextmanager
    def translate_errors(self, unless: Sequence[int] = ()) -> Iterator[None]:
        """Turns a failed request into one line. An answer with a status in `unless` just ends the block."""
        host = self.api.configuration.host
        try:
            yield
        except client.ApiException as error:
            if error.status not in unless:
                fix = "; check your credentials and roles" if error.status in (401, 403) else ""
                message = f"the cluster at {host} answered {error.status} {error.reason}"
                raise CloudError(f"{message} ({_reason(error)}){fix}", error.status) from None
        except urllib3.exceptions.HTTPError:
            raise CloudError(f"can't reach the cluster at {host}; check that it is up") from None


def _own_path(resource: Resource, manifest: Manifest) -> str:
    return path_of(resource, manifest["metadata"].get("namespace"), manifest["metadata"]["name"])


def _reason(error: client.ApiException) -> str:
    """Returns the server's own words."""
    with contextlib.suppress(ValueError, TypeError, KeyError):
        return " ".join(json.loads(error.body)["message"].split())
    return str(error.reason)


def connect(target: Target) -> Cluster | None:
    """Returns the environment's cluster, or None if its GKE cluster is missing or has no address yet."""
    settings = client.Configuration()
    settings.retries = 1
    if existing := target.environment.existing_cluster:
        try:
            config.load_kube_config(kubeconfig(), context=existing.context, client_configuration=settings)
        except config.ConfigException:
            message = f"{kubeconfig()} has no context '{existing.context}'; correct it, or set KUBECONFIG"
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
