"""Defines the steps that the stacks run, each named for its place in a deploy or a teardown."""

import os
import sys
from typing import Any

from stacks.cloud import secrets
from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import CLAIMS, Cluster, connect
from stacks.config.operators import QUEUES
from stacks.config.promotion import Promotion
from stacks.config.target import Target
from stacks.lifecycle import draining, endings, gate, guards, installation, removal, webhooks
from stacks.lifecycle.order import ENDED
from stacks.lifecycle.ownership import Ownership
from stacks.lifecycle.releases import releases_in
from stacks.workloads.serving.server import Server
from trainer.supervisor.objects import Manifest


class LifecycleSteps:
    """The hooks that Terraform calls while it deploys or destroys one environment.

    Each may be run again, and has nothing to do if the cluster is gone.
    """

    def __init__(self, target: Target, *, delete_others: bool) -> None:
        self.target, self.delete_others = target, delete_others

    # While Terraform plans. These only read, and return what a data source gets.

    def find_operators(self) -> dict[str, str]:
        cluster, names = self._cluster(), self.target.environment.operators_to_install
        found = {name: installation.find(cluster, name) for name in names}
        problems = "\n".join(dict.fromkeys(each.problem for each in found.values() if each.problem))
        return {name: each.state for name, each in found.items()} | {"problems": problems}

    def find_secrets(self) -> dict[str, str]:
        fix = f"run `tunestack secret set {{}} --env {self.target.name}`"
        problems = [f"{name} has no value; {fix.format(name)}" for name in secrets.missing(self.target)]
        return {"problems": "\n".join(problems)}

    def find_runs_over(self, attempts: dict[str, int]) -> dict[str, str]:
        return dict.fromkeys(sorted(endings.over_in_bucket(self.target.bucket, attempts)), "true")

    def check_pins(self, promotions: dict[str, Any]) -> dict[str, str]:
        """An error counts as a refusal, which unlike a failure of this step can't block a destroy."""
        servers = [
            Server(self.target, name, Promotion.model_validate(each)) for name, each in promotions.items()
        ]
        try:
            found = gate.admissions(servers, connect(self.target)).values()
        except CloudError as error:
            return {"problems": f"the pinned models can't be checked: {error}"}
        return {"problems": "\n".join(str(problem) for each in found for problem in each.problems)}

    # In a deploy.

    def before_installing(self, release: str) -> None:
        installation.prepare(self._cluster(), release)

    def wait_for_webhooks(self) -> None:
        webhooks.wait_for_operators(self._cluster())

    def before_trainjob(self, runtime: Manifest, job: Manifest) -> None:
        if os.environ[ENDED] != "true":
            webhooks.create_runtime(self._cluster(), runtime, job)

    def after_deploying(self) -> None:
        """Removes the operators that have left the environment's file, now that no run of ours uses them."""
        operators = self.target.environment.operators
        cluster, wanted = self._cluster(), [*operators, *([QUEUES] if "kueue" in operators else [])]
        if removal.remove_unused(cluster, but=wanted) and not self.target.on_gke:
            removal.remove_namespace(cluster)

    # In a teardown.

    def before_removing_runs(self) -> None:
        guards.require_unprotected(self.target)
        if not (cluster := connect(self.target)):
            return
        if self.target.on_gke and not self.delete_others:
            guards.require_only_ours(cluster)
        endings.note_ended(cluster)
        removal.forget_removed_kinds(cluster, releases_in(cluster, self.target.namespace).values())
        removal.bypass_dead_kueue(cluster, delete_others=self.delete_others)
        if self.delete_others:
            for found in Ownership(cluster).others_workloads():
                if found.resource != CLAIMS:  # now, while the operators are there to end them
                    cluster.delete(found.resource, found.manifest)

    def after_removing_runs(self) -> None:
        if cluster := connect(self.target):
            draining.wait_for_removed_runs(cluster)

    def before_removing_namespace(self, namespace: str) -> None:
        if not (cluster := connect(self.target)):
            return
        if not self.delete_others:
            # The runs' namespace goes only in a teardown, whose state may hold none of the other steps.
            guards.require_only_ours(cluster, "" if namespace == self.target.namespace else namespace)
        if namespace == self.target.operators_namespace:
            removal.remove_unused(cluster, delete_others=self.delete_others)
            guards.require_no_operator_kept(cluster)

    def before_uninstalling(self, release: str) -> None:
        cluster = connect(self.target)
        if cluster and (found := releases_in(cluster, self.target.operators_namespace).get(release)):
            removal.clear(found, delete_others=self.delete_others)

    def after_uninstalling(self) -> None:
        removal.remove_namespace(self._cluster())

    def before_deleting_cluster(self) -> None:
        guards.require_unprotected(self.target)
        if self.delete_others or not (cluster := connect(self.target)):
            return
        guards.require_only_ours(cluster)
        if disks := draining.disks_left(cluster):
            print(f"Still billed, so delete them yourself: the disks {', '.join(disks)}", file=sys.stderr)

    def before_deleting_results(self) -> None:
        guards.require_no_results(self.target)

    def _cluster(self) -> Cluster:
        if not (cluster := connect(self.target)):
            raise CloudError(
                f"the cluster {self.target.prefix} isn't up; deploy {self.target.name}-cluster first"
            )
        return cluster
