"""Merges an adapter into its base model, and checks the result against the adapter's logits."""

import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.card.card import card_of_run
from trainer.chat.vllm_parsers import parser_options
from trainer.distributed import ranks
from trainer.local.merge_streamed import StreamedMerge
from trainer.local.merge_whole import WholeMerge
from trainer.local.on_disk import CannotStream
from trainer.model.origin import StartingModel, copy_processor, find_origin
from trainer.model.plan import DTYPES
from trainer.model.trained import saved_tokenizer, set_up_generation
from trainer.runs.folder import MODEL_CARD, PROMPTS
from trainer.spec import Settings

PROBE = "The merged model must give the same answers as the adapter did: 12 + 30 = 42, and so on."
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}  # as a share of the logits' own size


def merge(adapter: Path, recipe: Settings, precision: str, target: Path, base: str | None = None) -> float:
    """Writes the merged model to `target`, which is new, and returns its logits' relative error.

    All is computed in fp32, so that the check before rounding can be strict.
    """
    origin = find_origin(str(adapter.absolute()), recipe.trust_remote_code, base=base)
    tokenizer = saved_tokenizer(origin, recipe.trust_remote_code)
    probe = torch.tensor([tokenizer.encode(PROBE)])
    merger = _merger(origin, recipe)
    ranks.say(f"merging the adapter into {origin.base.name}")
    expected = _logits(merger.with_adapter, probe)

    def checked(merged: Any, tolerance: float) -> float:
        error = float((_logits(merged, probe) - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise SystemExit(
                f"error: the merged logits are {error:.1%} off the adapter's; nothing was written"
            )
        return error

    model = merger.merge()
    if precision != "fp32":  # or else the check of the files is the same one
        checked(model, TOLERANCES["fp32"])
    set_up_generation(model, tokenizer)
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".merging-", dir=target.parent) as scratch:
        staging = Path(scratch) / "model"
        staging.mkdir()
        merger.save(staging, DTYPES[precision])
        tokenizer.save_pretrained(staging)
        copy_processor(origin, staging)
        card = card_of_run(
            adapter,
            origin.hub_id,
            bool(tokenizer.chat_template),
            True,
            origin.vision,
            partial(parser_options, tokenizer),
            precision,
        )
        card.save(staging / MODEL_CARD)
        if (adapter / PROMPTS).is_file():
            shutil.copyfile(adapter / PROMPTS, staging / PROMPTS)
        for file in staging.glob("*.safetensors"):  # which only their owner could read
            shutil.copymode(staging / MODEL_CARD, file)
        ranks.say("checking the saved files")
        error = checked(merger.reopen(staging), TOLERANCES[precision])
        staging.rename(target)
    return error


def _merger(origin: StartingModel, recipe: Settings) -> StreamedMerge | WholeMerge:
    try:
        return StreamedMerge(origin, recipe)
    except CannotStream as reason:
        ranks.say(f"loading the whole model, which needs about 4 bytes for each parameter: {reason}")
    return WholeMerge(origin, recipe)


def _logits(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    with torch.no_grad():
        logits: torch.Tensor = model.eval()(input_ids=tokens, attention_mask=torch.ones_like(tokens)).logits
    return logits
