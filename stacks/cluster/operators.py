"""Defines the operators stack, which installs Kueue and the controllers of the workload kinds."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cdktf import App, ITerraformDependable, TerraformDataSource
from cdktf_cdktf_provider_helm.release import Release, ReleaseSetSensitive
from cdktf_cdktf_provider_kubernetes.data_kubernetes_server_version import DataKubernetesServerVersion
from constructs import Construct

from stacks.cluster import steps
from stacks.cluster.chart_values import chart_values
from stacks.cluster.kubernetes import CHART, KubernetesStack
from stacks.cluster.stack import address, count_if_deployed, digest, quoted
from stacks.config.operators import APIS, NAMESPACE_RESOURCE, QUEUES, Operator
from stacks.config.purpose import Purpose
from stacks.config.target import Target
from stacks.workloads import mpijob, planner
from stacks.workloads.compute_classes import compute_classes
from stacks.workloads.queues import KUEUE_CONFIGURATION, cluster_queues
from trainer.errors import BadInput

# The charts' own requests would need a second system node.
_SMALL = {"resources": {"requests": {"cpu": "100m", "memory": "256Mi"}}}


@dataclass(frozen=True)
class Chart:
    """An operator's Helm chart: where it comes from, and its values."""

    repository: str
    version: str
    folder: str
    """Its folder in a mirror."""
    values: dict[str, Any]


CHARTS: dict[Operator, Chart] = {
    "jobset": Chart(
        "oci://registry.k8s.io/jobset/charts", "0.12.0", "jobset-v0.12.0", {"controller": _SMALL}
    ),
    # Helm's record of this one nearly fills a ConfigMap's 1 MiB. `make conformance` checks a new version.
    "kubeflow-trainer": Chart(
        "oci://ghcr.io/kubeflow/charts",
        "2.3.0",
        "trainer-v2.3.0",
        {"jobset": {"install": False}, "runtimes": {"defaultEnabled": False}, "manager": _SMALL},
    ),
    "kueue": Chart(
        "oci://registry.k8s.io/kueue/charts",
        "0.19.2",
        "kueue-v0.19.2",
        {
            "controllerManager": {"manager": _SMALL},
            "managerConfig": {"controllerManagerConfigYaml": json.dumps(KUEUE_CONFIGURATION)},
        },
    ),
}

# The MPI Operator has no chart.
MPI_URL = "https://raw.githubusercontent.com/kubeflow/mpi-operator/v0.8.0/deploy/v2beta1/mpi-operator.yaml"
MPI_SHA256 = "b38def13a94abe60b2a4b3485239d77f64892b8fbd202e9e435a6031b7500a8f"
MPI_IN_MIRROR = "mpi-operator-v0.8.0/mpi-operator.yaml"
# 0.8.2 never runs two launchers at once. Its manifest differs from that of 0.8.0 only in the image, whose
# tag there isn't a fixed one.
MPI_IMAGES = ("mpioperator/mpi-operator:0.8.0", "mpioperator/mpi-operator:0.8.2")

_FORGET_NAMESPACE = f"""\
removed {{
  from = {NAMESPACE_RESOURCE}
  lifecycle {{
    destroy = false
  }}
}}
"""


class OperatorsStack(KubernetesStack):
    """The stack of the operators that the cluster lacks, and of our queues.

    Every release is declared, with a count of 0 if it isn't wanted, so that its removal is always guarded.
    """

    def __init__(self, scope: Construct, target: Target, root: Path, purpose: Purpose) -> None:
        super().__init__(scope, "operators", target, root, purpose)
        queues, classes = cluster_queues(target), compute_classes(target)
        counts = dict.fromkeys(APIS, "0") | installs(self) | {QUEUES: "1" if queues else "0"}
        last = self._namespace(" + ".join(f"({count})" for count in counts.values()))
        namespace = target.operators_namespace
        planning = [*planner.on_namespaces(target), *planner.within(target, namespace)]
        for id, own in {"capacity": classes, "planner": planning}.items():
            if own:
                self.release(id, name=id, namespace=namespace, values=[chart_values(own)], depends_on=[last])
        for name in APIS:
            source = {} if counts[name] == "0" else self._mpi() if name == "mpi" else self._chart(name)
            last = self._guarded(name, counts[name], last, **source)
        values = [chart_values(queues)]
        if queues:
            facts = {
                "queues": digest(values[0]),
                "kueue": "${jsonencode(helm_release.kueue[*].metadata.revision)}",
            }
            last = steps.on_create(self, "webhooks", "wait_for_webhooks", facts, [last])
        self._guarded(QUEUES, counts[QUEUES], last, values=values)

    def _folder(self) -> Path:
        """Returns the folder in which Terraform runs for this stack."""
        return Path(App.of(self).outdir, "stacks", self.node.id)

    def _namespace(self, releases: str) -> ITerraformDependable:
        """Returns what stands for the operators' namespace. `releases` is an expression for their number."""
        name = self.target.operators_namespace
        removed = self._folder() / "removed.tf"  # In JSON, such a block makes Checkov fail on the whole file.
        if self.target.on_gke:
            removed.unlink(missing_ok=True)
            namespace = self.namespace("operators", name, security="baseline")
            steps.before_destroying(self, namespace, "before_removing_namespace", namespace=name)
            return namespace
        # It must outlive the stack if an operator is kept, so the steps create and delete it.
        removed.parent.mkdir(parents=True, exist_ok=True)
        removed.write_text(_FORGET_NAMESPACE)
        DataKubernetesServerVersion(self, "anchor", count=count_if_deployed("cluster"))
        step = steps.on_destroy(self, "namespace", "after_uninstalling")
        step.add_override("count", f"${{min(1, {releases})}}")
        return step

    def _guarded(self, name: str, count: str, after: ITerraformDependable, **source: Any) -> Release:
        """Adds a release that is taken over if it was kept, and kept if it is in use."""
        prepared = steps.on_create(self, f"prepare_{name}", "before_installing", {}, [after], release=name)
        namespace = self.target.operators_namespace
        release = self.release(name, name=name, namespace=namespace, depends_on=[prepared], **source)
        steps.before_destroying(self, release, "before_uninstalling", release=name)
        for resource in (prepared, release) if count != "1" or not self.target.on_gke else ():
            resource.add_override("count", f"${{{count}}}")
        return release

    def _chart(self, name: Operator) -> dict[str, Any]:
        chart = CHARTS[name]
        values = {"values": [json.dumps(chart.values)]}
        if self.purpose != "deploy":  # Planning a real chart needs its registry, and removing it doesn't.
            return values
        folder = _mirrored(chart.folder)
        if folder is None:
            return values | {"repository": chart.repository, "chart": name, "version": chart.version}
        copy = self._folder() / "mirror" / chart.folder
        shutil.rmtree(copy, ignore_errors=True)
        if (folder / "Chart.yaml").exists():
            shutil.copytree(folder, copy)
        else:  # plain manifests, such as the CRDs alone
            shutil.copytree(CHART, copy)
            shutil.copytree(folder, copy / "files")
        return values | {"chart": f"./mirror/{chart.folder}"}

    def _mpi(self) -> dict[str, Any]:
        # It has no webhook, so a workload can be created before its controller is ready.
        settings = {"atomic": False, "wait": False}
        if self.purpose != "deploy":
            return settings
        if file := _mirrored(MPI_IN_MIRROR):
            encoded = f"${{filebase64({quoted(file)})}}"
        else:
            self.add_override(
                "terraform.required_providers.http", {"source": "hashicorp/http", "version": "3.5.0"}
            )
            download = TerraformDataSource(self, "mpi_manifest", terraform_resource_type="http")
            download.add_override("url", MPI_URL)
            pinned = {
                "condition": f'${{sha256(self.response_body) == "{MPI_SHA256}"}}',
                "error_message": "The MPI Operator's manifest isn't the pinned one.",
            }
            download.add_override("lifecycle.postcondition", [pinned])
            old, new = MPI_IMAGES
            encoded = f'${{base64encode(replace({address(download)}.response_body, "{old}", "{new}"))}}'
        # No secret, but as a plain value its 9,000 lines would be printed with each plan.
        manifest = [ReleaseSetSensitive(name="encoded", value=encoded)]
        return settings | {"set_sensitive": manifest, "values": [chart_values(mpijob.right_to_resume())]}


def installs(stack: KubernetesStack) -> dict[str, str]:
    """Returns an expression for each operator to install: 0 if someone else has installed it, else 1."""
    names = stack.target.environment.operators_to_install
    if stack.target.on_gke or stack.purpose != "deploy" or not names:
        return dict.fromkeys(names, "1")
    found = steps.look_up(stack, "operators_found", "find_operators")
    counts = {}
    for name in names:
        # Helm leaves the CRD of JobSet's chart behind, and installs the chart again beside it.
        folder = _mirrored(CHARTS[name].folder) if name == "jobset" else None
        beside_crds = name == "jobset" and (folder is None or (folder / "Chart.yaml").exists())
        theirs = ["theirs"] if beside_crds else ["theirs", "crds"]
        counts[str(name)] = f'contains({json.dumps(theirs)}, {found}["{name}"]) ? 0 : 1'
    return counts


def _mirrored(name: str) -> Path | None:
    """Returns the path in TUNESTACK_MIRROR that replaces a download, or None without a mirror."""
    if not (mirror := os.environ.get("TUNESTACK_MIRROR")):
        return None
    path = Path(mirror, name).absolute()
    if not path.exists():
        raise BadInput(
            f"TUNESTACK_MIRROR: {path} doesn't exist; add it, or unset the variable to download it"
        )
    return path
