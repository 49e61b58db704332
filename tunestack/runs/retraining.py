"""Refuses a deploy that would train a run again, only because its experiment states a former default.

In format 1 these values were fixed defaults, and so no part of a run's id. Now an omitted one is chosen, so
a stated one counts.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from stacks.cloud.claim.manifest import claim_pod
from stacks.cloud.claim.pod import opened
from stacks.cloud.claim.session import ClaimFiles
from stacks.cloud.errors import CloudError
from stacks.cloud.kubernetes_api import connect
from stacks.cloud.runs_bucket import RunsBucket
from stacks.config.run import Parent, Run
from stacks.config.target import Target
from trainer.errors import BadInput
from trainer.runs.record import RunRecord
from trainer.spec.former_defaults import former_defaults

Chosen = Mapping[str, float]


def refuse_retraining(target: Target, runs: Sequence[Run], deployed: Collection[str]) -> None:
    """Raises BadInput for each run that the environment has under its former id, and not under today's."""
    ids = {run.id for run in runs}
    pairs = [(run, former_run(run).id) for run in runs if run.id not in deployed]
    # A former id that is still in the workspace, as `null` in a sweep, is kept beside the new one.
    if not (renamed := [(run, former) for run, former in pairs if former not in ids]):
        return
    wanted = {former_run(each).id for run, _ in renamed for each in (*run.ancestors, run)}
    try:
        stored = _stored(target, wanted | {run.id for run, _ in renamed})
    except CloudError as error:
        if not any(former in deployed for _, former in renamed):
            fix = "so it is unknown whether a run would be trained again; to go ahead, pass --retrain"
            raise CloudError(f"{error}; {fix}") from None
        stored = {}
    known = {*deployed, *stored}
    problems = [
        f"{target.name} has the run {former}, and would train it anew as {run.id}, because a stated default "
        f"now counts in a run's id; to keep it, {' and '.join(dict.fromkeys(_fixes(run)))}"
        for run, former in renamed
        if former in known and run.id not in known and not _chose_otherwise(run, stored)
    ]
    if problems:
        raise BadInput(*problems, "to train anew, pass --retrain")


def former_run(run: Run) -> Run:
    """Returns the run under its former id: without the former defaults that it and its ancestors state."""

    def former_parent(parent: Parent) -> Parent:
        return Parent(parent.name, tuple(map(former_run, parent.runs)))

    return replace(
        run,
        experiment=run.experiment.with_train(dict.fromkeys(_stated_defaults(run))),
        parent=run.parent and former_parent(run.parent),
        reward_parents={location: former_parent(each) for location, each in run.reward_parents.items()},
    )


def _stated_defaults(run: Run) -> dict[str, float]:
    experiment, former = run.experiment, former_defaults(run.experiment)
    if not run.recipe:  # Without a model and data, a script's learning rate always counted.
        former.pop("learning_rate", None)
    elif experiment.train.max_steps:
        del former["epochs"]  # They still don't count.
    return {key: value for key, value in former.items() if getattr(experiment.train, key) == value}


def _chose_otherwise(run: Run, stored: Mapping[str, Chosen]) -> bool:
    """Whether the former id's run chose another value than is now stated, so that this is a real edit."""
    return any(
        stored.get(former_run(each).id, {}).get(key, value) != value
        for each in (*run.ancestors, run)
        for key, value in _stated_defaults(each).items()
    )


def _fixes(run: Run) -> Iterator[str]:
    for each in *run.ancestors, run:
        for name, value in _stated_defaults(each).items():
            if (key := f"train.{name}") in each.swept:
                yield f"write null for {value:g} in {each.name}'s sweep of {key}"
            else:
                yield f"remove {key} from {each.name}"


def _stored(target: Target, ids: set[str]) -> dict[str, Chosen]:
    """Returns the chosen settings of each of the runs that has begun, and so has a result or can resume."""

    if target.on_gke:
        bucket = RunsBucket(target)
        return {id: RunRecord(bucket.folder(id)).description.chosen for id in ids & bucket.runs()}
    cluster = connect(target)
    assert cluster  # An existing cluster is never down.
    with opened(cluster.api, claim_pod(target)) as claim:
        return {id: RunRecord(ClaimFiles.of_run(claim, id)).description.chosen for id in ids & claim.runs()}
