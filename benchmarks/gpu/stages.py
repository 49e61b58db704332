"""The stages of the GPU report, in their order, each as the jobs that it runs on a GPU of some size."""

import os
import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec

from benchmarks.gpu.runner import ROOT

GIB = 2**30
TEST_BYTES = 6 * GIB  # of the GPU, for the processes that one test starts
# Asked in a process of its own, so that this one holds none of the GPU's memory.
DEVICE = """import torch
if torch.cuda.is_available():
    print(torch.cuda.mem_get_info()[1], torch.cuda.get_device_name())"""


@dataclass(frozen=True)
class Sizes:
    """The device at hand, and the models and steps that suit it."""

    gpu_bytes: int
    device: str
    tiny: bool

    @classmethod
    def here(cls, tiny):
        found = subprocess.run(
            [sys.executable, "-c", DEVICE], stdout=subprocess.PIPE, text=True, timeout=120, check=True
        )
        size, name = found.stdout.strip().split(" ", 1) if found.stdout else (0, "CPU")
        return cls(int(size), name, tiny)

    @property
    def in_words(self):
        libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "trl"))
        rehearsal = " This is a rehearsal on tiny models, whose figures mean nothing." if self.tiny else ""
        return f"{self.device}, with Python {platform.python_version()}, {libraries}.{rehearsal}"

    def model(self, layers, mixture=False):
        """Returns the options for a model of so many layers on a GPU of 80 GB, and fewer on a smaller one."""
        if self.tiny:
            return ["--model", "random-tiny-mixture" if mixture else "random-tiny", "--layers", "1"]
        layers = max(1, min(layers, self.gpu_bytes * layers // (79 * GIB)))
        return ["--model", "random-qwen3-30b-a3b" if mixture else "random-llama-8b", "--layers", str(layers)]

    def case(self, name, layers=32, mixture=False):
        steps = "4" if self.tiny else "10"
        return ["-m", "benchmarks.gpu.case", name, *self.model(layers, mixture), "--steps", steps]


def _kernels(sizes):
    return [["-m", "benchmarks.gpu.kernels", *sizes.model(1, mixture)] for mixture in (False, True)]


def _tests(sizes):
    files = (file for file in (ROOT / "tests/trainer").rglob("test_*.py") if "mark.gpu" in file.read_text())
    workers = max(1, min(len(os.sched_getaffinity(0)), sizes.gpu_bytes // TEST_BYTES))
    options = ["-v", "--no-header", "--tb=short", "-p", "no:cacheprovider", "-m", "gpu"]
    options += [f"--numprocesses={workers}"] if find_spec("xdist") else []
    return [["-m", "pytest", *options, *sorted(str(file.relative_to(ROOT)) for file in files)]]


def _grpo(sizes):
    few = ["--prompts", "2", "--completions", "2", "--tokens", "8", "--steps", "2"] if sizes.tiny else []
    return [["-m", "benchmarks.grpo", *sizes.model(8), *few, "--apart"]]


STAGES = {
    "kernels": _kernels,
    "speed": lambda sizes: [sizes.case("4k-lora-1"), sizes.case("short-lora-1")],
    "long": lambda sizes: [sizes.case("16k-lora-1")],
    "experts": lambda sizes: [sizes.case("4k-lora-1", layers=12, mixture=True)],
    "methods": lambda sizes: [sizes.case("short-qlora-1"), sizes.case("short-full-1", layers=8)],
    "tests": _tests,
    "grpo": _grpo,
}
