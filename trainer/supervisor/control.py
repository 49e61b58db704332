"""Makes one pass of the supervisor over its namespace.

It first stores what it has decided, and then brings the workloads into line with that. So a pass that is
cut short loses nothing, and of two at once only one counts.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.error import HTTPError

from trainer.runs.notification import Notification
from trainer.supervisor import mpijobs, notify, objects, parents, servers, usage
from trainer.supervisor.api import KubernetesClient
from trainer.supervisor.objects import CONFIG_MAPS, KUEUE_WORKLOADS, PODS, RUN_LABEL, Manifest, Resource
from trainer.supervisor.usage import PEER_SECONDS, Usage

LOST_SECONDS = 45  # after Kubernetes has marked the node as lost, in case it comes back
KEPT_ENDINGS = 300  # of runs that it has ended; a ConfigMap holds 1 MiB


@dataclass(frozen=True)
class SupervisedRun:
    """A deployed run as one pass of the supervisor sees it: its workload and its pods."""

    resource: Resource
    workload: Manifest
    pods: list[Manifest]
    queued: Manifest | None
    """Its Workload in Kueue."""

    @property
    def name(self) -> str:
        return str(self.workload["metadata"]["name"])

    @property
    def uid(self) -> str:
        return str(self.workload["metadata"]["uid"])

    @property
    def pool(self) -> str:
        """A key that is equal for runs that compete for the same nodes."""
        return json.dumps(sorted({json.dumps(pod["spec"].get("nodeSelector")) for pod in self.pods}))

    @property
    def is_mpijob(self) -> bool:
        return self.resource == objects.WORKLOADS["mpi"]

    @property
    def held_back(self) -> bool:
        return objects.deactivated(self.queued) if self.queued else objects.suspended(self.workload)


def supervise(api: KubernetesClient, name: str, operators: Sequence[str], now: float) -> None:
    """Checks every run and acts on it. `name` is that of the supervisor's ConfigMap."""
    stored = api.call("GET", CONFIG_MAPS, name)
    pods = api.items(PODS, RUN_LABEL)
    replicas = api.items(PODS, objects.SERVER_LABEL)
    for pod in pods + replicas + api.items(PODS, f"{objects.ROLE_LABEL},!{RUN_LABEL}"):
        if now - (objects.lost_since(pod, now) or now) >= LOST_SECONDS:
            _give_up(api, pod)
    deployed = list(_runs(api, operators, pods))
    # Those of the first release state no limits, and are left alone.
    runs = [run for run in deployed if objects.revision(run.workload)]
    usages = _decide(runs, usage.decode(stored.get("data", {})), now)
    _note_shortages(api, runs, usages)
    _look_after_servers(api, replicas, pods, usages, now)
    if children := [run for run in runs if run.name in usages and objects.awaited(run.workload)]:
        outcomes = _outcomes(deployed, usages, _notes(api, name))
        for child in children:
            used, awaited = usages[child.name], objects.awaited(child.workload)
            if not used.reason:
                parents.follow(used, awaited, outcomes, now)
            if not (used.reason or parents.accepts_worse(child.workload)):
                parents.refuse_worse(used, awaited, outcomes)
    data = usage.encode(usages) | {"checked": str(now), "healthy": json.dumps(_healthy(runs, usages))}
    over = [run for run in runs if run.name not in usages or usages[run.name].reason]
    data["over"] = json.dumps([run.uid for run in over])
    unchanged = {"resourceVersion": stored["metadata"]["resourceVersion"]}
    with _unless(409):
        api.call("PATCH", CONFIG_MAPS, name, {"metadata": unchanged, "data": data})
        try:
            for run in runs:
                if run.name in usages:
                    _act(api, run, usages[run.name], now)
        finally:  # Last, so that it delays nothing. No later pass would send them.
            notify.send(_news(over, usages, stored.get("data", {})))


def _news(over: list[SupervisedRun], usages: dict[str, Usage], stored: dict[str, str]) -> list[Notification]:
    """Returns the notifications of the runs that have ended since the last pass."""
    known = json.loads(stored.get("over", "[]"))
    if "checked" in stored and "over" not in stored:  # An earlier release made that pass.
        known = [run.uid for run in over if run.name not in usages]
    found = (
        notify.news(run.workload, run.pods, usages.get(run.name)) for run in over if run.uid not in known
    )
    return list(filter(None, found))


def _runs(api: KubernetesClient, operators: Sequence[str], pods: list[Manifest]) -> Iterator[SupervisedRun]:
    queued: dict[str, Manifest] = {}
    with _unless(404):
        for each in api.items(KUEUE_WORKLOADS, objects.KUEUE_OWNER_LABEL) if "kueue" in operators else ():
            queued[each["metadata"]["labels"][objects.KUEUE_OWNER_LABEL]] = each
    for operator, resource in objects.WORKLOADS.items():
        with _unless(404):
            for workload in api.items(resource, RUN_LABEL) if operator in (None, *operators) else ():
                metadata = workload["metadata"]
                if not metadata.get("ownerReferences"):
                    own = [pod for pod in pods if pod["metadata"]["labels"][RUN_LABEL] == metadata["name"]]
                    yield SupervisedRun(resource, workload, own, queued.get(metadata["uid"]))


def _decide(runs: Sequence[SupervisedRun], earlier: dict[str, Usage], now: float) -> dict[str, Usage]:
    present = {run.name for run in runs}
    ended = [(name, used) for name, used in earlier.items() if used.reason and name not in present]
    usages = dict(sorted(ended, key=lambda item: item[1].checked)[-KEPT_ENDINGS:])
    freed: set[str] = set()
    # The youngest run gives way, and only one of a pool at a time: its nodes may be all that another lacks.
    by_age = sorted(runs, key=lambda r: (r.workload["metadata"]["creationTimestamp"], r.name), reverse=True)
    for run in by_age:
        metadata, revision = run.workload["metadata"], objects.revision(run.workload)
        assert revision
        if objects.outcome(run.workload) != "active":
            continue
        used = earlier.get(run.name)
        if not used or used.uid != metadata["uid"]:
            created = objects.timestamp(metadata["creationTimestamp"])
            used = Usage(metadata["uid"], metadata["annotations"][objects.RUN_ID], revision[1], created)
        usages[run.name] = used
        if not used.reason:
            used.count(run.workload, run.pods, now)
        if not used.reason and run.is_mpijob:
            mpijobs.count_failures(used, run.workload, run.pods)
        if used.retry_at and now >= used.retry_at and not run.held_back:
            used.retry_at, used.is_displaced = None, False
        if used.waiting_seconds >= PEER_SECONDS and not used.retry_at and run.pool not in freed:
            used.give_back(now)
            freed.add(run.pool)
    return usages


def _note_shortages(api: KubernetesClient, runs: Sequence[SupervisedRun], usages: dict[str, Usage]) -> None:
    waiting = [run for run in runs if run.name in usages and not all(map(objects.node_of, run.pods))]
    events = api.items(objects.EVENTS, "") if waiting else []
    for run in waiting:
        usages[run.name].shortage = objects.why_no_node(run.name, events) or usages[run.name].shortage


def _look_after_servers(
    api: KubernetesClient,
    replicas: list[Manifest],
    pods: list[Manifest],
    usages: dict[str, Usage],
    now: float,
) -> None:
    """One run gives way in a pass, and each only once to a replica, which may be waiting for more."""
    rollouts: list[servers.Rollout] = []
    with _unless(403):  # The right to read them goes with the last of them.
        rollouts = servers.rollouts(api, replicas) if replicas else []
    for rollout in rollouts:
        with _unless(404, 409):
            servers.watch(api, rollout, now)
    for replica, name in servers.displaced(rollouts, pods, now):
        used = usages.get(name)
        if used and not (used.reason or used.retry_at or used.gave_way_to == replica):
            used.give_way(replica, now)
            return


def _notes(api: KubernetesClient, name: str) -> dict[str, str]:
    """Returns what `stop` and `down` have recorded, in the ConfigMap beside the supervisor's own."""
    with _unless(403, 404):  # The right to read it goes before the last child does.
        return dict(api.call("GET", CONFIG_MAPS, f"{name.removesuffix('supervisor')}ended").get("data", {}))
    return {}


def _outcomes(
    runs: Sequence[SupervisedRun], usages: dict[str, Usage], notes: dict[str, str]
) -> parents.RunOutcomes:
    failures = {name: used.message for name, used in usages.items() if used.reason}
    states = {run.name: objects.outcome(run.workload) for run in runs}
    for run in runs:
        given_back = run.name in usages and usages[run.name].retry_at
        if states[run.name] == "failed":
            failures[run.name] = parents.cause_of_failure(run.workload)
        elif states[run.name] == "active" and objects.deactivated(run.queued) and not given_back:
            failures.setdefault(run.name, "its Workload in Kueue is deactivated")
    finished = {name for name, state in states.items() if state == "finished"}
    worse = {run.name for run in runs if run.name in finished and parents.ended_worse(run.pods)}
    return parents.RunOutcomes(states.keys() - finished - failures.keys(), finished, failures, notes, worse)


def _healthy(runs: Sequence[SupervisedRun], usages: dict[str, Usage]) -> dict[str, int]:
    """Returns the attempt of each run that a higher `compute.attempt` leaves alone, for plain cdktf."""

    def healthy(run: SupervisedRun) -> bool:
        if (used := usages.get(run.name)) is None:
            return objects.outcome(run.workload) == "finished"
        halted = objects.deactivated(run.queued) and not used.retry_at
        return not (used.reason or halted or any(map(objects.refused_start, run.pods)))

    return dict(filter(None, (objects.revision(run.workload) for run in runs if healthy(run))))


def _act(api: KubernetesClient, run: SupervisedRun, used: Usage, now: float) -> None:
    with _unless(404, 409):
        if used.reason:
            print(f"Ending {used.run}: {used.message}", file=sys.stderr)
            options = {"propagationPolicy": "Background", "preconditions": {"uid": used.uid}}
            api.call("DELETE", run.resource, run.name, options)
        elif objects.awaited(run.workload):
            if not used.active_parents:
                print(f"Releasing {used.run}", file=sys.stderr)
                with _unless(422):  # A deploy has replaced it since.
                    api.call("PATCH", run.resource, run.name, parents.release(run.workload))
        elif used.retry_at and (hold := now < used.retry_at) != run.held_back:
            print(f"{'Giving back the nodes of' if hold else 'Retrying'} {used.run}", file=sys.stderr)
            if run.queued:  # Kueue would resume a workload that is only suspended.
                change = {"spec": {"active": not hold}}
                api.call("PATCH", KUEUE_WORKLOADS, run.queued["metadata"]["name"], change)
            else:
                api.call("PATCH", run.resource, run.name, objects.suspension(run.workload, hold))
    if run.is_mpijob and not used.reason:
        _revive(api, run)


def _revive(api: KubernetesClient, run: SupervisedRun) -> None:
    """Has an MPIJob's operator replace its failed workers, and a launcher that it may be unable to resume."""
    for pod in objects.failed_workers(run.pods):
        print(f"Replacing {pod['metadata']['name']}", file=sys.stderr)
        with _unless(404, 409):
            api.call(
                "DELETE", PODS, pod["metadata"]["name"], {"preconditions": {"uid": pod["metadata"]["uid"]}}
            )
    jobs = objects.WORKLOADS[None]
    for job in mpijobs.stuck_launchers(run.workload, api.items(jobs, f"app={run.name}")):
        print(f"Replacing {job['metadata']['name']}", file=sys.stderr)
        unchanged = {"resourceVersion": job["metadata"]["resourceVersion"]}
        options = {"propagationPolicy": "Background", "preconditions": unchanged}
        with _unless(404, 409):
            api.call("DELETE", jobs, job["metadata"]["name"], options)
    with _unless(404, 409, 422):
        if objects.evicted(run.workload):
            api.call("PATCH", run.resource, f"{run.name}/status", mpijobs.without_eviction(run.workload))
        # Kueue has taken it for over, and given its quota away. Without its Workload, it queues again.
        if run.queued and objects.conditions(run.queued).get("Finished", {}).get("reason") == "Failed":
            api.call("DELETE", KUEUE_WORKLOADS, run.queued["metadata"]["name"])


def _give_up(api: KubernetesClient, pod: Manifest) -> None:
    """Deletes a pod and its finalizer, so that its Job replaces it and counts no failure."""
    name, same = pod["metadata"]["name"], {"uid": pod["metadata"]["uid"]}
    print(f"Giving up {name}, because its node {objects.node_of(pod)} is lost", file=sys.stderr)
    with _unless(404, 409, 422):
        left = api.call("DELETE", PODS, name, {"gracePeriodSeconds": 0, "preconditions": same})
        if change := objects.without_finalizers(left):
            api.call("PATCH", PODS, name, change)


@contextmanager
def _unless(*statuses: int) -> Iterator[None]:
    """Ends the block quietly on an answer with one of these statuses."""
    try:
        yield
    except HTTPError as error:
        if error.code not in statuses:
            raise
