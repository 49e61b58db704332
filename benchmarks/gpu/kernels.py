"""The trainer's start-up check of its GPU kernels, at a model's widths, for each precision and method."""

import argparse
import sys
import time

import torch

from benchmarks.speed import inputs
from trainer.distributed import ranks
from trainer.model.kernels import prove_kernels
from trainer.model.plan import DTYPES, has_fast_bf16


def options(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=inputs.RANDOM_MODELS, required=True)
    parser.add_argument("--layers", type=int, required=True)
    return parser.parse_args(arguments)


def main():
    chosen, gpu, failed = options(), ranks.on_gpu(), False
    ranks.join()
    config, half = inputs.config_of(chosen.model, chosen.layers), "bf16" if has_fast_bf16() else "fp16"
    print(
        f"\n### {chosen.model}\n\n| Precision | Method | Passed | Replaced | Seconds |\n|---|---|---|---|--:|"
    )
    for precision, method in (half, "lora"), (half, "qlora"), ("fp32", "full"):
        dtype, began = DTYPES[precision], time.monotonic()
        attention = "sdpa" if not gpu else "flash" if dtype == torch.bfloat16 else "efficient"
        found = prove_kernels(config, dtype, [attention], method)
        faults = "; ".join(f"{name}: `{fault.replace('|', '/')}`" for name, fault in found.replaced.items())
        seconds = time.monotonic() - began
        print(
            f"| {precision} | {method} | {', '.join(found.proven)} | {faults} | {seconds:.1f} |", flush=True
        )
        failed |= gpu and bool(faults)  # Triton's kernels can't pass on a CPU.
    sys.exit(failed)


if __name__ == "__main__":
    main()
