"""The arithmetic that a step needs, and the rate at which this machine can do it."""

import time

import torch
from transformers import AutoConfig

from trainer.datasets.rows import IGNORED
from trainer.sizing.model_shape import shape_of


def operations(recipe, rows):
    """Of the matrix products, forward and back. Nothing is counted twice: not a recomputed score, and not a
    prefix that rows share."""
    shape = shape_of(AutoConfig.from_pretrained(recipe.model).to_dict())
    passes, tokens, labels = 3 if recipe.method == "full" else 2, {}, 0
    for row in rows:
        labelled = [at for at, label in enumerate(row["labels"][1:]) if label != IGNORED]
        labels, token = labels + len(labelled), None
        for at, value in enumerate(row["input_ids"][: labelled[-1] + 1]):
            token = tokens.setdefault((token, at, value), len(tokens))
    linear = passes * sum(inputs * outputs for _, inputs, outputs in shape.linears)
    if recipe.method != "full":
        linear += 3 * recipe.lora.rank * sum(inputs + outputs for _, inputs, outputs in shape.linears)
    attention = 6 * shape.hidden * sum(at + 1 for _, at, _ in tokens)
    head = passes * labels * shape.vocabulary * shape.hidden
    return 2 * (shape.layers * (len(tokens) * linear + attention) + head)


def matrix_rate(precision):
    """Operations a second in large square products, at the better of two sizes."""
    gpu, rates = torch.cuda.is_available(), []
    for size in (4096, 8192) if gpu else (1024, 2048):
        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        left, right, product = torch.randn(3, size, size, dtype=dtype, device="cuda" if gpu else "cpu")
        torch.mm(left, right, out=product)[0, 0].item()
        began, count = time.monotonic(), 0
        while time.monotonic() - began < 0.3:
            torch.mm(left, right, out=product)[0, 0].item()
            count += 1
        rates.append(count * 2 * size**3 / (time.monotonic() - began))
    return max(rates)
