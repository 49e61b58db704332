"""Merges an adapter into its base model, and checks the result against the adapter's logits."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from trainer.card.card import card_of_run, saved_in
from trainer.chat.vllm_parsers import parser_options
from trainer.distributed import ranks
from trainer.local.merge_precision import choose_precision, trained_in
from trainer.local.merge_streamed import StreamedMerge
from trainer.local.on_disk import CannotStream
from trainer.model.loading import load_adapter, load_base
from trainer.model.origin import StartingModel, copy_processor, find_origin
from trainer.model.plan import DTYPES
from trainer.model.quantisation import quantisation
from trainer.model.tokens import merged
from trainer.model.trained import saved_tokenizer, set_up_generation
from trainer.model.weights import description_beside
from trainer.runs.folder import MODEL_CARD, PROMPTS
from trainer.spec import Settings

PROBE = "The merged model must give the same answers as the adapter did: 12 + 30 = 42, and so on."
TOLERANCES = {"fp32": 1e-3, "fp16": 1e-2, "bf16": 5e-2}  # as a share of the logits' own size


def merge(
    adapter: Path, recipe: Settings, precision: str | None, target: Path, base: str | None = None
) -> float:
    """Writes the merged model to `target`, which is new, and returns its logits' relative error.

    Without a `precision` it has the run's, unless that would round the adapter's update away.
    All is computed in fp32, so that the check before rounding can be strict. A failure may leave
    files in `target`, so a command gives it a place in `scratch_in`.
    """
    origin = find_origin(str(adapter.absolute()), recipe.trust_remote_code, base=base)
    tokenizer = saved_tokenizer(origin, recipe.trust_remote_code)
    probe = torch.tensor([tokenizer.encode(PROBE)])
    merger = _merger(origin, recipe)
    ranks.say(f"merging the adapter into {origin.base.name}")
    expected = _logits(merger.with_adapter, probe)
    precision = choose_precision(merger.with_adapter, precision, description_beside(origin.source).precision)

    def checked(model: Any, tolerance: float) -> float:
        error = float((_logits(model, probe) - expected).norm() / expected.norm())
        if not error <= tolerance:
            raise SystemExit(
                f"error: the merged logits are {error:.1%} off the adapter's; nothing was written"
            )
        return error

    model = merger.merge()
    if precision != "fp32":  # or else the check of the files is the same one
        checked(model, TOLERANCES["fp32"])
    set_up_generation(model, tokenizer)
    target.mkdir(parents=True)
    merger.save(target, DTYPES[precision])
    tokenizer.save_pretrained(target)
    copy_processor(origin, target)
    saved = saved_in(adapter, origin.hub_id, bool(tokenizer.chat_template), merged=True, vision=origin.vision)
    parsers = parser_options(tokenizer, saved.prompting.template_arguments)
    card_of_run(adapter, replace(saved, precision=precision, parsers=parsers)).save(target / MODEL_CARD)
    if (adapter / PROMPTS).is_file():
        shutil.copyfile(adapter / PROMPTS, target / PROMPTS)
    for file in target.glob("*.safetensors"):  # which only their owner could read
        shutil.copymode(target / MODEL_CARD, file)
    ranks.say("checking the saved files")
    return checked(merger.reopen(target), TOLERANCES[precision])


class WholeMerge:
    """A merge of an adapter into its base with the whole model in memory, where it can't be streamed."""

    def __init__(self, origin: StartingModel, recipe: Settings) -> None:
        self.remote, self.loader = recipe.trust_remote_code, origin.loader
        if recipe.method == "qlora":  # The adapter has learnt on rounded weights, so it is added to those.
            dtype = trained_in(origin)
            options: Any = {
                "quantization_config": quantisation(dtype, origin.quantises_experts),
                "dtype": dtype,
            }
            base = load_base(origin, self.remote, device_map={"": "cpu"}, **options).dequantize().float()
        else:
            base = load_base(origin, self.remote, dtype=torch.float32)
        self.with_adapter = load_adapter(base, origin)

    def merge(self) -> Any:
        self.model = merged(self.with_adapter)
        return self.model

    def save(self, folder: Path, dtype: torch.dtype) -> None:
        self.model.to(dtype).save_pretrained(folder)
        self.model.to("meta")  # makes room for the saved one

    def reopen(self, folder: Path) -> Any:
        return self.loader.from_pretrained(folder, dtype=torch.float32, trust_remote_code=self.remote)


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
