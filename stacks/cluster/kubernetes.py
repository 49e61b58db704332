"""Defines the base class of the stacks that deploy Helm releases into the cluster."""

import json
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from cdktf import TerraformAsset, Token
from cdktf_cdktf_provider_helm.provider import HelmProvider
from cdktf_cdktf_provider_helm.release import Release
from cdktf_cdktf_provider_kubernetes.namespace_v1 import NamespaceV1
from cdktf_cdktf_provider_kubernetes.provider import KubernetesProvider, KubernetesProviderExec
from constructs import Construct

from stacks.cloud import cluster_token
from stacks.cloud.kubeconfig import kubeconfigs
from stacks.cluster.stack import Stack, count_if_deployed, is_deployed, literal, looked_up, quoted
from stacks.config.purpose import Purpose
from stacks.config.target import ENVIRONMENT_LABEL, Target

CHART = Path(__file__).with_name("chart")


class KubernetesStack(Stack):
    """The base class of the stacks of Helm releases. Helm drops those from the state if the cluster is away.

    So each of these stacks also holds something of the Kubernetes provider's, which fails instead.
    """

    def __init__(self, scope: Construct, part: str, target: Target, root: Path, purpose: Purpose) -> None:
        super().__init__(scope, part, target, root, purpose)
        connection = self._to_gke() if target.on_gke else self._to_existing_cluster()
        as_blocks = dict(connection)
        if "exec" in connection:
            as_blocks["exec"] = [KubernetesProviderExec(**connection["exec"])]
        KubernetesProvider(self, "kubernetes", **as_blocks)
        # In Secrets, releases would be hidden from a reviewer, to whom they would all look new.
        HelmProvider(self, "helm", kubernetes=connection, helm_driver="configmap")
        self.labels = {ENVIRONMENT_LABEL: target.name}

    @cached_property
    def chart(self) -> str:
        """The chart that emits its values. Its path never changes, or every release would."""
        return TerraformAsset(self, "chart", path=str(CHART), asset_hash="1").path

    def namespace(self, id: str, name: str, *, security: str) -> NamespaceV1:
        labels = self.labels | {"pod-security.kubernetes.io/enforce": security}
        return NamespaceV1(self, id, metadata={"name": name, "labels": labels}, timeouts={"delete": "15m"})

    def release(self, id: str, *, name: str, namespace: str, **settings: Any) -> Release:
        defaults: dict[str, Any] = {
            "atomic": True,  # or a failed first install blocks the next
            "timeout": 900,
            "max_history": 3,
            # Takes over a release that a killed deploy never recorded. It asks the cluster during the plan.
            "upgrade_install": Token.as_any(f"${{{is_deployed('cluster')}}}"),
        }
        settings = defaults | settings
        settings["chart"] = settings.get("chart") or self.chart
        # No chart reads this value. It tells `down` which releases are this environment's.
        settings["values"] = [*settings.get("values", ()), json.dumps({"environment": self.target.name})]
        return Release(self, id, name=name, namespace=namespace, **settings)

    def _to_gke(self) -> dict[str, Any]:
        from cdktf_cdktf_provider_google.data_google_container_cluster import DataGoogleContainerCluster

        self.use_google()
        target, count = self.target, count_if_deployed("cluster")
        cluster = DataGoogleContainerCluster(
            self, "gke", name=target.prefix, location=target.region, count=count
        )
        endpoint = "control_plane_endpoints_config[0].dns_endpoint_config[0].endpoint"
        return {
            "host": f"https://{looked_up(cluster, endpoint, 'new-cluster.invalid')}",
            "exec": {
                "api_version": cluster_token.API_VERSION,
                "command": literal(sys.executable),
                "args": ["-m", cluster_token.__name__],
            },
        }

    def _to_existing_cluster(self) -> dict[str, Any]:
        assert self.target.environment.existing_cluster
        if self.purpose == "offline":
            return {"host": "https://new-cluster.invalid"}
        # Unlike kubectl, the providers don't read KUBECONFIG.
        return {
            "config_paths": [f"${{{quoted(path)}}}" for path in kubeconfigs()],
            "config_context": f"${{{quoted(self.target.environment.existing_cluster.context)}}}",
        }
