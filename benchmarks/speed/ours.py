"""The trainer as a pod runs it, or with one of its optimisations taken out."""

import json
import os
from unittest.mock import patch

from trainer import variables

# What to replace, and with what.
WITHOUT = {
    "plain-path": ("trainer.fast.support.FAMILIES", ()),
    "no-packing": ("trainer.memory.CPU_PACKED_TOKENS", 1),
    "no-shared-beginnings": ("trainer.fast.packing._common_length", lambda *_: 0),
    "no-blockwise-attention": ("trainer.hardware._packed_attention", lambda *_: "sdpa"),
    "no-own-head": ("trainer.tasks.sft.Sft.own_head", False),
    "no-fused-lora": ("trainer.fast.forward.fuse_adapters", lambda _: None),
    "no-fused-norm": ("trainer.fast.forward.fuse_norms", lambda _: None),
}


def train(side, recipe, folder):
    from trainer.__main__ import main

    os.environ.update(
        {variables.RECIPE: recipe, variables.OUTPUT: str(folder / "run"), variables.SCRATCH: str(folder)}
    )
    if side in WITHOUT:
        patch(*WITHOUT[side]).start()
    main()
    lines = [json.loads(line) for line in (folder / "run/metrics.jsonl").read_text().splitlines()]
    return {"losses": [line["loss"] for line in lines], "seconds": [line["seconds"] for line in lines]}
