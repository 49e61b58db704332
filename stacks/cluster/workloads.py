"""Defines the workloads stack, with a Helm release for each run and server, and one for what they share."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cdktf import App, ITerraformDependable, TerraformVariable
from cdktf_cdktf_provider_kubernetes.config_map_v1 import ConfigMapV1
from cdktf_cdktf_provider_kubernetes.data_kubernetes_config_map_v1 import DataKubernetesConfigMapV1
from constructs import Construct

from stacks.cloud.claim import upload
from stacks.cloud.kubeconfig import kubeconfig
from stacks.cluster import steps
from stacks.cluster.chart_values import chart_values
from stacks.cluster.kubernetes import KubernetesStack
from stacks.cluster.operators import installs
from stacks.cluster.servers import add_server
from stacks.cluster.stack import Dependencies, address, count_if_deployed, digest, local_exec, quoted, trigger
from stacks.config.inputs import Input
from stacks.config.purpose import HEALTHY, STORED_KEYS, Purpose
from stacks.config.run import Run
from stacks.config.target import Target
from stacks.lifecycle.order import ENDED
from stacks.workloads import keys, supervisor
from stacks.workloads.manifests import manifests
from stacks.workloads.queues import local_queues
from stacks.workloads.runtimes import cluster_runtimes
from stacks.workloads.serving.server import Server
from stacks.workloads.volumes import CONFIG_MAP_KEY, Upload, through_the_claim, uploads
from stacks.workloads.workload import Workload, release_name


class WorkloadsStack(KubernetesStack):
    """The stack of the runs and the servers, of what they share, and of the steps around them."""

    def __init__(
        self,
        scope: Construct,
        target: Target,
        runs: Sequence[Run],
        servers: Sequence[Server],
        root: Path,
        purpose: Purpose,
    ) -> None:
        super().__init__(scope, "workloads", target, root, purpose)
        if target.on_gke:
            from stacks.cluster.run_support import GkeRunSupport

            support: GkeRunSupport | ExistingRunSupport = GkeRunSupport(self, runs, servers)
        else:
            support = ExistingRunSupport(self)

        ready = self._wait_for_webhooks(runs, support.first)
        first = self._add_shared(support.manifests, runs, [*support.first, *ready])
        # The pods need their account and their grants until they have saved.
        first = [steps.on_destroy(self, "drain", "after_removing_runs", first)]

        TerraformVariable(self, STORED_KEYS, type="map(string)", description="Set by `up`, in an upgrade.")
        self.add_override(f"variable.{STORED_KEYS}.default", {"none": ""})  # CDKTF drops an empty map.
        if any(run.swept for run in runs):
            self._add_healthy()
        uploaded: dict[str, ITerraformDependable] = {}
        releases: dict[str, ITerraformDependable] = {}
        for run in sorted(runs, key=lambda run: len(run.ancestors)):
            large = {uploads(f)[0].id: f for f in run.inputs.values() if through_the_claim(target, f)}
            others = [found for found in run.inputs.values() if not through_the_claim(target, found)]
            files = {file.id: file for found in others for file in uploads(found)}
            for found in (each for each in others if each.is_packed and uploads(each)[0].id not in uploaded):
                (archive,) = uploads(found, self._staging)
                files[archive.id] = archive
            uploaded |= {id: support.upload(file) for id, file in files.items() if id not in uploaded}
            uploaded |= {
                id: self._copy_to_claim(id, found) for id, found in large.items() if id not in uploaded
            }
            after = [*first, *(uploaded[id] for id in [*files, *large])]
            # The supervisor would take a parent that has no workload yet for one that is over.
            after += [
                releases[each.id] for _, parent in run.parents for each in parent.runs if each.id in releases
            ]
            releases[run.id] = self._add_run(run, support.ended(run), support.values, after)
        last = [
            *first,
            *releases.values(),
            *(add_server(self, each, support.values, first) for each in servers),
        ]
        steps.on_destroy(self, "endings", "before_removing_runs", last)
        steps.on_create(
            self, "tidy", "after_deploying", {"operators": json.dumps(target.environment.operators)}, last
        )

    def _wait_for_webhooks(self, runs: Sequence[Run], after: Dependencies) -> Dependencies:
        """Waits in each deploy that changes the environment or starts a run."""
        environment = self.target.environment
        if not set(environment.operators) - {"mpi"}:  # which has no webhook
            return []
        records = ", ".join(f"terraform_data.revision_{release_name(run.id)}.id" for run in runs)
        shared = json.dumps(
            [environment.operators, supervisor.manifests(self.target, runs), local_queues(self.target)]
        )
        facts = {
            "shared": digest(shared),
            "runs": f"${{sha256(jsonencode([{records}]))}}",
        }
        return [steps.on_create(self, "webhooks", "wait_for_webhooks", facts, after)]

    def _add_shared(
        self, own: list[dict[str, Any]], runs: Sequence[Run], after: Dependencies
    ) -> Dependencies:
        """Adds the release that the runs share, if there is anything in it. Returns what they must follow."""
        target = self.target
        shared = [*own, *local_queues(target), *supervisor.manifests(target, runs)]
        runtimes = cluster_runtimes(target)
        if not (shared or runtimes):
            return after
        values = [chart_values(shared)]
        if runtimes:  # Someone else's Trainer has its own, under the same names.
            self.add_override("locals.with_runtimes", chart_values(shared, apart=runtimes))
            values.append(f'${{({installs(self)["kubeflow-trainer"]}) == 1 ? local.with_runtimes : ""}}')
        return [
            self.release(
                "shared", name=target.prefix, namespace=target.namespace, values=values, depends_on=after
            )
        ]

    @property
    def _staging(self) -> Path:
        return Path(App.of(self).outdir, "archives").absolute()

    def _copy_to_claim(self, id: str, found: Input) -> ITerraformDependable:
        """Copies an input to the claim, which no provider can do. A destroy leaves the copy there."""
        copy = trigger(self, f"input_{id}", {"namespace": self.target.namespace, "claim": self.target.claim})
        local_exec(
            copy,
            upload.__name__,
            upload.argument(self.target, found, kubeconfig(), self._staging),
        )
        return copy

    def _add_run(self, run: Run, ended: str, values: list[str], after: Dependencies) -> ITerraformDependable:
        """Adds a run's release. Pod templates are immutable, and an upgrade would restart a cleaned-up Job.

        So a release is never upgraded: it is replaced when the run's settings change, and else left alone.
        """
        target, name, workload = self.target, release_name(run.id), Workload(self.target, run)
        settings = trigger(self, f"settings_{name}", {"settings": workload.settings})
        # The keys as they were when the settings last changed, for the review.
        settings.add_override("input", f'${{lookup(var.{STORED_KEYS}, "{name}", "{keys.encode(run)}")}}')
        settings.add_override("lifecycle.ignore_changes", ["input"])
        attempt: int | str = workload.compute.attempt
        if run.swept:
            # It keeps its attempt while it is healthy. The first release's runs have no settings to match.
            by_name = f'lookup(local.{HEALTHY}, "{name}", {attempt})'
            attempt = f'${{lookup(local.{HEALTHY}, "{workload.settings}", {by_name})}}'
        # `up` and `down` read these back from the state, where they outlive the experiment's file.
        facts = {
            "release": name,
            "run": run.id,
            "attempt": attempt,
            "pool": workload.pool,
            "revision": workload.revision,
        }
        # The first release kept only this record, with a hash of the pods' text as its revision. Creating the
        # settings beside it replaces nothing, unless their keys differ from those that it holds.
        record = trigger(self, f"revision_{name}", facts)
        record.add_override("input", f"${{terraform_data.{settings.friendly_unique_id}.input}}")
        record.add_override("lifecycle.ignore_changes", ["triggers_replace.revision"])
        record.add_override(
            "lifecycle.replace_triggered_by", [f"terraform_data.{settings.friendly_unique_id}"]
        )
        objects = manifests(target, run)
        if workload.kind == "trainjob":
            facts = {"record": f"${{terraform_data.{record.friendly_unique_id}.id}}"}
            runtime, job = objects[-2:]
            step = steps.on_create(
                self, f"runtime_{name}", "before_trainjob", facts, after, runtime=runtime, job=job
            )
            step.add_override(f"provisioner.local-exec.environment.{ENDED}", f"${{{ended}}}")
            after = [step]
        return self.release(
            f"run_{name}",
            name=name,
            namespace=target.namespace,
            values=[chart_values(objects), f"ended: ${{{ended}}}", *values],
            depends_on=after,
            lifecycle={
                "ignore_changes": "all",
                "replace_triggered_by": [f"terraform_data.{record.friendly_unique_id}"],
            },
        )

    def _add_healthy(self) -> None:
        """Defines which runs are healthy: as `plan` or `up` finds them, or as the supervisor last did."""
        TerraformVariable(
            self,
            HEALTHY,
            type="map(number)",
            description="The attempt of each run that is active or finished, by the digest of its settings.",
        )
        self.add_override(f"variable.{HEALTHY}.default", {"unknown": 0})
        records = DataKubernetesConfigMapV1(
            self,
            "supervisor",
            metadata={"name": self.target.supervisor, "namespace": self.target.namespace},
            count=count_if_deployed("cluster"),
        )
        seen = f'tomap(try(jsondecode({address(records)}[0].data["healthy"]), {{}}))'
        self.add_override(f"locals.{HEALTHY}", f"${{can(var.{HEALTHY}.unknown) ? {seen} : var.{HEALTHY}}}")


class ExistingRunSupport:
    """What runs need on an existing cluster. It is the counterpart of `run_support.GkeRunSupport`."""

    def __init__(self, stack: KubernetesStack) -> None:
        self.stack, target = stack, stack.target
        anchor = ConfigMapV1(
            stack, "anchor", metadata=self._metadata(target.prefix), data={"environment": target.name}
        )
        steps.before_destroying(stack, anchor, "after_removing_runs")  # for the supervisor's pods
        self.first: Dependencies = [anchor]
        self.manifests: list[dict[str, Any]] = []
        # The chart checks the Secret, because a data source would copy its values into the state.
        secret = {"name": target.secrets, "keys": target.environment.secrets}
        self.values = [json.dumps({"secret": secret})] if target.environment.secrets else []
        self._ended = DataKubernetesConfigMapV1(
            stack,
            "ended",
            metadata={"name": target.ended_runs, "namespace": target.namespace},
            count=count_if_deployed("cluster"),
        )

    def upload(self, file: Upload) -> ITerraformDependable:
        return ConfigMapV1(
            self.stack,
            f"input_{file.id}",
            metadata=self._metadata(file.config_map(self.stack.target)),
            binary_data={CONFIG_MAP_KEY: f"${{sensitive(filebase64({quoted(file.source)}))}}"},
        )

    def ended(self, run: Run) -> str:
        """Returns an expression: whether `down` noted this attempt's end. Terraform can't see the claim."""
        noted = f'{address(self._ended)}[0].data["{release_name(run.id)}"]'
        return f'try({noted}, "") == "{run.experiment.compute.attempt}"'

    def _metadata(self, name: str) -> dict[str, Any]:
        return {"name": name, "namespace": self.stack.target.namespace, "labels": self.stack.labels}
