"""The arithmetic that a step needs, and the rate at which this machine can do it."""

import time
from functools import cache

import torch
from transformers import AutoConfig

from trainer.datasets.rows import IGNORED
from trainer.model.plan import shape_in_pod


@cache
def _shape(model):
    return shape_in_pod(AutoConfig.from_pretrained(model), trust_remote_code=False)


def operations(recipe, rows):
    """Of the matrix products, forward and back. Nothing is counted twice: not a recomputed score, and not a
    prefix that rows share."""
    shape = _shape(recipe.model)
    passes, tokens, labels = 3 if recipe.method == "full" else 2, {}, 0
    for row in rows:
        labelled = [at for at, label in enumerate(row["labels"][1:]) if label != IGNORED]
        labels, token = labels + len(labelled), None
        for at, value in enumerate(row["input_ids"][: labelled[-1] + 1]):
            token = tokens.setdefault((token, at, value), len(tokens))
    layers = passes * (shape.active_parameters - shape.embedding_parameters)
    if recipe.method != "full":
        layers += 3 * _active_adapters(recipe, shape)
    attention = 6 * shape.hidden * sum(at + 1 for _, at, _ in tokens)
    head = passes * labels * shape.vocabulary * shape.hidden
    return 2 * (len(tokens) * layers + shape.layers * attention + head)


def _active_adapters(recipe, shape):
    """The adapters' parameters that a token passes through. Its experts share one rank."""
    dense = sum(each.copies * (each.inputs + each.outputs) for each in shape.matrices if not each.experts)
    routed = sum(
        each.copies / each.experts * (each.inputs + each.outputs) for each in shape.matrices if each.experts
    )
    return recipe.lora.rank * (dense + routed)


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
