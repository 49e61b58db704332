"""Trains by supervised fine-tuning, on rows of `input_ids` and `labels`."""

from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from peft import PeftModel
from trl import SFTConfig, SFTTrainer

from trainer.datasets.rows import IGNORED
from trainer.distributed import ranks
from trainer.fast.forward import pack_for
from trainer.internals.transformers import as_model_inputs
from trainer.model.classes import towers
from trainer.model.origin import StartingModel
from trainer.spec import Recipe
from trainer.tasks.base import MicroBatch, Row, Task
from trainer.tokenize.image_encoder import HASHES, ImageEncoder


class Sft(Task, SFTTrainer):  # type: ignore[misc]
    """The task of supervised fine-tuning (SFT)."""

    gathers_rows = False

    def __init__(self, *arguments: Any, **trl: Any) -> None:
        super().__init__(*arguments, **trl)
        self.tallies: list[tuple[int, torch.Tensor]] = []
        """For each micro-batch since the last log: its labels, and the sums of their entropy and accuracy."""

    @classmethod
    def config(cls, recipe: Recipe, origin: StartingModel, arguments: dict[str, Any]) -> Any:
        return SFTConfig(**arguments, max_length=None, dataset_kwargs={"skip_prepare_dataset": True})

    def length(self, row: Row) -> int:
        return len(row["input_ids"])

    def units(self, row: Row) -> int:
        return sum(label != IGNORED for label in row["labels"][1:])

    def micro_batches(self, rows: list[Row]) -> list[MicroBatch]:
        """Packs the rows while they are still on the host, if the loss needs nothing of TRL's."""
        batches, attention, args = super().micro_batches(rows), self.plan.packed_attention, self.args
        if not attention or args.loss_type != "nll":
            return batches
        packs = (pack_for(attention, args.pad_to_multiple_of, each.inputs, args.device) for each in batches)
        return [replace(each, inputs={"packed": packed}) for each, packed in zip(batches, packs, strict=True)]

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """The loss has been read by now, so the tallies have arrived too."""
        if self.tallies:
            own = [[labels, *sums.tolist()] for labels, sums in self.tallies]
            labels, *sums = map(sum, zip(*chain(*ranks.gather(own)), strict=True))
            for name, total in zip(("entropy", "mean_token_accuracy"), sums, strict=True):
                logs[name if "loss" in logs else f"eval_{name}"] = total / max(1, labels)
            self.tallies.clear()
        super().log(logs, start_time)

    def _packed_loss(self, model: torch.nn.Module, inputs: Row) -> Any:
        """Computes what TRL would, without its five waits for the device."""
        scores, real = model(packed=inputs["packed"], fused_lm_head=True), bool(inputs["weight"])
        sums = torch.stack([scores.entropy.detach().sum(), scores.is_top1.sum(dtype=torch.float32)]) * real
        self.tallies.append((len(scores.entropy) * real, sums.to("cpu", non_blocking=True)))
        return scores.loss * inputs["weight"]

    def compute_loss(self, model: torch.nn.Module, inputs: Row, num_items_in_batch: object = None) -> Any:
        """Passes TRL only the labelled positions on a CPU, where it would score them all."""
        if "packed" in inputs:
            return self._packed_loss(model, inputs)
        if ranks.on_gpu() or self.plan.packed_attention:
            return super().compute_loss(model, inputs)
        targets = inputs.pop("labels")[:, 1:]
        labelled = targets != IGNORED

        def keep_labelled(_module: object, _inputs: object, output: Any) -> None:
            output.last_hidden_state = output.last_hidden_state[:, :-1][labelled][None]

        language_model: Any = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        with language_model.base_model.register_forward_hook(keep_labelled):
            return super().compute_loss(model, {**inputs, "shift_labels": targets[labelled][None]})


class SftWithImages(Sft):
    """The task of supervised fine-tuning on rows that also name images, on the plain path."""

    def __init__(self, *arguments: Any, image_encoder: ImageEncoder, **trl: Any) -> None:
        super().__init__(*arguments, **trl)
        self.image_encoder = image_encoder
        self.pad, self.data_collator = self.data_collator, self._collate_with_images  # type: ignore[has-type]

    @cached_property
    def _always_runs_tower(self) -> bool:
        """Sharded weights are gathered by all ranks together, and AdamW tells no gradient from one of 0."""
        model: Any = self.model.get_base_model() if isinstance(self.model, PeftModel) else self.model
        trained = (each.requires_grad for tower in towers(model).values() for each in tower.parameters())
        return self.plan.layout.shards_weights or any(trained)

    def _collate_with_images(self, rows: list[Row]) -> Any:
        if self._always_runs_tower and not any(row[HASHES] for row in rows):
            blank = self.image_encoder.blank
            rows = [*rows, blank | {"labels": [IGNORED] * len(blank["input_ids"])}]
        return self.pad(rows) | {HASHES: [row[HASHES] for row in rows]}

    def compute_loss(self, model: torch.nn.Module, inputs: Row, num_items_in_batch: object = None) -> Any:
        """Decodes the images only now, so that a step never holds more than a micro-batch's pixels."""
        pixels = self.image_encoder.inputs(inputs["input_ids"], inputs.pop(HASHES))
        return super().compute_loss(model, inputs | as_model_inputs(self, pixels))
