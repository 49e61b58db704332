import pytest

from stacks.workloads import torchtune
from stacks.workloads.workload import Workload
from tunestack.plan.forecast.rows import too_few_rows

TUNE = "model=Qwen/Qwen2.5-1.5B-Instruct", "compute.runtime=torchtune", "compute.pool=l4"


def workload(workspace, rows, *overrides):
    workspace.write("data/sums.csv", "instruction,output\n" + 'Add,"Two\nlines"\n' * rows)
    workspace.experiment(data={"train": "data/sums.csv"})
    return Workload(workspace.target(), workspace.load(*TUNE, *overrides))


@pytest.mark.parametrize(
    ("rows", "overrides", "fix"),
    [
        (15, ["compute.processes_per_node=1"], "set `global_batch_size: 15`"),
        (16, ["compute.processes_per_node=1"], None),
        (15, [], None),  # Each of two ranks gets eight, one of them a repeat.
        (9, ["compute.micro_batch_size=2"], "set `global_batch_size: 8`"),
        (9, ["compute.micro_batch_size=2", "train.global_batch_size=8"], None),
        (3, ["compute.micro_batch_size=4"], "together with compute.micro_batch_size"),
        (3, ["args=[gradient_accumulation_steps=1]"], None),
        (3, ["args=[dataset.source=other]"], None),
        (3, ["compute.runtime=torch"], None),
    ],
)
def test_data_that_fills_no_step_is_refused(workspace, rows, overrides, fix):
    problems = list(too_few_rows(workload(workspace, rows, *overrides)))
    assert [problem.message.endswith(fix) for problem in problems] == [True] * bool(fix)


def test_omitted_keys_take_one_epoch_of_whole_rows(workspace):
    passed = {"epochs=1", "batch_size=1", "gradient_accumulation_steps=8", "tokenizer.max_seq_len=null"}
    assert passed <= set(torchtune.overrides(workload(workspace, 1)))


def test_check_refuses_it(workspace, tunestack):
    workspace.write("data/sums.csv", "instruction,output\n" + "Add,Two\n" * 10)
    keys = {"model": "Qwen/Qwen2.5-1.5B-Instruct", "compute": {"runtime": "torchtune", "pool": "l4"}}
    workspace.experiment(**keys, data={"train": "data/sums.csv"}, environments=["dev"])
    assert "torchtune would take no step" in tunestack("check", "--offline", code=2).err
