"""JAX, MLX and torchtune, each from a Python environment of its own beside the tools."""

import base64
import json
import re
import subprocess

import pytest

from tests.fixtures.frameworks import python_with
from tests.fixtures.workspace import ROOT, Folder, read_lines

pytestmark = pytest.mark.frameworks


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


@pytest.fixture(scope="module")
def torchtune_python():
    pins = ("torch==2.13.0", "torchao==0.15.0", "torchtune==0.6.1", "kagglehub<2", "bitsandbytes==0.50.2")
    return python_with("torchtune", *pins)


def offline(workspace):
    return {"HF_HUB_OFFLINE": "1", "HOME": str(workspace.root), "PATH": "/usr/bin:/bin"}


def test_torchtune_accepts_what_we_render(workspace, torchtune_python):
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
    done = subprocess.run(
        [torchtune_python, "-c", ACCEPT],
        input=json.dumps(commands),
        env=offline(workspace),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")] == expected


def tiny_model(folder, family):
    """Writes what the initializer would download. Returns the overrides that give torchtune its shape."""
    import torch
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import AutoConfig, AutoModelForCausalLM

    words = {"llama": 128256, "qwen2": 151936}[family]  # The special tokens have fixed ids.
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    sizes = {"vocab_size": words, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, tie_word_embeddings=True, **heads, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    (folder / "original").mkdir()
    ranks = (f"{base64.b64encode(bytes([byte])).decode()} {byte}\n" for byte in range(256))
    (folder / "original/tokenizer.model").write_text("".join(ranks))
    (folder / "vocab.json").write_text(json.dumps({c: n for n, c in enumerate(sorted(ByteLevel.alphabet()))}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    shape = {"vocab_size": words, "num_layers": 1, "num_heads": 2, "num_kv_heads": 1, "embed_dim": 16}
    shape |= {"intermediate_dim": 32, "max_seq_len": 256, "tie_word_embeddings": True}
    return [f"model.{key}={value}" for key, value in shape.items()]


@pytest.mark.parametrize(
    ("model", "method", "builder"),
    [
        ("Qwen/Qwen2.5-1.5B-Instruct", "lora", "qwen2.lora_qwen2"),
        ("meta-llama/Llama-3.2-1B-Instruct", "full", "llama3_2.llama3_2"),
    ],
)
def test_torchtune_trains_with_what_we_render(workspace, torchtune_python, model, method, builder):
    """Only the pod's paths, the device and the model's size differ from what the cluster would run."""
    workspace.write("data/rows.jsonl", '{"prompt": "Say hello.", "completion": "Hello."}\n' * 6)
    workspace.experiment(
        model=model,
        method=method,
        data={"train": "data/rows.jsonl", "columns": {"prompt": "prompt", "completion": "completion"}},
        train={"learning_rate": 0.01, "global_batch_size": 2},
        compute={"pool": "l4", "runtime": "torchtune", "processes_per_node": 1},
    )
    shape = tiny_model(workspace.root / "workspace/model", "qwen2" if "Qwen" in model else "llama")
    tune, *command = completed_by_the_operator(*workspace.render())
    command = [re.sub(r"=/mnt/gs/.*", "=/data/rows.jsonl", word) for word in command]
    command = [word.replace("=/", f"={workspace.root}/") for word in command]
    command += ["device=cpu", f"model._component_=torchtune.models.{builder}", *shape]
    done = subprocess.run(
        [torchtune_python.with_name(tune), *command], env=offline(workspace), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    output = workspace.root / "mnt/bucket/runs" / workspace.load().id / "torchtune"
    (log,) = output.glob("logs/*")
    losses = [float(loss) for loss in re.findall(r"\| loss:(\S+)", log.read_text())]
    assert len(losses) == 3 and losses[0] == pytest.approx(11.85, abs=0.3)  # ln of the vocabulary's size
    assert losses[2] < losses[1] < losses[0] - 0.002  # The first step already has the full learning rate.
    assert list(output.glob("epoch_0/*.safetensors"))
