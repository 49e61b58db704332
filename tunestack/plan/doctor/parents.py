"""Checks that each `run://` model exists, or that the deploy will produce it."""

from collections.abc import Iterator

from stacks.cloud.runs_bucket import RunsBucket
from stacks.config.run import Parent, Run
from stacks.workloads.workload import Workload
from trainer.location import RunModelPath
from trainer.runs.folder import RESULT_JSON
from trainer.runs.ranking import ranked, value_of
from trainer.runs.record import RunRecord, TrainingResult
from trainer.runs.verdict import worse
from trainer.supervisor import objects
from tunestack.plan.doctor.deploy import Deploy
from tunestack.plan.doctor.findings import Finding, failed_if


def earlier_run(deploy: Deploy, run: Run, location: str) -> Iterator[Finding]:
    """Checks `run://NAME/HASH`, which starts without waiting for that run."""
    target, model = deploy.target, RunModelPath(location)
    check, earlier, name = f"model {location}", model.path, model.experiment
    fix = f"correct it, or write run://{name} to wait for that experiment's current run"
    result = _result(deploy, earlier) if target.on_gke else None
    finished = result is not None if target.on_gke else _finished_in_cluster(deploy, earlier)
    if result and (finding := _worse(deploy, run, location, earlier, result)):
        yield finding
    elif finished:
        yield Finding(check, "passed", "that run has finished")
    elif any(each.run.id == earlier for each in deploy.pending()):
        yield Finding(check, "warning", f"that run may not have finished, and {run.name} doesn't wait", fix)
    elif target.on_gke:
        stops = any(location in each.run.locations for each in deploy.pending())
        message = f"gs://{target.bucket} has no result of that run, and this deploy doesn't produce it"
        yield Finding(check, failed_if(stops), message, fix)
    else:
        message = f"this deploy doesn't produce it, so {run.name} fails unless the claim already has it"
        yield Finding(check, "warning", message, fix)


def parent(deploy: Deploy, run: Run, awaited: Parent) -> Iterator[Finding]:
    """Checks on GKE the parent's runs that are already over."""
    location = f"run://{awaited.name}"
    check, criterion = f"model {location}", awaited.criterion
    pending = deploy.pending()
    status = failed_if(any(location in each.run.locations for each in pending))
    names = {each.name for each in pending}
    results = {}
    for over in (each for each in awaited.runs if Workload(deploy.target, each).name not in names):
        if (result := _result(deploy, over.id)) is None:
            fix = f"raise compute.attempt in {over.name}, or take {run.name} out of this environment"
            yield Finding(check, status, f"{over.id} has ended without a result", fix)
            return
        if criterion and value_of(result, criterion) is None:
            fix = f"rank by what its result has, or name one run as run://{over.name}/HASH"
            message = f"{over.id} finished without {criterion}, which ranks the sweep"
            yield Finding(check, status, message, fix)
            return
        results[over.id] = result
    order = ranked(results, criterion) if criterion else list(results)
    decided = order and len(results) == len(awaited.runs)
    finding = _worse(deploy, run, location, order[0], results[order[0]]) if decided else None
    yield finding or Finding(check, "passed", "its runs have finished, or are part of this deploy")


def _worse(deploy: Deploy, run: Run, location: str, taken: str, result: TrainingResult) -> Finding | None:
    """Finds a result that the child's launcher would refuse."""
    if run.experiment.accept_worse or not (why := worse(result)):
        return None
    stops = any(each.run.id == run.id for each in deploy.pending())
    fix = f"improve it, or set accept_worse: true in {run.name}"
    return Finding(f"model {location}", failed_if(stops), f"{taken} is {why}", fix)


def _result(deploy: Deploy, run: str) -> TrainingResult | None:
    files = RunsBucket(deploy.target).folder(run)
    # If the file is closed to us, Google says why more plainly here than in answer to a download.
    return None if files.age(RESULT_JSON) is None else RunRecord(files).result


def _finished_in_cluster(deploy: Deploy, run: str) -> bool:
    return any(
        workload["metadata"].get("annotations", {}).get(objects.RUN_ID) == run
        and objects.outcome(workload) == "finished"
        for _, workload in deploy.cluster().run_workloads()
    )
