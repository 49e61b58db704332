"""Defines the base class of the tasks, which trains each step in weighted micro-batches."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import GradientCheckpointingLayer, PrinterCallback, TrainerControl, set_seed
from trl.models import unwrap_model_for_generation

from trainer.distributed import out_of_memory, ranks
from trainer.distributed.batches import MicroBatchRows, split_packed, split_padded
from trainer.distributed.sharding import strategy_for
from trainer.internals.transformers import KeepsPrecision, StartsAtStep, to_device
from trainer.internals.trl import TrlTrainer
from trainer.model.loading import load_whole
from trainer.model.origin import StartingModel
from trainer.model.plan import ExecutionPlan
from trainer.sizing.speed import forward_flops, passes
from trainer.spec import Recipe
from trainer.tasks.state import RowSum, Tally, TrainingState

Row = dict[str, Any]


@dataclass(frozen=True)
class MicroBatch:
    """The collated rows that one rank computes at a time."""

    inputs: dict[str, Any]
    rows: int
    units: int  # what TRL's loss is a mean over here: labelled tokens, or rows. 0 in filler.
    tokens: int
    first_row: Row | None = None


@dataclass(frozen=True)
class StepLoader:
    """The data loader of transformers' loop, which yields the row numbers of each step that is left."""

    dataset: Any
    run: TrainingState

    def __len__(self) -> int:
        return self.run.order.steps

    def __iter__(self) -> Iterator[dict[str, list[int]]]:
        for rows in self.run.order.after(self.run.step):
            if self.run.stopped_early:
                return
            yield {"rows": rows}


class Task(KeepsPrecision, StartsAtStep, TrlTrainer):  # type: ignore[misc]
    """A TRL trainer whose steps run in micro-batches, each weighted by its share of the whole step.

    A subclass names it before one of TRL's trainers among its bases.
    """

    control: TrainerControl
    config_class: Any
    gathers_rows = True
    """Whether TRL gathers a figure for each row from all ranks, which must then hold equally many."""
    judged_by = "loss"
    """The held-out measure that is tallied by row, and gives the verdict of a run without scores."""
    evaluator: Callable[[Any], dict[str, float]]
    """Returns the metrics of held-out rows. Whoever has the loop evaluate sets it."""

    def __init__(self, run: TrainingState, **trl: Any) -> None:
        super().__init__(**trl)
        self.remove_callback(PrinterCallback)
        self.run, self.recipe, self.plan, self.steps_done = run, run.recipe, run.plan, run.step
        self.strategy = strategy_for(run.plan.layout.sharding)
        self.tally: Tally | None = None
        """Set during an evaluation that keeps its measure row by row."""
        layers = self.model.get_decoder().modules() if self.plan.layout.checkpointed_layers else ()
        self.layers = [layer for layer in layers if isinstance(layer, GradientCheckpointingLayer)]

    @property
    def models(self) -> list[Any]:
        """The trained model, and its reference if that is a model of its own."""
        return [model for model in (self.model, getattr(self, "ref_model", None)) if model is not None]

    def create_optimizer(self, *arguments: Any) -> Any:
        optimizer = super().create_optimizer(*arguments)
        self.strategy.regroup(optimizer)
        return optimizer

    def create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        """Replaces transformers' schedules, whose first step has a learning rate of 0."""
        if self.lr_scheduler is None:  # type: ignore[has-type]
            self.lr_scheduler = LambdaLR(optimizer or self.optimizer, self.run.order.rate_share)
        return self.lr_scheduler

    @classmethod
    def config(cls, recipe: Recipe, origin: StartingModel, arguments: dict[str, Any]) -> Any:
        """Returns TRL's config for the task. Our rows are cut to length already."""
        return cls.config_class(**arguments, max_length=None)

    @classmethod
    def further_arguments(cls, recipe: Recipe, plan: ExecutionPlan, origin: StartingModel) -> dict[str, Any]:
        """Returns what the task's TRL trainer takes besides the model, its config and the data."""
        return {}

    def length(self, row: Row) -> int:
        """Returns the row's number of tokens."""
        raise NotImplementedError

    def units(self, row: Row) -> int:
        """Returns the row's weight in the loss."""
        return 1

    def micro_batches(self, rows: list[Row]) -> list[MicroBatch]:
        """Returns this rank's part of the rows. Every rank gets equally many micro-batches."""
        rank, world_size = ranks.rank(), ranks.world_size()
        if self.tally and self.tally.one_by_one:
            split = split_padded(rows, self.length, lambda _: 1, rank, world_size)
        elif self.plan.packed_attention and (tokens := self.plan.micro_batch_tokens):
            tokens, most = out_of_memory.lowered(tokens), out_of_memory.lowered(self.rows_per_rank)
            split = split_packed(rows, self.length, tokens, most, rank, world_size, even=self.gathers_rows)
        else:
            split = split_padded(rows, self.length, self.capacity, rank, world_size)
        return [self._collate(own) for own in split]

    def _collate(self, own: MicroBatchRows[Row]) -> MicroBatch:
        counted = [] if own.filler else own.rows
        units, tokens = sum(map(self.units, counted)), sum(map(self.length, counted))
        return MicroBatch(self.data_collator(own.rows), len(own.rows), units, tokens, own.rows[0])

    def capacity(self, length: int) -> int:
        """Returns how many rows of this length a device takes at a time."""
        tokens = self.plan.micro_batch_tokens
        rows = tokens // length if tokens else self.plan.layout.micro_batch_size
        return out_of_memory.lowered(min(rows, self.rows_per_rank))

    @property
    def rows_per_rank(self) -> int:
        return math.ceil(self.recipe.train.batch_size / ranks.world_size())

    def training_step(self, model: torch.nn.Module, inputs: Row, num_items_in_batch: object = None) -> Any:
        if not self.model.training:  # switching takes milliseconds, and DeepSpeed's wrapper keeps no mode
            model.train()
        self._reseed()
        batches = self.micro_batches([self.train_dataset[row] for row in inputs["rows"]])
        own = sum(each.units for each in batches), sum(each.tokens for each in batches), self._flops(batches)
        units, self.run.step_tokens, self.run.step_flops = map(sum, zip(*ranks.gather(own), strict=True))
        for layer in self.layers[self.plan.layout.checkpointed_layers :]:  # generating switches all on again
            layer.gradient_checkpointing = False
        loss = 0.0
        for batch in batches:
            ranks.stop_if_asked()
            last = self.accelerator.sync_gradients = batch is batches[-1]
            # Gradients and losses are averaged over the ranks later, where we want their sum.
            weighted = {**batch.inputs, "weight": batch.units / max(1, units) * ranks.world_size()}
            with (
                out_of_memory.holding(batch.rows, self._could_recompute),
                nullcontext() if last else self.accelerator.no_sync(model),
            ):
                loss += super().training_step(model, weighted, None)
        return loss

    @property
    def _could_recompute(self) -> bool:
        layout = self.plan.layout
        in_every_layer = layout.gradient_checkpointing and not layout.checkpointed_layers
        return not in_every_layer and self.recipe.compute.gradient_checkpointing is None

    def _flops(self, batches: list[MicroBatch]) -> float:
        """Counts what training on these needs: nothing for recomputation, padding, filler or sampling."""
        if not (footprint := self.plan.footprint):
            return 0
        flops = 0.0
        for batch in batches:
            sequences, packed = batch.rows * self.recipe.task_spec.sequences, batch.inputs.get("packed")
            tokens = min(batch.tokens, packed.input_ids.shape[1]) if packed else batch.tokens
            scored = batch.units if packed else tokens
            flops += forward_flops(footprint.shape, [tokens / sequences] * sequences, scored)
        return passes(self.recipe) * flops

    def compute_loss(self, model: torch.nn.Module, inputs: Row, num_items_in_batch: object = None) -> Any:
        weight = inputs.pop("weight")
        return super().compute_loss(model, inputs) * weight

    def evaluate(self, ignore_keys: object = None) -> dict[str, float]:
        metrics = self.evaluator(self.eval_dataset)
        self.log(metrics)
        self.control = self.callback_handler.on_evaluate(self.args, self.state, self.control, metrics)
        return metrics

    def measure(self, rows: Any) -> tuple[dict[str, float], list[RowSum]]:
        """Returns these rows' metrics and their tally. No callback hears, so they choose nothing."""
        callbacks, self.callback_handler.callbacks = self.callback_handler.callbacks, []
        try:
            loss, tally = self.held_out_loss(rows, tallied=True)
            self.log({"eval_loss": loss})  # to which TRL adds its own metrics
        finally:
            self.callback_handler.callbacks = callbacks
        return dict(self.state.log_history.pop()), tally

    def held_out_loss(self, held_out: Any, tallied: bool) -> tuple[float, list[RowSum]]:
        """Returns the mean over all the rows' units, however the ranks divide them, and any tally."""
        self.model_wrapped.eval()
        self._reseed()
        loss, units, size = 0.0, 0, self.recipe.train.batch_size
        self.tally = Tally() if tallied else None
        for start in range(0, len(held_out), size):
            rows = [held_out[row] for row in range(start, min(start + size, len(held_out)))]
            if self.tally:
                self.tally.begin_batch(start, rows)
            with torch.no_grad(), self.compute_loss_context_manager():
                for batch in self.micro_batches(rows):
                    ranks.stop_if_asked()
                    inputs = to_device(self, {**batch.inputs, "weight": batch.units})
                    with out_of_memory.holding(batch.rows):
                        own = self.compute_loss(self.model_wrapped, inputs).item()
                    loss += own
                    units += batch.units
                    if self.tally and batch.first_row:
                        self.tally.add(batch.first_row, self.judged_sum(own), batch.units)
            self.callback_handler.on_prediction_step(self.args, self.state, self.control)
        tally, self.tally = self.tally.gathered() if self.tally else [], None
        return ranks.total(loss) / max(1, ranks.total(units)), tally

    def judged_sum(self, loss: float) -> float:
        """Returns the latest micro-batch's sum of `judged_by`, given that of its loss."""
        return loss

    @contextmanager
    def generating(self) -> Iterator[Any]:
        """Yields the model, ready for `generate`."""
        with (
            self.accelerator.autocast(),
            self.strategy.generating(self.model, self.plan.gather_to_generate),
            unwrap_model_for_generation(
                self.model_wrapped,
                self.accelerator,
                gather_deepspeed3_params=self.plan.gather_to_generate,
                gradient_checkpointing_kwargs=self.args.activation_checkpointing_kwargs,
            ) as model,
        ):
            yield model

    def get_train_dataloader(self) -> StepLoader:
        return StepLoader(self.train_dataset, self.run)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        self.state.epoch = self.state.global_step / self.run.order.steps_per_epoch
        super().log(logs, start_time)

    def _reseed(self) -> None:
        """Seeds random draws from the step's number, so that a checkpoint needs no random state."""
        entropy = [self.recipe.train.seed, self.state.global_step, ranks.rank()]
        set_seed(int(np.random.SeedSequence(entropy).generate_state(1)[0]))


class TaskWithReference(Task):
    """A task whose loss compares the model with a frozen reference model."""

    @classmethod
    def further_arguments(cls, recipe: Recipe, plan: ExecutionPlan, origin: StartingModel) -> dict[str, Any]:
        if recipe.method != "full":
            return {}  # the reference is the same model, with the adapter as it was
        return {"ref_model": load_whole(recipe, plan, origin, trained=False)}
