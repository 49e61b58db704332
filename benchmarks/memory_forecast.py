"""The memory forecast against the peak resident memory of real CPU runs.

    python benchmarks/memory_forecast.py FOLDER [CASE ...]

Measurements are kept in FOLDER and not repeated, so a change to the arithmetic is checked in a second.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from huggingface_hub import hf_hub_download

from trainer import variables
from trainer.sizing.memory import Footprint
from trainer.sizing.model_shape import shape_of
from trainer.spec import Recipe

SMOLLM, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
WIDE = "wide"  # random weights: a Qwen2 of 4 layers, 1,536 wide
# name: model, task, method, max_length, ranks, `compute` keys, `train` keys
CASES = {
    "smol-lora-512": (SMOLLM, "sft", "lora", 512, 1, {}, {}),
    "smol-full-128": (SMOLLM, "sft", "full", 128, 1, {}, {}),
    "wide-full-zero3": (WIDE, "sft", "full", 64, 2, {"sharding": "zero3"}, {}),
    "gpt2-lora-512": (GPT2, "sft", "lora", 512, 1, {}, {}),
    "wide-qlora-256": (WIDE, "sft", "qlora", 256, 1, {}, {}),
    "gpt2-full-zero2": (GPT2, "sft", "full", 64, 2, {"sharding": "zero2"}, {}),
    "wide-lora-1024": (WIDE, "sft", "lora", 1024, 1, {}, {}),
    "gpt2-full-ddp": (GPT2, "sft", "full", 96, 2, {}, {}),
    "smol-lora-recompute": (SMOLLM, "sft", "lora", 768, 1, {"gradient_checkpointing": True}, {}),
    "gpt2-lora-recompute": (GPT2, "sft", "lora", 384, 1, {"gradient_checkpointing": True}, {}),
    "wide-full-256": (WIDE, "sft", "full", 256, 1, {}, {}),
    "smol-dpo-192": (SMOLLM, "dpo", "lora", 192, 1, {}, {}),
    "smol-full-zero3": (SMOLLM, "sft", "full", 96, 2, {"sharding": "zero3"}, {}),
}
MAKE_WIDE = f"""
import sys, transformers as t
config = t.Qwen2Config(vocab_size=49152, hidden_size=1536, intermediate_size=4096, num_hidden_layers=4,
    num_attention_heads=12, num_key_value_heads=2, tie_word_embeddings=True)
t.Qwen2ForCausalLM(config).bfloat16().save_pretrained(sys.argv[1])
t.AutoTokenizer.from_pretrained("{SMOLLM}").save_pretrained(sys.argv[1])
"""


STEPS = {"max_steps": 2, "shuffle": False, "precision": "fp32"}  # A text's first rows have the full length.


def recipe_of(case, folder):
    """Two steps, so that the optimizer's state exists, of two micro-batches on each rank."""
    model, task, method, length, ranks, compute, train = CASES[case]
    if model == WIDE:
        model = str(folder / WIDE)
        if not Path(model).exists():
            subprocess.run([sys.executable, "-c", MAKE_WIDE, model], check=True)
    text = "the cat sat on a mat and " * length
    row = {"text": text} if task == "sft" else {"prompt": "Go on:", "chosen": text, "rejected": f"so {text}"}
    data = folder / f"{case}.jsonl"
    data.write_text(f"{json.dumps(row)}\n" * 4 * ranks)
    return Recipe(
        model=model,
        task=task,
        method=method,
        data={"train": str(data)},
        train={"max_length": length, "global_batch_size": 2 * ranks, **STEPS, **train},
        compute={"micro_batch_size": 1, "sharding": "ddp", "gradient_checkpointing": False, **compute},
    )


def peak(recipe, ranks, scratch):
    """The largest of the ranks' peaks, from start-up to the saved model, in bytes."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    shared = {
        variables.RECIPE: recipe.model_dump_json(),
        variables.OUTPUT: str(scratch / "run"),
        variables.SCRATCH: str(scratch),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)),
    }
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "trainer"],
            env=os.environ | shared | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
            stdout=sys.stderr,
        )
        for rank in range(ranks)
    ]
    ended = [os.wait4(process.pid, 0) for process in processes]
    shutil.rmtree(scratch)
    if any(status for _, status, _ in ended):
        sys.exit("the run failed")
    return max(usage.ru_maxrss for *_, usage in ended) * 1024


def forecast_of(recipe, ranks):
    local = Path(recipe.model, "config.json")
    config = local if local.exists() else Path(hf_hub_download(recipe.model, "config.json"))
    footprint = Footprint(recipe, shape_of(json.loads(config.read_text())), ranks, "fp32", on_gpu=False)
    return footprint.need(footprint.choose_layout(2**40)).device


def main(folder, *cases):
    folder = Path(folder).resolve()
    folder.mkdir(parents=True, exist_ok=True)
    print("| Case | Measured, MiB | Forecast, MiB | Error |\n|---|--:|--:|--:|")
    for case in cases or CASES:
        recipe, ranks, kept = recipe_of(case, folder), CASES[case][4], folder / f"{case}.peak"
        if not kept.exists():
            kept.write_text(str(peak(recipe, ranks, folder / case)))
        measured, forecast = int(kept.read_text()), forecast_of(recipe, ranks)
        figures = f"{measured / 2**20:,.0f} | {forecast / 2**20:,.0f} | {forecast / measured - 1:+.1%}"
        print(f"| {case} | {figures} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
