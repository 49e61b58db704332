"""Refuses a run on torchtune whose data doesn't fill one optimizer step, since it would train nothing."""

from collections.abc import Iterator
from itertools import islice

from stacks.workloads import torchtune
from stacks.workloads.workload import Workload
from trainer.datasets.files import listing
from trainer.datasets.lines import Unreadable
from trainer.datasets.rows import counted
from trainer.datasets.schemas import ExampleBuilder
from trainer.errors import Problem


def too_few_rows(workload: Workload) -> Iterator[Problem]:
    """Reads one step's rows at most, and only of the workspace's own files."""
    run, data = workload.run, workload.run.experiment.data
    if run.experiment.compute.runtime != "torchtune" or not data:
        return
    location, sizes = data.sources("train")[0].path, torchtune.step_sizes(workload)
    if location not in run.inputs or not sizes:
        return
    in_flight, step = sizes
    builder = ExampleBuilder("sft", data.columns)
    files = listing(str(run.inputs[location].path), "train").files
    every = (record for file in files for _, record in file.records(builder.is_header, True))
    records = list(islice(every, step))
    if any(isinstance(record, Unreadable) for record in records):  # so the rest couldn't be counted
        return
    rows = len(records)
    dealt = rows + -rows % workload.processes  # its sampler repeats rows until the ranks have equally many
    if dealt < step:
        fitting = dealt // in_flight * in_flight
        fix = f"add rows, or set `global_batch_size: {fitting}`" if fitting else "add rows"
        if rows and not fitting:
            fix += ", or lower it together with compute.micro_batch_size"
        message = (
            f"torchtune would take no step: it drops an incomplete one, a step takes {step:,} rows, "
            f"and {location} has {counted(rows, 'row')}; {fix}"
        )
        yield Problem(message, "train.global_batch_size", f"experiment {run.name}")
