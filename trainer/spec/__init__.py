"""Defines the typed settings of a run, without torch."""

from trainer.spec.data import Data
from trainer.spec.evaluation import Eval
from trainer.spec.recipe import Recipe, Settings
from trainer.spec.section import Section
from trainer.spec.training import Checkpoint, Execution, Lora, Train

__all__ = ["Checkpoint", "Data", "Eval", "Execution", "Lora", "Recipe", "Section", "Settings", "Train"]
