"""Trains by Kahneman-Tversky optimisation, on rows of `prompt_ids`, `completion_ids` and `label`."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from trl import KTOConfig, KTOTrainer
from trl.trainer.utils import use_adapter

from trainer.datasets.rows import IGNORED
from trainer.distributed import out_of_memory, ranks
from trainer.internals.transformers import to_device
from trainer.internals.trl import GivenKl, Pretokenized
from trainer.sizing.lengths import positions_of
from trainer.tasks.base import MicroBatch, Row, TaskWithReference


class Kto(TaskWithReference, Pretokenized, GivenKl, KTOTrainer):  # type: ignore[misc]
    """The task of Kahneman-Tversky optimisation (KTO)."""

    config_class = KTOConfig

    def length(self, row: Row) -> int:
        return len(row["prompt_ids"]) + len(row["completion_ids"])

    def micro_batches(self, rows: list[Row]) -> list[MicroBatch]:
        """All of a step's micro-batches get one KL term, as if TRL had the step as a single batch."""
        batches = super().micro_batches(rows)
        if not self.calculate_KL:
            return batches
        mismatched = [self._with_answer_of(row, rows[n - 1]) for n, row in enumerate(rows)]
        own = sum(map(self._log_ratio, super().micro_batches(mismatched)))
        kl = torch.tensor(ranks.total(own) / len(rows))
        return [replace(batch, inputs=batch.inputs | {"kl": kl}) for batch in batches]

    def _with_answer_of(self, row: Row, other: Row) -> Row:
        """The two may be longer together than the model can take."""
        limit = self.recipe.train.max_length or positions_of(self.model.config.to_dict())
        room = max(limit, self.length(row)) - len(row["prompt_ids"])
        return row | {"completion_ids": other["completion_ids"][:room]}

    def _log_ratio(self, batch: MicroBatch) -> float:
        """Returns by how much the answers' log-probability under the model exceeds the reference's."""
        ranks.stop_if_asked()
        inputs = to_device(self, batch.inputs)
        labels = inputs["input_ids"].masked_fill(inputs["completion_mask"] == 0, IGNORED)
        tokens = {name: inputs[name] for name in ("input_ids", "attention_mask")}

        def log_probs(model: Any) -> Any:
            return model(**tokens, labels=labels, use_cache=False, fused_lm_head=True).log_probs

        with torch.no_grad(), self.accelerator.autocast(), out_of_memory.holding(batch.rows):
            own = log_probs(self.model_wrapped)
            earlier = "ref" if "ref" in getattr(self.model, "peft_config", ()) else None
            with nullcontext() if self.ref_model else use_adapter(self.model, adapter_name=earlier):
                ratio = (own - log_probs(self.ref_model or self.model)).sum().item()
        return ratio if batch.units else 0.0
