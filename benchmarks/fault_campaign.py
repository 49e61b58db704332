"""Puts faults into real runs of a tiny model. Each must end with the uninterrupted run's losses and weights.

    python -m benchmarks.fault_campaign [SEED [NUMBER ...]]    # without numbers, runs 0 to 9

The seed decides the faults, their steps and each attempt's layout; where a signal lands within a step is up
to the machine. Most attempts are ranks forked from a process that has done the imports. Some runs also have
two attempts in a row under `tunestack run`, of different kinds.
"""

import json
import os
import pickle
import random
import re
import signal
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.fixtures import faults, training
from tests.fixtures.flaky_bucket import flaky_bucket
from tests.fixtures.models import SMOLLM
from tests.fixtures.workspace import KINDS, Folder
from trainer import variables
from trainer.quiet import QUIET
from trainer.runs.folder import MARKER, RunFolder
from trainer.spec.shardings import SHARDINGS

TOLERANCE = 1e-3
RUNS, FAULTS_PER_RUN, STEPS_PER_FAULT, EVERY_STEPS = 10, 5, 6, 2
KIND_PAIRS = ("job", "open-mpi"), ("jobset", "trainjob"), ("intel-mpi", "job")
ANYWHERE = "SIGKILL in a step", "SIGTERM in a step", "SIGKILL in a save", "SIGTERM in a save"
FORKED = "a frozen rank", "SIGTERM while loading"
LAUNCHED = "SIGKILL to the launcher", "SIGTERM to the launcher", "out of memory, then SIGTERM"
ON_DISK, IN_BUCKET = ("a full disk", "a dead mount"), ("503 until it gives up", "429 and 503, then SIGKILL")
DAMAGE = "a truncated file", "a changed byte", "a missing file", "a torn marker", "torn metrics or run.json"
# Gives a rank under `tunestack run` the fault that a forked one is handed.
SITE = """import os, pickle, sys
if sys.orig_argv[1:] == ["-m", "trainer"]:
    pickle.loads(bytes.fromhex(os.environ["FAULT"]))()
"""


@dataclass
class Trial:
    """One run, through all its attempts."""

    workspace: Folder
    recipe: dict[str, Any]
    name: str
    random: random.Random
    cloud: Any
    """None for a run in a folder."""
    met: Counter[str] = field(default_factory=Counter)
    """The faults that took effect."""
    layouts: list[tuple[str, int, str]] = field(default_factory=list)
    damaged: set[int] = field(default_factory=set)

    @property
    def folder(self) -> Path:
        return self.workspace.root / self.name

    def suffer(self, plan: list[tuple[str, str]]) -> training.Run:
        """An attempt for each kind and fault, each a few steps further on, and one more to finish."""
        for index, (kind, fault) in enumerate(plan):
            step = STEPS_PER_FAULT * index + self.random.choice((4, 6))
            self.attempt(kind, fault, max(step, (self.newest_sound() // EVERY_STEPS + 2) * EVERY_STEPS))
            if RunFolder(self.folder).finished:  # the signal came too late, and isn't counted
                break
            if self.random.random() < 0.4:
                self.damage(self.random.choice(DAMAGE))
        for fault in self.random.choice(("", "SIGKILL in the export")), "":
            if not RunFolder(self.folder).finished:
                self.attempt("forked", fault, 0)
        if self.cloud:  # as the mount would show it
            for name in self.files("model"):
                self.workspace.write(f"{self.name}/model/{name}", self.read(f"model/{name}"))
        return training.Run(self.folder, [], [])

    def attempt(self, kind: str, name: str, step: int) -> None:
        ranks = self.random.choice((1, 2, 2, 3)) if kind == "forked" and name != "a frozen rank" else 2
        sharding = self.random.choice(list(SHARDINGS))
        self.layouts.append((kind, ranks, sharding))
        sound, victim = self.newest_sound(), self.random.randrange(ranks)
        fault = self.fault(name, step, victim)
        self.workspace.experiment(
            **self.recipe, compute=KINDS.get(kind, {}) | {"nodes": ranks, "sharding": sharding}
        )
        environment = {variables.RUN: self.workspace.load().id}
        if self.cloud:
            environment |= {
                "STORAGE_EMULATOR_HOST": self.cloud.url,
                variables.OUTPUT_URL: f"gs://b/{self.name}",
            }
        if kind == "forked":
            run = training.start(
                self.folder, self.recipe, ranks, environment, fault=fault, compute={"sharding": sharding}
            )
            if name == "a frozen rank":
                run.processes[1 - victim].join(training.TIMEOUT)
                run.processes[victim].kill()
            codes, output = set(run.wait().codes), run.output
            expected = {75, -signal.SIGKILL} if "KILL" in name or "frozen" in name else {75}
        else:
            site = self.workspace.write("site/sitecustomize.py", SITE).parent
            environment |= QUIET | {"DS_ACCELERATOR": "cpu", "FAULT": pickle.dumps(fault).hex()}
            environment["PYTHONPATH"] = f"{site}{os.pathsep}{Path(__file__).absolute().parents[1]}"
            process = self.workspace.start("run", "x", "--output", self.name, **environment)
            output = process.communicate(timeout=training.TIMEOUT)[1]
            codes, expected = {process.returncode}, {75, 1} if "KILL" in name else {75}
        print(
            f"{self.name}: {kind}, {ranks} x {sharding}, from step {sound}: {name or '-'}, exit {codes}",
            file=sys.stderr,
        )
        assert codes == {0} or (name and codes <= expected | {0}), output
        if name == "a frozen rank" and step <= self.recipe["train"]["max_steps"]:  # which can't come too late
            assert codes != {0}, f"faults no longer reach a step\n{output}"
        assert "sitecustomize" not in output, output
        assert "on the plain path" not in output, output
        if name != "SIGTERM while loading":
            assert int(next(iter(re.findall(r"resuming after step (\d+)", output)), 0)) == sound, output
        if codes != {0} and "memory" in name:
            assert "half the micro-batch" in output, output
        self.met[name] += codes != {0}
        self.damaged -= set(map(int, re.findall(r"saved checkpoint step-(\d+)", output)))
        if self.cloud:
            self.cloud.mend()

    def fault(self, name: str, step: int, victim: int) -> Any:
        number = signal.SIGKILL if "SIGKILL" in name else signal.SIGTERM
        file = f"step-{step}/" + self.random.choice(("weights-0*", "exp_avg_sq-0*", "state.json", MARKER))
        soon = partial(faults.signal_soon, number, self.random.uniform(0, 0.03), "launcher" in name)
        in_step = partial(faults.in_step, step, soon, victim)
        if "429" in name:
            dice = random.Random(self.random.random())
            self.cloud.meddle = lambda *_: dice.choice((429, 503, None, None, None, None))
        elif "503" in name:
            self.cloud.meddle = lambda method, path, body: 503 if f"step-{step}/".encode() in body else None
            return partial(faults.impatient, bucket_seconds=2)
        if name == "a frozen rank":
            freeze = partial(faults.in_step, step, partial(faults.signal_self, signal.SIGSTOP), victim)
            return partial(faults.several, partial(faults.impatient, SILENCE_SECONDS=5), freeze)
        if "memory" in name:
            return partial(faults.several, partial(faults.small_gpu, 1, victim, step - 1), in_step)
        if "loading" in name:
            return partial(faults.while_loading, faults.stuck_in_a_library)
        if name in ON_DISK:
            return partial(
                faults.while_writing, file, partial(faults.fail, "ENOSPC" if "full" in name else "ENOTCONN")
            )
        if name.endswith(("a save", "export")):
            file = file if step else "model/*.safetensors"
            return partial(faults.while_writing, file, partial(faults.signal_self, number))
        return in_step if name else None

    def damage(self, name: str) -> None:
        if not (step := self.newest_sound()):
            return
        self.met[name] += 1
        if name == "torn metrics or run.json":
            (self.folder / "metrics.jsonl").write_text('{"step": 1, "lo')
            if not self.cloud:  # where no mount shows the checkpoints, nothing else says whose folder it is
                (self.folder / "run.json").write_text('{"format": 1, "ru')
            return
        folder = f"checkpoints/step-{step}"
        listed = sorted(json.loads(self.read(f"{folder}/{MARKER}"))["files"])
        file = f"{folder}/{MARKER if 'marker' in name else self.random.choice(listed)}"
        content = bytearray(self.read(file))
        place = self.random.randrange(len(content) - 1)
        content[place:] = bytes([content[place] ^ 1]) + content[place + 1 :] if "byte" in name else b""
        if self.cloud:
            blob = self.cloud.objects.blob(f"{self.name}/{file}")
            blob.delete() if "missing" in name else blob.upload_from_string(bytes(content))
        else:
            (self.folder / file).unlink() if "missing" in name else (self.folder / file).write_bytes(content)
        self.damaged.add(step)

    def newest_sound(self) -> int:
        """Where the next attempt must resume."""
        steps = {0}
        for name in self.files("checkpoints"):
            if name.endswith(MARKER):
                with suppress(ValueError):
                    steps.add(json.loads(self.read(f"checkpoints/{name}"))["step"])
        return max(steps - self.damaged)

    def files(self, folder: str) -> list[str]:
        if self.cloud:
            return list(self.cloud.names(f"{self.name}/{folder}/"))
        return [str(path.relative_to(self.folder / folder)) for path in (self.folder / folder).rglob("*.*")]

    def read(self, name: str) -> bytes:
        return self.cloud.read(f"{self.name}/{name}") if self.cloud else (self.folder / name).read_bytes()


def make_model(folder: Path) -> Path:
    """A random two-layer Llama, in sizes that our kernels take. Its vocabulary is too small to cost time."""
    texts = [f"{turn['role']}\n{turn['content']}" for row in training.chats(24) for turn in row["messages"]]
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM).train_new_from_iterator(texts, vocab_size=401)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), initializer_range=0.2, **sizes)).save_pretrained(
        folder
    )
    tokenizer.save_pretrained(folder)
    return folder


def make_recipe(workspace: Folder, model: Path, method: str, faults_per_run: int) -> dict[str, Any]:
    train = {"global_batch_size": 6, "learning_rate": 2e-3, "precision": "fp32"}
    return {
        "model": str(model),
        "method": method,
        "data": {
            "train": training.write_rows(workspace.root / "data/rows.jsonl", training.chats(24)),
            "eval_fraction": 0.2,
        },
        "train": train | {"max_steps": STEPS_PER_FAULT * (faults_per_run + 1)},
        "checkpoint": {"every_steps": EVERY_STEPS},
    }


def plan(dice: random.Random, in_bucket: bool, kinds: tuple[str, ...], count: int) -> list[tuple[str, str]]:
    storage = IN_BUCKET if in_bucket else ON_DISK
    forked = dice.sample([*ANYWHERE, *FORKED, *storage], count - len(kinds))
    attempts, at = [("forked", fault) for fault in forked], dice.randrange(len(forked) + 1)
    attempts[at:at] = zip(kinds, dice.sample([*ANYWHERE, *LAUNCHED, *LAUNCHED], len(kinds)), strict=True)
    return attempts


def distance(run: training.Run, whole: training.Run) -> tuple[float, float]:
    """The largest differences in a loss and in a weight. Fails unless each step is there once, and close."""
    training.assert_same_run(run, whole, TOLERANCE)
    losses = zip(run.column("loss"), whole.column("loss"), strict=True)
    weights, expected = run.weights, whole.weights
    return max(abs(a - b) for a, b in losses), max(
        float((weights[k] - expected[k]).abs().max()) for k in expected
    )


def main(seed: int = 0, *numbers: int) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NO_GCE_CHECK="true", GCE_METADATA_HOST="127.0.0.1:9")
    met: Counter[str] = Counter()
    distances, attempts, changes = [], 0, Counter[str]()
    with tempfile.TemporaryDirectory() as temporary, flaky_bucket() as cloud:
        workspace = Folder.create(Path(temporary))
        model = make_model(workspace.root / "model")
        recipes = [make_recipe(workspace, model, method, FAULTS_PER_RUN) for method in ("full", "lora")]
        wholes = [training.start(workspace.root / recipe["method"], recipe).succeeded() for recipe in recipes]
        for number in numbers or range(RUNS):
            dice, in_bucket = random.Random(f"{seed}/{number}"), number % 4 in (1, 2)
            trial = Trial(workspace, recipes[number % 2], f"run-{number}", dice, cloud if in_bucket else None)
            kinds = KIND_PAIRS[number] if number < len(KIND_PAIRS) else ()
            distances.append(
                distance(trial.suffer(plan(dice, in_bucket, kinds, FAULTS_PER_RUN)), wholes[number % 2])
            )
            print(f"{trial.name}: {trial.met.total()} faults, off by {distances[-1]}", file=sys.stderr)
            met, attempts = met + trial.met, attempts + len(trial.layouts)
            for before, after in pairwise(trial.layouts):
                launched = "forked" not in (before[0], after[0])
                changes.update(kind=launched, ranks=before[1] != after[1], sharding=before[2] != after[2])
    print("| Fault | Times |\n|---|---|", *(f"| {name} | {met[name]} |" for name in sorted(met)), sep="\n")
    losses, weights = map(max, zip(*distances, strict=True))
    print(
        f"\n{met.total()} faults in {attempts} attempts of {len(distances)} runs. Changes: {dict(changes)}."
    )
    print(
        f"Largest difference from the uninterrupted run: {losses:.1e} in a loss, {weights:.1e} in a weight."
    )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
