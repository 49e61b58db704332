"""The forecast of a GPU's memory, against the bytes that a step allocates on fake tensors. It needs no GPU.

python -m benchmarks.gpu.memory [NUMBER ...]
"""

import sys

from benchmarks.gpu.steps import count
from benchmarks.speed.inputs import LLAMA_8B
from stacks.config.catalog import catalog

LLAMA_1B = LLAMA_8B | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
QWEN_4B = LLAMA_8B | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36}
LLAMA_70B = LLAMA_8B | {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
LLAMA_70B |= {"num_attention_heads": 64}
QWEN_30B_A3B = LLAMA_8B | {
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
}
QWEN_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
TIED = {"tie_word_embeddings": True}
MODELS = {
    "Llama 1B": LLAMA_1B | TIED | {"model_type": "llama"},
    "Qwen3 4B": QWEN_4B | TIED | {"model_type": "qwen3", "vocab_size": 151936},
    "Llama 8B": LLAMA_8B | {"model_type": "llama"},
    "Llama 70B": LLAMA_70B | {"model_type": "llama"},
    "Qwen3-30B-A3B": QWEN_30B_A3B | {"model_type": "qwen3_moe", "vocab_size": 151936},
    "gpt-oss-120b": {
        "model_type": "gpt_oss",
        "quantization_config": {"quant_method": "mxfp4"},
    },  # its defaults
}
GPU_BYTES = {gpu.name: int(gpu.usable_gib * 2**30) for gpu in catalog().gpus.values()}
# The model, the method, the ranks, the GPU, the sharding and checkpointing unless chosen, and the length.
CASES = [
    ("Llama 8B", "lora", 1, "h100", "ddp", False),
    ("Llama 8B", "lora", 1, "h100", "ddp", True),
    ("Qwen3 4B", "lora", 4, "h100", "ddp", False),
    ("Llama 8B", "lora", 4, "h100", "zero3", True),
    ("Llama 1B", "full", 1, "h100", "ddp", False),
    ("Llama 1B", "full", 4, "h100", "ddp", True),
    ("Llama 1B", "full", 4, "h100", "zero2", False),
    ("Llama 8B", "full", 8, "h100", "zero2", True),
    ("Qwen3 4B", "full", 4, "h100", "zero3", False),
    ("Llama 8B", "full", 8, "h100", "zero3", True),
    ("Llama 8B", "lora", 4, "h100", "fsdp", True),
    ("Qwen3 4B", "full", 4, "h100", "fsdp", False),
    ("Llama 8B", "full", 8, "h100", "fsdp", True),
    ("Llama 70B", "qlora", 4, "l4"),
    ("Qwen3-30B-A3B", "qlora", 1, "l4"),
    ("gpt-oss-120b", "lora", 8, "h100"),
    ("Llama 8B", "lora", 1, "l4", None, None, 16384),
]
ROWS, LENGTH = 4, 1024  # in each of a step's two micro-batches, unless the layout is chosen


def measure(model, method, ranks, gpu, sharding=None, recompute=None, length=LENGTH, **further):
    """Returns the most bytes allocated in loading or in a step, and the forecast's parts but for CUDA's."""
    compute = {}
    if sharding:
        compute = {"sharding": sharding, "gradient_checkpointing": recompute, "micro_batch_size": ROWS}
    rows = 2 * ROWS if sharding else min(ROWS, 16 // ranks)
    config = MODELS[model] | further
    found = count("tunestack", config, rows, length, ranks, GPU_BYTES[gpu], method=method, compute=compute)
    print(
        f"{found['loading'] / 2**30:.1f} GiB in loading, {found['peak'] / 2**30:.1f} in a step",
        file=sys.stderr,
    )
    parts = {part: size for part, size in found["forecast"].items() if part != "runtime"}
    return max(found["loading"], found["peak"]), parts


def _in_words(method, ranks, gpu, sharding=None, recompute=None, length=LENGTH):
    checkpointing = ", gradient checkpointing" if recompute else ""
    return f"{method}, {sharding or 'auto'} on {ranks} {gpu}{checkpointing}, rows of {length:,}"


if __name__ == "__main__":
    print("| Model | Training | Allocated, GiB | Forecast, GiB | Error |\n|---|---|--:|--:|--:|")
    for number in map(int, sys.argv[1:] or range(len(CASES))):
        model, method, ranks, gpu, *layout = CASES[number]
        peak, parts = measure(*CASES[number])
        training = _in_words(method, ranks, gpu, *layout)
        print({part: round(size / 2**30, 2) for part, size in parts.items()}, file=sys.stderr)
        forecast = sum(parts.values())
        figures = f"{peak / 2**30:.1f} | {forecast / 2**30:.1f} | {forecast / peak - 1:+.1%}"
        print(f"| {model} | {training} | {figures} |", flush=True)
