"""Decodes one batch of prompts, with our sampler or with transformers' `generate`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch

from trainer.distributed import ranks
from trainer.inference.sampling.sampler import Sampler
from trainer.spec.generation import SAMPLER_ROWS
from trainer.tokenize.image_encoder import HASHES, ImageEncoder


class Prompt(NamedTuple):
    """The tokens that a model is to continue."""

    ids: list[int]
    images: Sequence[str] = ()
    """The hashes of those that the tokens have places for."""


class Decoder(Protocol):
    """A way to complete a batch of prompts on this rank."""

    @property
    def most_rows(self) -> int:
        """In a batch, however much memory there is."""

    def ready(self) -> AbstractContextManager[None]:
        """Prepares the model for any number of batches."""

    def decode(self, prompts: list[Prompt], new_tokens: int) -> list[list[int]]: ...


@dataclass(frozen=True)
class SamplerDecoder:
    """The decoder for text on the fast path. It pads no prompt, and drops the rows that have finished."""

    sampler: Sampler
    stoppable: bool
    """Whether a signal may leave the answers unfinished."""
    most_rows = SAMPLER_ROWS

    def ready(self) -> AbstractContextManager[None]:
        return self.sampler.ready()

    def decode(self, prompts: list[Prompt], new_tokens: int) -> list[list[int]]:
        return self.sampler.complete([prompt.ids for prompt in prompts], new_tokens, self.stoppable)


@dataclass(frozen=True)
class GenerateDecoder:
    """The decoder for any model, on padded rows."""

    model: Any
    tokenizer: Any
    config: Any
    synced: bool
    """Whether all ranks must make the same forward passes."""
    image_encoder: ImageEncoder | None
    most_rows = 32  # All rows go on until the last has finished.

    def ready(self) -> AbstractContextManager[None]:
        return nullcontext()

    @torch.no_grad()
    def decode(self, prompts: list[Prompt], new_tokens: int) -> list[list[int]]:
        rows, encoder, stops = list(prompts), self.image_encoder, self.config.eos_token_id
        if encoder and self.synced and not any(row.images for row in rows):  # Each must run the vision tower.
            rows.append(Prompt(encoder.blank["input_ids"], encoder.blank[HASHES]))
        ids = {"input_ids": [row.ids for row in rows]}
        inputs = self.tokenizer.pad(ids, padding_side="left", return_tensors="pt")
        if encoder:
            inputs.update(encoder.inputs(inputs["input_ids"], [row.images for row in rows]))
        inputs, self.config.max_new_tokens = inputs.to(ranks.device()), new_tokens
        synced = self.synced and ranks.world_size() > 1
        tokens = self.model.generate(**inputs, generation_config=self.config, synced_gpus=synced)
        outputs = tokens[: len(prompts), inputs["input_ids"].shape[1] :].tolist()
        return [own[: next((n for n, token in enumerate(own, 1) if token in stops), None)] for own in outputs]
