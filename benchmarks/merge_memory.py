"""Measures the peak memory of `tunestack merge` on a random Llama in many small shards.

python -m benchmarks.merge_memory [LAYERS]
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer, LlamaConfig

from trainer.local.merge import merge
from trainer.local.on_disk import DiskBackedModel, empty_model
from trainer.model.shards import WeightFiles, write_shards
from trainer.sources.locations import ModelSource
from trainer.spec import Settings

SHARD_BYTES = 50 * 10**6


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def make(base: Path, adapter: Path, layers: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = tokenizer.train_new_from_iterator(["a few words"], vocab_size=300)
    config = LlamaConfig(
        vocab_size=8192,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=layers,
        num_key_value_heads=8,
    )
    config.save_pretrained(base)
    tokenizer.save_pretrained(base)
    shapes = {name: weight.shape for name, weight in empty_model(config).state_dict().items()}
    weights = ((name, (torch.rand(shape) - 0.5).mul(0.05).bfloat16()) for name, shape in shapes.items())
    write_shards(weights, base, SHARD_BYTES)
    lora = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(DiskBackedModel(config, WeightFiles(ModelSource(str(base)))).model, lora)
    model.save_pretrained(adapter, save_embedding_layers=False)


def main(layers: int = 24) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        base, adapter, merged = (Path(scratch, name) for name in ("base", "adapter", "merged"))
        make(base, adapter, layers)
        sizes = [file.stat().st_size for file in base.glob("*.safetensors")]
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        before = megabytes("VmRSS")
        merge(adapter, Settings(), "bf16", merged, str(base))
        print(f"{sum(sizes) / 1e6:,.0f} MB in {len(sizes)} shards of at most {max(sizes) / 1e6:.0f} MB")
        print(f"{before:,.0f} MB resident before the merge, and {megabytes('VmHWM'):,.0f} MB at its peak")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
