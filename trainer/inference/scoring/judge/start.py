"""Connects a run's ranks to its judge, before the weights are loaded."""

from trainer.distributed import ranks
from trainer.inference.scoring.judge.client import JudgeClient
from trainer.runs.folder import RunFolder
from trainer.runs.ranking import block
from trainer.spec import Recipe
from trainer.spec.judge import JUDGE


def checked_judge(recipe: Recipe, folder: RunFolder) -> JudgeClient | None:
    """Returns the run's judge, if it has one, once that has answered. Every rank must call this."""
    if not (spec := recipe.eval.judge):
        return None
    judge = JudgeClient(spec, folder.path / JUDGE)
    ranks.say(f"prompts, references and answers go to the judge, {spec.in_words}")

    def check() -> None:
        earlier = block(block(folder.description().recipe, "eval"), JUDGE)
        judge.check(has_answered=earlier.get("url") == spec.url)

    ranks.on_first(check)
    return judge
