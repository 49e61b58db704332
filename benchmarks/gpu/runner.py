"""Runs a stage of the GPU report within its time, and writes each line of its results as it comes."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
STAGE_SECONDS = 440  # which leaves some of eight minutes for importing torch, and for removing the models
LATER_JOB_SHARE = 0.3  # of that, is kept for each job that is still to come
ERROR_LINES = 40


class Report:
    """The report's lines, which go to standard output and to the end of a file, if there is one."""

    def __init__(self, file=None):
        self.file = file
        if file:
            file.parent.mkdir(parents=True, exist_ok=True)

    def write(self, text):
        print(text, flush=True)
        if self.file:
            with self.file.open("a") as file:
                print(text, file=file)


def run_stage(name, machine, jobs, report, seconds=STAGE_SECONDS):
    """Returns whether all jobs succeeded. Each is the arguments of a Python, and they share one TMPDIR."""
    began, passed = time.monotonic(), True
    report.write(f"\n## {name}\n\n{machine}")
    with tempfile.TemporaryDirectory(prefix="gpu-") as scratch:
        for number, job in enumerate(jobs, 1):
            deadline = began + seconds * (1 - LATER_JOB_SHARE * (len(jobs) - number))
            passed &= _run_job(job, scratch, deadline - time.monotonic(), report)
    report.write(
        f"\nThe stage {name} {'passed' if passed else '**failed**'} in {time.monotonic() - began:.0f} s."
    )
    return passed


def _run_job(arguments, scratch, seconds, report):
    variables = {"TMPDIR": scratch, "HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "PYTHONUNBUFFERED": "1"}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        errors="replace",
        start_new_session=True,
        **streams,
    )
    errors = deque(maxlen=ERROR_LINES)

    def keep(line):
        print(line, file=sys.stderr, flush=True)
        errors.append(line)

    readers = [_follow(process.stdout, report.write), _follow(process.stderr, keep)]
    try:
        failure = process.wait(seconds) and f"failed with exit code {process.returncode}"
    except subprocess.TimeoutExpired:
        failure = f"timed out after {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):  # The processes that it started would keep the GPU's memory.
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    for reader in readers:
        reader.join(2)
    if failure:
        report.write(f"\n`python {' '.join(arguments)}` **{failure}**.")
    if failure and errors:
        report.write("\n".join(["\n```text", *errors, "```"]))
    return not failure


def _follow(stream, take):
    def read():
        with stream:
            for line in stream:
                take(line.rstrip("\n"))

    reader = threading.Thread(target=read, daemon=True)
    reader.start()
    return reader
