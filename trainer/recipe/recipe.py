"""Everything that the trainer is told about a run."""

from collections.abc import Iterator
from typing import Any, Literal

from trainer.errors import Problem
from trainer.recipe.data import Data
from trainer.recipe.section import Section
from trainer.recipe.training import Checkpoint, Eval, Execution, Lora, Train


class Settings(Section):
    """What a recipe and an experiment have in common."""

    task: Literal["sft"] = "sft"
    method: Literal["lora", "full"] = "lora"
    trust_remote_code: bool = False
    """Run the Python code that comes with the model. Only for models whose authors you trust."""
    lora: Lora = Lora()
    train: Train = Train()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    compute: Execution = Execution()

    @property
    def default_learning_rate(self) -> float:
        return 2e-5 if self.method == "full" else 2e-4

    @property
    def learning_rate(self) -> float:
        return self.train.learning_rate or self.default_learning_rate


class Recipe(Settings):
    model: str
    data: Data

    def locations(self) -> Iterator[tuple[str, str]]:
        """Each key that names a file, a folder or a model, with the location as the user wrote it."""
        yield "model", self.model
        yield from ((f"data.{key}", location) for key, location in self.data.locations())

    def result_keys(self) -> dict[str, Any]:
        """The keys that decide the result, less those at their default: a run's id is made from these."""
        keys = self.model_dump(mode="json", exclude_defaults=True, exclude={"checkpoint", "compute", "eval"})
        train = keys.get("train", {})
        if self.learning_rate == self.default_learning_rate:
            train.pop("learning_rate", None)
        if self.train.max_steps:
            train.pop("epochs", None)
        return {key: value for key, value in keys.items() if value != {}}

    def problems(self) -> Iterator[Problem]:
        """Keys that are valid alone, but not together."""
        if self.method == "full" and self.lora != Lora():
            yield Problem("has no effect with method: full; remove one of them", "lora")
        if self.eval.every_steps and not (self.data.eval or self.data.eval_fraction):
            yield Problem("there is nothing to evaluate; set data.eval or data.eval_fraction", "eval")
        if self.compute.offload and self.compute.sharding == "ddp":
            yield Problem("needs sharding zero2, zero3 or auto", "compute.offload")
