"""Synthesis against the same with plain imports of the providers' bindings, and as experiments are added.

python benchmarks/synthesis.py
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from stacks.toolchain.programs import NODE

ROOT, ROUNDS = Path(__file__).parents[1], 3
OURS = "from stacks.app import main; main()"
PLAIN = f"import cdktf_cdktf_provider_google, cdktf_cdktf_provider_kubernetes; {OURS}"
EXPERIMENT = """environments: [dev]
model: org/model
data: {{train: data/tickets.jsonl}}
train: {{seed: {seed}}}
compute: {{pool: l4, nodes: 2}}
"""


def workspace(root, experiments):
    shutil.copytree(ROOT / "data", root / "data")
    (root / "environments").mkdir()
    shutil.copy(ROOT / "environments/dev.yaml", root / "environments")
    (root / "experiments").mkdir()
    for seed in range(experiments):
        (root / f"experiments/x{seed}.yaml").write_text(EXPERIMENT.format(seed=seed))
    return root


def synthesize(program, root):
    """The seconds that it takes, and the files that it writes."""
    output = root / "cdktf.out"
    shutil.rmtree(output, ignore_errors=True)
    variables = os.environ | {"CDKTF_OUTDIR": str(output), "JSII_NODE": str(NODE.program("node"))}
    began = time.monotonic()
    subprocess.run([sys.executable, "-c", program], cwd=root, env=variables, check=True)
    seconds = time.monotonic() - began
    return seconds, {path: path.read_bytes() for path in output.rglob("*") if path.is_file()}


def main(folder):
    few, many = workspace(folder / "few", 20), workspace(folder / "many", 200)
    synthesize(OURS, few)  # jsii unpacks the bindings once
    rounds = []
    for _ in range(ROUNDS):
        (ours, written), (plain, expected) = synthesize(OURS, few), synthesize(PLAIN, few)
        if written != expected:
            sys.exit("the outputs differ")
        rounds.append((ours, plain, synthesize(OURS, many)[0]))
    ours, plain, more = map(statistics.median, zip(*rounds, strict=True))
    print(f"20 experiments: {ours:.1f} s; with plain imports {plain:.1f} s, {plain / ours:.1f} times as long")
    print(f"200 experiments: {more:.1f} s, {more / ours:.1f} times as long; the outputs are identical")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
