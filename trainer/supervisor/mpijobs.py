"""Gives an MPIJob the failure policy that the other kinds get from their controllers.

Its operator doesn't replace a failed worker, gives up on an evicted one, and can't tell exit codes apart.
So the launcher's Job retries without a limit, and the supervisor counts the crashes.
"""

from collections.abc import Iterable, Sequence

from trainer.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED
from trainer.supervisor import objects
from trainer.supervisor.objects import Manifest
from trainer.supervisor.usage import Usage

# An error may quote a row, and the account that reviews pull requests can read the supervisor's records.
SEE_LOGS = "`tunestack logs` shows why"


def count_failures(used: Usage, workload: Manifest, pods: Sequence[Manifest]) -> None:
    """Ends the run on bad input, or once its workers or its launcher have crashed too often."""
    failed = [pod for pod in objects.failed_pods(pods) if not _interrupted(pod)]
    if any(_exit_code(pod) == EXIT_BAD_INPUT for pod in failed):
        used.end("failed", f"it exited with code 2, which is never retried; {SEE_LOGS}")
        return
    stated = workload["metadata"]["annotations"].get(objects.MAX_RESTARTS)
    most = int(stated or workload["spec"]["runPolicy"]["backoffLimit"])
    new = [pod for pod in failed if pod["metadata"]["uid"] not in used.counted_pods]
    used.counted_pods = [pod["metadata"]["uid"] for pod in failed]
    # Workers that crash together have one cause. There is one launcher at a time.
    used.worker_crashes += any(objects.mpi_role(pod) == "worker" for pod in new)
    used.launcher_crashes += sum(objects.mpi_role(pod) == "launcher" for pod in new)
    for role, crashes in ("workers", used.worker_crashes), ("launcher", used.launcher_crashes):
        if crashes > most:
            used.end(
                "failed",
                f"its {role} failed {crashes} times, more than compute.max_restarts allows; {SEE_LOGS}",
            )


def stuck_launchers(workload: Manifest, jobs: Iterable[Manifest]) -> list[Manifest]:
    """Returns its launcher's Job, if that was suspended after it had started.

    An operator that someone else installed from its own manifest lacks the right to resume such a Job,
    and would keep the workers waiting for it. Once the Job is deleted, the operator creates it again.
    """
    uid = workload["metadata"]["uid"]
    own = [job for job in jobs if any(o["uid"] == uid for o in job["metadata"].get("ownerReferences", ()))]
    return [job for job in own if job["spec"].get("suspend") and job["status"].get("startTime")]


def without_eviction(workload: Manifest) -> Manifest:
    """Returns the patch of its status that takes back the failure which an evicted worker has caused."""
    others = [each for each in workload["status"]["conditions"] if each["type"] != "Failed"]
    return {"metadata": {"uid": workload["metadata"]["uid"]}, "status": {"conditions": others}}


def _exit_code(pod: Manifest) -> int | None:
    for status in pod["status"].get("containerStatuses", ()):
        if status["name"] == "node":
            code: int | None = status["state"].get("terminated", {}).get("exitCode")
            return code
    return None


def _interrupted(pod: Manifest) -> bool:
    """Tells whether the pod was told to stop. A pod has a reason of its own only if its kubelet ended it."""
    disrupted = "DisruptionTarget" in objects.conditions(pod) or pod["status"].get("reason")
    return bool(disrupted) or _exit_code(pod) == EXIT_INTERRUPTED
