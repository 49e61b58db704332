"""Checks that an experiment can use those that it names as `run://NAME`."""

from collections.abc import Iterator, Sequence

from stacks.config.experiment import Experiment
from stacks.config.run import Parent, Run, ranking_keys
from trainer.datasets.rows import column_name
from trainer.errors import Problem
from trainer.runs.ranking import LOSS, REWARD
from trainer.spec.data import PromptTemplate


def problems(run: Run) -> Iterator[Problem]:
    """Yields the problems that a run has with its parents in any environment."""
    for key, parent in run.model_parents:
        if message := _why_unfit(run, parent) if key == "model" else _why_no_reward(parent):
            yield Problem(message, key)
    for location, parent in run.data_parents.items():
        if message := _why_no_data(parent) or _why_unlike_prompts(run, location, parent):
            yield Problem(message, run.experiment.generated_data[location])
    for key, parent in run.parents:
        for name in run.experiment.environments:
            if name not in parent.runs[0].experiment.environments:
                fix = f"add {name} to its `environments`"
                yield Problem(f"its parent {parent.name} isn't deployed in {name}; {fix}", key)


def _why_unfit(run: Run, parent: Parent) -> str | None:
    if any(each.experiment.generates for each in parent.runs):
        return f"{parent.name} writes answers, and no model; name it under `data.train`"
    if any(each.experiment.compute.runtime == "torchtune" for each in parent.runs):
        return f"{parent.name} runs on torchtune, which writes no model/; use runtime: torch"
    if len(parent.runs) > 1 and (why := _why_unranked(parent)):
        return f"the sweep {parent.name} {why}, or name one run as run://{parent.name}/HASH"
    writes = not (run.experiment.script or run.experiment.task_spec.is_reward_model)
    if writes and any(each.experiment.task_spec.is_reward_model for each in parent.runs):
        return f"{parent.name} trains a reward model, which writes no text; name it under `rewards`"
    return None


def _why_no_reward(parent: Parent) -> str | None:
    if not all(run.experiment.task_spec.is_reward_model for run in parent.runs):
        return f"{parent.name} trains no reward model; name an experiment with task: reward"
    if len(parent.runs) > 1:
        return f"{parent.name} is a sweep; name one of its runs as run://{parent.name}/HASH"
    return None


def _why_no_data(parent: Parent) -> str | None:
    if not all(run.experiment.generates for run in parent.runs):
        return f"{parent.name} writes no answers; name an experiment with task: generate"
    if len(parent.runs) > 1:
        return f"{parent.name} is a sweep; name one of its runs as run://{parent.name}/HASH"
    return None


def _why_unlike_prompts(run: Run, location: str, parent: Parent) -> str | None:
    """If a teacher's prompts are made of columns, its rows hold those columns, and else whole prompts."""
    own, theirs = run.experiment.data, parent.runs[0].experiment.data
    if not (own and theirs and run.experiment.uses_trainer):
        return None
    offered = _columns_in(theirs.prompt)
    entries = (source for key in ("train", "eval") for source in own.sources(key) if source.path == location)
    for wanted in (_columns_in(own.prompt_of(source)) for source in entries):
        if offered and not (wanted and wanted <= offered):
            places = ", ".join(f"{{{name}}}" for name in sorted(offered))
            return f"the rows of {parent.name} have only {places}; set a data.prompt that is made of those"
        if wanted and not offered:
            return (
                f"the rows of {parent.name} have whole prompts; move data.prompt to the entries that need it"
            )
    return None


def _columns_in(prompt: str | None) -> set[str]:
    return set(map(column_name, PromptTemplate.parse(prompt).columns)) if prompt else set()


def _why_unranked(parent: Parent) -> str | None:
    experiments = [run.experiment for run in parent.runs]
    if not all(each.uses_trainer for each in experiments):
        return "runs a script, whose results can't be ranked; use our trainer"
    if not all(each.data and (each.data.eval or each.data.eval_fraction) for each in experiments):
        return "has no held-out rows to find its best run by; set its data.eval or data.eval_fraction"
    if any(ranking_keys(run) != ranking_keys(parent.runs[0]) for run in parent.runs):
        return "has runs that are ranked in different ways; give them the same task and scores"
    return why_unlike(parent.runs)


def why_unlike(runs: Sequence[Run]) -> str | None:
    """Says so if the files of a sweep's runs show that they are judged on different rows."""
    each = [keys for run in runs if (keys := _held_out_keys(run.experiment))]
    for key in each[0] if each else ():
        if any(other[key] != each[0][key] for other in each):
            return (
                f"has runs whose held-out rows differ by {key}, so it can't be ranked; "
                "give them one data.eval, with the same columns"
            )
    return None


def _held_out_keys(experiment: Experiment) -> dict[str, object]:
    data = experiment.data
    if not (data and (data.eval or data.eval_fraction)):
        return {}
    sources, by_loss = data.sources("eval" if data.eval else "train"), experiment.ranking_criterion == LOSS
    columns, prompts = [data.columns_of(each) for each in sources], [data.prompt_of(each) for each in sources]
    return {
        "data.eval_fraction": data.eval_fraction,
        "their files": [(each.path, each.max_rows) for each in sources],
        "data.max_rows": data.eval_fraction and data.max_rows,
        "the prompt's columns": [
            sorted(map(str.lower, PromptTemplate.parse(prompt).columns))
            if prompt
            else [str(each.prompt).lower()]
            for prompt, each in zip(prompts, columns, strict=True)
        ],
        "their answers": by_loss and ([each.completion for each in columns], data.train_on),
        "eval.max_rows": experiment.ranking_criterion not in (LOSS, REWARD) and experiment.eval.max_rows,
    }
