"""The trainer as a pod runs it, or with one of its optimisations taken out."""

import os
from unittest.mock import patch

from trainer import variables

# What to replace, and with what.
WITHOUT = {
    "plain-path": ("trainer.spec.families.Family.why_plain", lambda _: "the benchmark asks for it"),
    "no-packing": ("trainer.sizing.memory.CPU_PACKED_TOKENS", 1),
    "no-shared-prefixes": ("trainer.fast.packing._common_length", lambda *_: 0),
    "no-own-attention": ("trainer.model.plan._packed_attentions", lambda *_: ["sdpa"]),
    "no-own-head": ("trainer.tasks.assembly.suits_own_head", lambda *_: False),
    "no-fused-lora": ("trainer.fast.forward.fuse_adapters", lambda *_: None),
    "no-own-products": ("trainer.fast.linear.beats_onednn", lambda _: False),
    "no-fused-layers": ("trainer.fast.forward.fuse_layers", lambda *_: None),
    "no-liger": ("trainer.model.kernels.FUSED", ()),
    "half-micro-batch": ("trainer.sizing.memory.GPU_TOKENS", 4096),
    "no-kept-memory": ("trainer.tasks.assembly.keep_freed_memory", lambda: None),
    "no-compiler": ("trainer.model.plan._has_kernels", lambda: False),
}


def train(side, recipe, folder, turns):
    from trainer.__main__ import main
    from trainer.train.progress import ProgressLogger

    os.environ.update(
        {variables.RECIPE: recipe, variables.OUTPUT: str(folder / "run"), variables.SCRATCH: str(folder)}
    )
    if side in WITHOUT:
        patch(*WITHOUT[side]).start()
    begin, log = ProgressLogger.begin_step, ProgressLogger.record

    def record(progress, logs):
        log(progress, logs)
        if "loss" in logs:
            plan = progress.state.plan
            turns.found["forecast"] = plan.footprint.need(plan.layout).parts
            turns.found["layout"] = plan.layout.in_words
            turns.end_step(logs["loss"], progress.history.latest["seconds"])

    ProgressLogger.begin_step = lambda progress: (turns.begin_step(), begin(progress))[1]
    ProgressLogger.record = record
    turns.wait()
    main()
