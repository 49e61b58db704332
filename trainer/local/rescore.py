"""Scores a finished run on this machine, by loading the model that it began with and the one it saved."""

import tempfile
from dataclasses import replace
from pathlib import Path

from trainer.card.card import with_results
from trainer.chat.tokenizer import load_tokenizer
from trainer.datasets.rows import counted
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.generation import generate_answers
from trainer.inference.scoring.scores import Comparison, ScoredAnswers, Scorer
from trainer.local.finished import FinishedRun
from trainer.local.judge import checked_judge
from trainer.model.origin import StartingModel, find_origin
from trainer.model.trained import load_to_generate, set_up_generation
from trainer.model.weights import require_same_weights
from trainer.runs.folder import MARKER, RESULT_JSON, ROWS, RunFolder, read_json
from trainer.spec import Recipe
from trainer.tokenize import TokenizedDataset
from trainer.train.choices import RunChoices
from trainer.train.prompting import FewShotBaseline, PromptedAnswers
from trainer.train.result import Result, summary_lines, with_scores
from trainer.train.rows import RunRows


def rescore(folder: RunFolder, recipe: Recipe, name: str, own_rows: bool) -> list[str]:
    """Writes the predictions to the file `name`, and returns the lines to show."""
    comparison, rows, prompted = _compare(folder, recipe, own_rows)
    folder.write_lines(name, comparison.predictions())
    shown: Result = {}
    if own_rows:
        result = with_scores(read_json(folder.path / RESULT_JSON) or {}, comparison, rows, prompted)
        folder.write(RESULT_JSON, result)
        for file, card in FinishedRun(folder).cards().items():
            with_results(card, result).save(file)
        shown = {key: result[key] for key in ("benchmarks", "benchmark_errors") if key in result}
    lines = summary_lines(with_scores(shown, comparison, rows, prompted))
    return [*lines, f"the predictions are in {folder.path / name}"]


def _compare(
    folder: RunFolder, recipe: Recipe, own_rows: bool
) -> tuple[Comparison, TokenizedDataset, PromptedAnswers | None]:
    """`recipe` names the scores and the held-out rows. `own_rows` says that these are the run's own."""
    described, remote = folder.description(), recipe.trust_remote_code
    first = find_origin(recipe.model, remote, described.model_revision)
    require_same_weights(described, "model", first.source)
    base = f"{first.base.path}@{first.base.revision}" if first.base.revision else first.base.path
    trained = find_origin(str(folder.model.absolute()), remote, base=base)
    first = replace(first, quantises_experts=trained.quantises_experts)
    with tempfile.TemporaryDirectory() as cache:
        tokenizer = load_tokenizer(recipe, first.source)
        rows = RunRows(first.source, first.config.to_dict(), first.processors, tokenizer, Path(cache))
        data = _own_rows(rows, folder, recipe) if own_rows else rows.held_out_only(recipe, folder.path)
        judge = checked_judge(recipe.eval, folder, counted(2 * len(data.questions), "answer"))
        scorer = Scorer(recipe.eval.all_scores, data.questions, tokenizer, judge)
        scorer.outlasts_judge = True
        asked = len({question.row for question in data.questions})

        baseline = FewShotBaseline.of(scorer, data)

        def scored(origin: StartingModel, when: str) -> tuple[ScoredAnswers, PromptedAnswers | None]:
            ranks.say(f"answering {asked:,} of {data.held_out.rows:,} rows {when} training")
            model = load_to_generate(origin, recipe, described.precision).requires_grad_(False)
            set_up_generation(model, tokenizer)
            room = TokenBudget.of(recipe, data.questions)
            answerer = Answerer(model, tokenizer, AnsweringPlan.of_loaded(model, recipe), data.image_encoder)
            found = scorer.score(generate_answers(answerer, scorer.parser, data.questions, room))
            found.require_complete()
            if not baseline or origin is trained:
                return found, None
            ranks.say(f"answering them {baseline.in_words}")
            answers = generate_answers(answerer, scorer.parser, baseline.scorer.questions, room)
            return found, baseline.score(answers)

        (before, prompted), (after, _) = scored(first, "before"), scored(trained, "after")
        return Comparison(scorer, before, after), data, prompted


def _own_rows(rows: RunRows, folder: RunFolder, recipe: Recipe) -> TokenizedDataset:
    """Reads the data only if the run stored no rows, or fewer questions than are asked for now."""
    if (folder.path / ROWS / MARKER).is_file() and (stored := rows.open(folder.path / ROWS, recipe)):
        return stored
    data, same = rows.prepare(recipe, RunChoices.from_json(folder.description()))
    if not same:
        raise BadInput(Problem("has changed since the run; restore it, or name rows with --data", "data"))
    return data
