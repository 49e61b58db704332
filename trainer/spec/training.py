"""Defines the blocks of an experiment that say how to train."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, JsonValue, PositiveFloat, model_validator

from trainer.errors import Problem, suggest
from trainer.location import names_a_run
from trainer.spec.judge import JUDGE
from trainer.spec.section import ONE_OR_MORE, Count, Section
from trainer.spec.shardings import ShardingName

ALL_LINEAR = "all-linear"
OUTPUT_LAYERS = "lm_head", "embed_out"
INPUT_LAYERS = "embed_tokens", "embed_in", "embeddings", "wte"
MAX_EPOCHS = 10**6
USUAL_BATCH_SIZE, USUAL_LENGTH = 16, 1024  # what is assumed of rows that have not been read


def _names_a_function(reward: str) -> str:
    file, _, function = reward.rpartition(":")
    if not (reward == JUDGE or names_a_run(reward) or (file.endswith(".py") and function.isidentifier())):
        raise ValueError("write FILE.py:FUNCTION, such as rewards.py:correct, or a reward model's run://NAME")
    return reward


def _layer_names(targets: object) -> object:
    """Names may also come as one text, with commas."""
    return [name.strip() for name in targets.split(",")] if isinstance(targets, str) else targets


Rewards = Annotated[tuple[Annotated[str, AfterValidator(_names_a_function)], ...], ONE_OR_MORE]


def _distinct_tokens(tokens: tuple[str, ...]) -> tuple[str, ...]:
    for number, token in enumerate(tokens):
        if not token.strip():
            raise ValueError("a token can't be blank; remove it")
        if token in tokens[:number]:
            raise ValueError(f"'{token}' is listed twice; remove one")
    return tokens


Tokens = Annotated[tuple[str, ...], ONE_OR_MORE, AfterValidator(_distinct_tokens)]


class Lora(Section):
    """The `lora` block: the adapter's size, and the layers that get one."""

    rank: Annotated[int, Field(gt=0, le=2**16)] = 16
    alpha: PositiveFloat = 32
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    targets: Annotated[tuple[str, ...], BeforeValidator(_layer_names), Field(min_length=1)] = ("all-linear",)
    """`all-linear`, or the names of the layers to adapt."""
    dora: bool = False
    """DoRA: also train the length of each weight's rows, apart from their direction."""
    rslora: bool = False
    """Rank-stabilised LoRA: scale the update by `alpha / sqrt(rank)` instead of `alpha / rank`."""
    modules_to_save: Annotated[tuple[str, ...], BeforeValidator(_layer_names)] = ()
    """Layers that are trained in full and saved with the adapter, such as `embed_tokens` and `lm_head`."""

    @property
    def saves_tables(self) -> tuple[bool, bool]:
        """Whether the embeddings, and the output layer, are trained in full."""
        saved = {name.rpartition(".")[2] for name in self.modules_to_save}
        return not saved.isdisjoint(INPUT_LAYERS), not saved.isdisjoint(OUTPUT_LAYERS)


def target_problems(targets: Sequence[str], layers: Sequence[str] | None) -> Iterator[Problem]:
    """Checks `lora.targets` against the dotted names of the adaptable layers, if they are known."""
    names = sorted({name.rpartition(".")[2] for name in layers or ()})
    for target in targets:
        if target == ALL_LINEAR:
            choice = f", from {', '.join(names)}" if names else ""
            message = f"{ALL_LINEAR} can't be combined with other layers; list each of them{choice}"
            if len(targets) == 1:
                continue
        elif any(reaches(target, name) for name in layers or ()):
            continue
        elif target in OUTPUT_LAYERS:
            message = f"the output layer, {target}, can't be adapted; move it to lora.modules_to_save"
        elif layers is None:
            continue
        else:
            message = f"the model has no layer '{target}' to adapt; {suggest(target, [*names, ALL_LINEAR])}"
        yield Problem(message, "lora.targets")


class Train(Section):
    """The `train` block: the length of training, the batch size and the optimizer."""

    epochs: Annotated[PositiveFloat, Field(le=MAX_EPOCHS)] | None = None
    """Omitted: chosen from the number of rows."""
    max_steps: Count | None = None
    """Optimizer steps to take. It wins over `epochs`."""
    global_batch_size: Annotated[int, Field(gt=0, le=2**20)] | None = None
    """Rows in each optimizer step, over all devices. Omitted: chosen from the number of rows."""
    max_length: Annotated[int, Field(ge=2, le=2**24)] | None = None
    """Tokens in a training row. Longer rows are cut, and plain text is split. Omitted: no row is cut."""
    learning_rate: PositiveFloat | None = None
    """Omitted: chosen from the task, the method, the model and the number of rows."""
    optimizer: Literal["adamw", "adamw-8bit"] = "adamw"
    """`adamw-8bit` saves the device's memory. Offloaded moments take none of that, and keep 32 bits."""
    schedule: Literal["constant", "linear", "cosine"] = "cosine"
    warmup_ratio: Annotated[float, Field(ge=0, lt=1)] = 0.03
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    shuffle: bool = True
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @property
    def batch_size(self) -> int:
        return self.global_batch_size or USUAL_BATCH_SIZE

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def steps(self, rows: int) -> int:
        return self.max_steps or max(1, math.ceil(round((self.epochs or 1) * self.steps_per_epoch(rows), 6)))

    def rows_trained(self, rows: int) -> int:
        """Counts the rows of all steps. An epoch's last step may be short."""
        epochs, further = divmod(self.steps(rows), self.steps_per_epoch(rows))
        return epochs * rows + further * self.batch_size


def chosen_keys(chosen: Mapping[str, float]) -> str:
    return ", ".join(f"{key} {value:g}" for key, value in sorted(chosen.items()))


def chosen_in_words(chosen: Mapping[str, float]) -> list[str]:
    """Returns a line on the keys of `train` that were chosen for a run, or none."""
    return [f"chosen for the data and the model: {chosen_keys(chosen)}"] if chosen else []


class Checkpoint(Section):
    """The `checkpoint` block: how often a run saves its state, and how many checkpoints it keeps."""

    every_minutes: PositiveFloat | None = None
    """Ten, or longer if training would wait too much, unless one of the other intervals is set."""
    every_steps: Count | None = None
    every_epochs: Count | None = None
    keep: Count = 2
    """How many complete checkpoints to keep."""

    @model_validator(mode="after")
    def _one_interval(self) -> Self:
        if sum(bool(every) for every in (self.every_minutes, self.every_steps, self.every_epochs)) > 1:
            raise ValueError("set only one of every_minutes, every_steps and every_epochs")
        return self


class Execution(Section):
    """The keys of `compute` that the trainer reads. They change speed and memory, never the result."""

    sharding: ShardingName = "auto"
    offload: bool | None = None
    """Keep the optimizer's state, and under fsdp and zero3 the weights, in host memory.

    `false` keeps activations on the device too.
    """
    micro_batch_size: Count | None = None
    """Rows that one device takes at a time."""
    attention: Literal["auto", "eager", "sdpa", "flash"] = "auto"
    gradient_checkpointing: bool | None = None
    fast_path: bool = True
    """Off: padded rows, and the libraries' own layers."""


def typed_values(value: Any) -> Any:
    """An experiment's file gives all values as text, and a processor's settings have no schema to go by."""
    if isinstance(value, dict):
        return {key: typed_values(each) for key, each in value.items()}
    if isinstance(value, list):
        return [typed_values(each) for each in value]
    if isinstance(value, str) and re.fullmatch(r"true|false|(0|[1-9]\d{0,15})(\.\d+)?", value.lower()):
        return json.loads(value.lower())
    return value


class Images(Section):
    """The `images` block: how images are processed, and whether the vision tower is trained."""

    train_tower: bool = False
    """Train the vision tower and its projector too: with an adapter, or whole under `method: full`."""
    processor: Annotated[dict[str, JsonValue], AfterValidator(typed_values)] = {}  # noqa: RUF012 (pydantic copies it)
    """Settings of the model's processor, such as `size`, in place of its own. The result keeps them."""


EXPERTS = re.compile(r"\.experts\.\w+_proj$")  # one weight that holds a matrix for each expert
# The names that such weights had as separate layers, and that recipes still use.
UNFUSED = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def spellings(layer: str) -> list[str]:
    owner, _, own = layer.rpartition(".")
    return [layer, *(f"{owner}.{name}" for name in UNFUSED.get(own, ()) if EXPERTS.search(layer))]


def reaches(target: str, layer: str) -> bool:
    return any(f".{name}".endswith(f".{target}") for name in spellings(layer))
