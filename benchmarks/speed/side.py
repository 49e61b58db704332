"""The processes of one side, which take a step only when told to."""

import json
import os
import shutil
import socket
import subprocess
import sys

import torch

from benchmarks.speed.stock import UNSLOTH

# What the trainer sets for itself, for the sides of TRL that end in -malloc.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": 2**40, "MALLOC_MMAP_THRESHOLD_": 2**25, "THP_MEM_ALLOC_ENABLE": 1}


class Failed(Exception):
    """Its text is the side's log."""


class Side:
    def __init__(self, name, recipe, rows, ranks, folder, profiled):
        self.name, self.folder, self.processes, self.sockets = name, folder, [], []
        (folder / "rows.json").write_text(json.dumps(rows))
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        shared = {"OMP_NUM_THREADS": max(1, torch.get_num_threads() // ranks), "GLOO_SOCKET_IFNAME": "lo"}
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        shared |= ALLOCATOR if name.endswith("-malloc") else {}
        python = os.environ[UNSLOTH] if name.startswith("unsloth") else sys.executable
        for rank in range(ranks):
            own = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "RANK": rank, "LOCAL_RANK": rank}
            variables = {key: str(value) for key, value in (shared | (own if ranks > 1 else {})).items()}
            ours, theirs = socket.socketpair()
            command = [python, "-m", "benchmarks.speed.rank", name, recipe.model_dump_json(), folder]
            command += ["profiled"] if profiled else []
            with theirs, (folder / "log").open("a") as log:
                streams = {"stdin": theirs, "stdout": log, "stderr": log}
                self.processes.append(subprocess.Popen(command, env=os.environ | variables, **streams))
            self.sockets.append(ours)

    def wait(self):
        """Until each rank is about to load the model or to begin a step, or has ended."""
        for process, connection in zip(self.processes, self.sockets, strict=True):
            if not connection.recv(1) and process.wait():
                raise Failed(f"{self.name} failed:\n{(self.folder / 'log').read_text()}")

    def step(self):
        for connection in self.sockets:
            connection.send(b".")
        self.wait()

    def result(self):
        """The steps' losses and seconds, and the largest peak of a rank."""
        peak = max(int(file.read_text()) for file in self.folder.glob("peak-*"))
        steps = json.loads((self.folder / "steps.json").read_text())
        shutil.rmtree(self.folder)
        return steps | {"peak": peak}
