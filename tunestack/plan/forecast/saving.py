"""Estimates how long training waits for its checkpoints, and the run for its model to be saved."""

from trainer.sizing import saving
from tunestack.plan.forecast.fit import CHECKPOINT_BYTES, Fit
from tunestack.plan.forecast.work import TrainingWork

# Bytes a second, for the fast end of the range and then for the slow one.
COPY_RATE = 2e9, 0.5e9  # of each rank, into host memory
DISK_RATE = 0.5e9, 0.15e9  # of a node's boot disk
UPLOAD_RATE = 1e9, 0.2e9  # of a node


def saving_seconds(fit: Fit, work: TrainingWork, training: float, evaluations: int, end: int) -> float:
    """`training` is the seconds of all steps, and `end` is 0 for the fast end of the range or 1."""
    settings, steps = fit.footprint.settings, work.steps or 1
    every, (pause, upload) = settings.checkpoint, _checkpoint_seconds(fit, end)
    model = fit.footprint.trained * (fit.footprint.width if settings.method == "full" else 4)
    waited = model / DISK_RATE[end] + model / UPLOAD_RATE[end]
    if settings.eval.best:  # The first evaluation is the best so far, and every later one may be.
        waited += pause * (evaluations - 1 if end else 1)
    if between := every.every_steps or (every.every_epochs or 0) * (work.steps_per_epoch or steps):
        for_the_last_upload = max(0, upload - training * between / steps)
        return waited + (steps - 1) // between * (pause + for_the_last_upload) + pause + upload
    interval = max((every.every_minutes or saving.DEFAULT_MINUTES) * 60, upload)
    if every.every_minutes:
        return waited + training // interval * pause + pause + upload
    waited += training // max(interval, saving.seconds_until_affordable(pause, pause)) * pause
    if saving.affords_last_checkpoint(pause + upload, waited, training + waited):
        waited += pause + upload
    return waited


def _checkpoint_seconds(fit: Fit, end: int) -> tuple[float, float]:
    """Returns the pause for one checkpoint, and its upload, on a node that writes."""
    layout, size, writers = fit.layout, float(fit.footprint.trained * CHECKPOINT_BYTES), 1
    if layout.shards_optimizer:
        size, writers = size * layout.replicas / fit.workload.compute.nodes, fit.workload.processes
    room = (fit.host.available or 0) * (1 - saving.SPARE_MEMORY_SHARE) - fit.host.needed + fit.need.saving
    in_memory = max(0, min(size, room))
    return in_memory / writers / COPY_RATE[end] + (size - in_memory) / DISK_RATE[end], size / UPLOAD_RATE[end]
