"""Gives a task the frozen model that its loss compares with."""

from typing import Any

from trainer.model.loading import load_whole
from trainer.model.origin import Origin
from trainer.model.plan import ExecutionPlan
from trainer.spec import Recipe
from trainer.tasks.base import Task


class WithReference(Task):
    @classmethod
    def further_arguments(cls, recipe: Recipe, plan: ExecutionPlan, origin: Origin) -> dict[str, Any]:
        if recipe.method != "full":
            return {}  # the reference is the same model, with the adapter as it was
        return {"ref_model": load_whole(recipe, plan, origin).requires_grad_(False)}
