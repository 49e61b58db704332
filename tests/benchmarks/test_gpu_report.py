"""The GPU report without a GPU: its time-outs, its jobs' options, and one stage on a tiny model."""

import os
import subprocess
import sys
from importlib import import_module

import psutil
import pytest

from benchmarks.gpu.runner import ROOT, Report, run_stage
from benchmarks.gpu.stages import GIB, STAGES, Sizes

pytestmark = pytest.mark.slow

HANGS = """
import subprocess, sys, time
print("| a row of", subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
time.sleep(600)
"""


def test_a_job_that_hangs_is_ended_with_its_processes_and_keeps_its_rows(tmp_path, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.runner.LATER_JOB_SHARE", 0.99)
    file, jobs = tmp_path / "out/report.md", [["-c", HANGS], ["-c", "raise SystemExit('it broke')"]]
    assert not run_stage("speed", "a machine", jobs, Report(file), seconds=300)
    first, _, rest = file.read_text().partition("**timed out after 3 s**")
    assert "**failed with exit code 1**.\n\n```text\nit broke\n" in rest
    child = int(first.partition("| a row of ")[2].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize("sizes", [Sizes(80 * GIB, "", False), Sizes(GIB, "", False), Sizes(0, "", True)])
def test_every_job_takes_its_options(sizes):
    for stage in STAGES.values():
        for _, module, *arguments in stage(sizes):
            if module == "pytest":
                assert "tests/trainer/train/test_gpu.py" in arguments
            else:
                assert import_module(module).options(arguments).layers >= 1


@pytest.mark.models
def test_a_stage_runs_on_a_tiny_model(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "experts", "--tiny"]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | {"OUT": str(tmp_path)}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert (tmp_path / "gpu-report.md").read_text() == done.stdout
    ours, theirs = (
        line.split("|") for line in done.stdout.splitlines() if line.startswith(("| tunestack", "| trl"))
    )
    assert ours[3].strip() == "1.00" and float(theirs[8]) < 0.02  # the lead, and how far the losses are apart
    assert "| Kernel | Calls |" in done.stdout
