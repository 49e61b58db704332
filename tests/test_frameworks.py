"""JAX, MLX and torchtune, each from a Python environment of its own beside the tools."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fixtures.workspace import ROOT, Folder, read_lines

pytestmark = pytest.mark.frameworks


def python_with(name, *requirements):
    folder = Path(sys.prefix, "tools", f"python-{name}")
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)
    return folder / "bin/python"


@pytest.mark.parametrize(("name", "requirement"), [("jax", "jax==0.10.2"), ("mlx", "mlx[cpu]==0.32.5")])
def test_an_example_trains_in_two_processes(tmp_path, name, requirement):
    python = python_with(name, requirement)
    Folder(ROOT).tunestack("run", name, "--as-env", "dev", "--python", python, "--output", tmp_path)
    metrics = read_lines(tmp_path / "metrics.jsonl")
    assert metrics[0]["processes"] == 2
    assert metrics[0]["loss"] == pytest.approx(5.545, abs=1e-3)  # ln 256
    assert metrics[-1]["loss"] < 2.5
    assert (tmp_path / "result.json").exists()


# Parses each command as `tune run` does, and builds the model (without weights) and the data set from it.
ACCEPT = """
import json, sys
import torch, torchtune
from pathlib import Path
from torchtune import config
from torchtune._cli.tune import TuneCLIParser
from torchtune._recipe_registry import get_all_recipes
from torchtune.config._parse import TuneRecipeArgumentParser
from torchtune.config._utils import _merge_yaml_and_cli_args

class Tokenizer:
    def __call__(self, sample):
        return {"tokens": [len(turn.text_content) for turn in sample["messages"]], "mask": [False, False]}

for command in json.load(sys.stdin):
    parsed = TuneCLIParser()._parser.parse_args(command[1:])
    (recipe,) = [recipe for recipe in get_all_recipes() if recipe.name == parsed.recipe]
    _, name, *overrides = parsed.recipe_args
    (file,) = [found.file_path for found in recipe.configs if found.name == name]
    path = Path(torchtune.__file__).parents[1] / "recipes/configs" / file
    given = TuneRecipeArgumentParser().parse_known_args(["--config", str(path), *overrides])
    settings = _merge_yaml_and_cli_args(*given)
    config.validate(settings)
    source = (path.parents[2] / recipe.file_path).read_text()
    unread = [key for key in {item.split("=")[0].split(".")[0] for item in overrides} if key not in source]
    with torch.device("meta"):
        model = config.instantiate(settings.model)
    row = config.instantiate(settings.dataset, Tokenizer())[0]["tokens"]
    ranks = {module.rank for module in model.modules() if hasattr(module, "lora_a")}
    found = {"lr": settings.optimizer.lr, "output": settings.checkpointer.output_dir, "unread": unread}
    print(json.dumps(found | {"row": row, "ranks": list(ranks)}))
"""


def completed_by_the_operator(runtime, job):
    """The command that Kubeflow Trainer 2.3 makes of a torchtune TrainJob."""
    trainer = job["spec"]["trainer"]
    _, family, size = job["spec"]["runtimeRef"]["name"].split("-")
    method = "lora" if any("model.lora_attn_modules" in argument for argument in trainer["args"]) else "full"
    config = f"{family.replace('.', '_')}/{size.upper()}_{method}"
    if trainer["numProcPerNode"] == 1:
        start = [f"{method}_finetune_single_device", "--config", f"{config}_single_device"]
    else:
        start = ["--rdzv_endpoint=127.0.0.1:29500", f"{method}_finetune_distributed", "--config", config]
    node = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]["template"]["spec"]
    paths = [word for word in node["containers"][0]["command"] if "=" in word]
    return [*trainer["command"], *start, *paths, *trainer["args"]]


def test_torchtune_accepts_what_we_render(workspace):
    python = python_with(
        "torchtune",
        "torch==2.13.0",
        "torchao==0.15.0",
        "torchtune==0.6.1",
        "kagglehub<2",
        "bitsandbytes==0.50.2",
    )
    data = {"train": "data/rows.jsonl", "columns": {"prompt": "prompt", "completion": "completion"}}
    commands, expected = [], []
    for model in (
        "meta-llama/Llama-3.2-1B-Instruct",
        "meta-llama/Llama-3.2-3B-Instruct",
        "Qwen/Qwen2.5-1.5B-Instruct",
    ):
        for method, processes in (("lora", 1), ("lora", 2), ("full", 1), ("full", 2)):
            compute = {"pool": "l4", "runtime": "torchtune", "processes_per_node": processes}
            workspace.experiment(
                model=model, method=method, data=data, train={"learning_rate": 1e-5}, compute=compute
            )
            command = completed_by_the_operator(*workspace.render())
            here = f"dataset.data_files={workspace.root}/data/rows.jsonl"
            commands.append([here if word.startswith("dataset.data_files=") else word for word in command])
            output = f"/mnt/bucket/runs/{workspace.load().id}/torchtune"
            found = {"lr": 1e-5, "output": output, "unread": [], "row": [len("Say hello."), len("Hello.")]}
            expected.append(found | {"ranks": [16] if method == "lora" else []})
    offline = {"HF_HUB_OFFLINE": "1", "HOME": str(workspace.root), "PATH": "/usr/bin:/bin"}
    done = subprocess.run(
        [python, "-c", ACCEPT], input=json.dumps(commands), env=offline, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")] == expected
