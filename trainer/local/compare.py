"""Has two finished runs answer the same rows, each asked in its own way, and scores both by the new one's."""

import heapq
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from trainer.card.saved import Prompting
from trainer.datasets.files import listing
from trainer.datasets.reader import RowReader
from trainer.datasets.rows import BrokenRow, DroppedRow, Row, counted
from trainer.datasets.schemas import Example
from trainer.datasets.split import hash_of, prompt_hash
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.inference.answering import Answerer, AnsweringPlan
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.generation import generate_answers
from trainer.inference.scoring.scores import ScoredAnswers, Scorer
from trainer.local.finished import FinishedRun
from trainer.model.origin import find_origin
from trainer.model.trained import load_to_generate, saved_tokenizer, set_up_generation
from trainer.runs.comparison import ComparedAnswers, ModelComparison
from trainer.runs.folder import ROWS
from trainer.sizing.lengths import positions_of
from trainer.spec import Eval, Recipe
from trainer.tokenize.encoding import Encoder
from trainer.tokenize.image_encoder import ImageEncoder
from trainer.tokenize.questions import Question, questions_of
from trainer.tokenize.rules import RowRules
from trainer.tokenize.selection import among
from trainer.train.rows import RunRows


class ReadExample(NamedTuple):
    """An example as one run reads it, with its place."""

    file: str
    line: int
    record: Row
    example: Example


class Contender:
    """One of the two runs, with its own way to read and to ask the rows."""

    def __init__(self, run: FinishedRun, readings: Sequence[Recipe], scratch: Path) -> None:
        """Each of `readings` names one file in `data.eval`, and says how this run reads it."""
        self.run, self.readings, remote = run, readings, run.settings.trust_remote_code
        self.origin = find_origin(str(run.folder.model.absolute()), remote)
        if self.origin.adapter:
            base = self.origin.base
            run.require_base(f"{base.path}@{base.revision}" if base.revision else base.path)
        self.tokenizer, config = saved_tokenizer(self.origin, remote), self.origin.config.to_dict()
        self.positions = positions_of(config)
        rows = RunRows(self.origin.source, config, self.origin.processors, self.tokenizer, scratch)
        self.lineage = rows.inherited
        self.known = np.union1d(self.lineage.trained, self.lineage.chose)
        self.image_encoder: ImageEncoder | None = None
        self._scratch, self._parser = scratch, Scorer((), [], self.tokenizer).parser

    def examples(self) -> Iterator[tuple[Recipe, ReadExample]]:
        for recipe in self.readings:
            reader, (source,) = RowReader(recipe.data, recipe.task, "eval"), recipe.data.sources("eval")
            for file in listing(source.path, "eval", encoding=recipe.data.encoding_of(source)).files:
                yield from ((recipe, ReadExample(file.name, *each)) for each in reader.examples(file))
            if reader.problems:
                raise BadInput(*reader.problems)

    def questions(self, recipe: Recipe, read: ReadExample) -> list[Question]:
        if read.example.images and not self.image_encoder:
            self.image_encoder = ImageEncoder.find(self.origin.processors, self.tokenizer, {}, self._scratch)
            if not self.image_encoder:
                raise BadInput(Problem(f"has an image, and {self.run.name} takes none", "", *read[:2]))
        options = dict(Prompting.of(self.run.settings, self.run.folder.path / ROWS).template_arguments)
        encoder = Encoder(
            self.tokenizer,
            recipe.task,
            train_on=recipe.data.train_on,
            options=options,
            image_encoder=self.image_encoder,
        )
        rules = RowRules(recipe, self.positions)
        try:
            rules.encode(
                encoder, read.example, read.record, held_out=True
            )  # which refuses what can't be asked
            return questions_of(
                read.example, read.record, rules.for_questions(encoder, read.example), self._parser
            )
        except (BrokenRow, DroppedRow) as error:
            raise BadInput(
                Problem(f"{self.run.name} can't be asked this row: {error}", "", *read[:2])
            ) from None

    def answer(self, scorer: Scorer, budget: TokenBudget) -> ScoredAnswers:
        ranks.say(f"{self.run.name} answers {counted(len(scorer.questions), 'question')}")
        settings = self.run.settings
        model = load_to_generate(self.origin, settings, self.run.description.precision).requires_grad_(False)
        set_up_generation(model, self.tokenizer)
        answerer = Answerer(
            model, self.tokenizer, AnsweringPlan.of_loaded(model, settings), self.image_encoder
        )
        scored = scorer.score(generate_answers(answerer, scorer.parser, scorer.questions, budget))
        scored.require_complete()
        return scored


@dataclass(frozen=True, order=True)
class _SampledRow:
    """A row that neither run has seen, as each reads it. The highest priorities are asked."""

    priority: int
    position: int
    old: tuple[Recipe, ReadExample]
    new: tuple[Recipe, ReadExample]


def compare(
    old: tuple[FinishedRun, Sequence[Recipe]], new: tuple[FinishedRun, Sequence[Recipe]], settings: Eval
) -> ModelComparison:
    """Takes each run with its readings of the same files. All that can be refused is, before weights load."""
    with tempfile.TemporaryDirectory() as scratch:
        sides = Contender(*old, Path(scratch, "old")), Contender(*new, Path(scratch, "new"))
        sample, seen, unseen = _sample(*sides, settings.max_rows)
        places, asked_old, asked_new = _questions(*sides, sample)
        scorers = [
            Scorer(settings.all_scores, questions, side.tokenizer)
            for side, questions in zip(sides, (asked_old, asked_new), strict=True)
        ]
        recipe = sides[1].readings[0].model_copy(update={"eval": settings})
        budget = TokenBudget.of(recipe, [*asked_old, *asked_new])
        before, after = (
            side.answer(scorer, budget) if sample else scorer.score([])
            for side, scorer in zip(sides, scorers, strict=True)
        )
    names = [name for name in scorers[1].figures if name in before.values]
    answers = []
    for index, (place, question) in enumerate(zip(places, asked_new, strict=True)):
        scores = {}
        for name in names:
            first, last = before.values[name][index], after.values[name][index]
            if first is not None and last is not None:
                scores[name] = first, last
        texts = question.prompt_text, str(question.reference or ""), before.answers[index].text
        answers.append(
            ComparedAnswers(place, question.prompt_hash, *texts, after.answers[index].text, scores)
        )
    cut_off = sum(each.cut_off for each in before.answers), sum(each.cut_off for each in after.answers)
    unchecked = [side.run.name for side in sides if not side.lineage.complete]
    return ModelComparison(old[0].name, new[0].name, names, answers, seen, unseen, cut_off, unchecked)


def _sample(old: Contender, new: Contender, most: int) -> tuple[list[_SampledRow], int, int]:
    """Returns rows that neither run has seen, chosen by a hash, and the numbers of seen and unseen rows."""
    known, heap, copies = np.union1d(old.known, new.known), list[_SampledRow](), Counter[int]()
    seen = unseen = 0
    for first, last in zip_longest(old.examples(), new.examples()):
        if not (first and last and first[1][:2] == last[1][:2]):
            message = f"{old.run.name} and {new.run.name} read other rows from it; give one row a record"
            raise BadInput(Problem(message, "", *(last or first)[1][:2]))
        examples = first[1].example, last[1].example
        if not examples[1].good:
            continue
        hashes = [prompt_hash(example, as_written) for example in examples for as_written in (True, False)]
        if among(np.array(hashes, np.uint64), known).any():
            seen += 1
            continue
        unseen, prompt = unseen + 1, hashes[-1]
        copies[prompt] += 1
        row = _SampledRow(hash_of(prompt.to_bytes(8), copies[prompt].to_bytes(8)), unseen, first, last)
        (heapq.heappush if len(heap) < most else heapq.heappushpop)(heap, row)
    return sorted(heap, key=lambda row: row.position), seen, unseen


def _questions(
    old: Contender, new: Contender, sample: list[_SampledRow]
) -> tuple[list[str], list[Question], list[Question]]:
    """Returns each question's place, and how each run is asked it. Both are held to the new run's answer."""
    places, asked_old, asked_new = [], [], []
    for number, row in enumerate(sample):
        read, firsts, lasts = row.new[1], old.questions(*row.old), new.questions(*row.new)
        if len(firsts) != len(lasts):
            message = f"{old.run.name} and {new.run.name} are asked for other turns of this row"
            raise BadInput(Problem(message, "", *read[:2]))
        shared: dict[str, Any] = {"row": number, "prompt_hash": prompt_hash(read.example)}
        for first, last in zip(firsts, lasts, strict=True):
            places.append(f"{read.file}:{read.line}" if read.line else read.file)
            asked_old.append(replace(first, **shared, reference=last.reference, columns=last.columns))
            asked_new.append(replace(last, **shared))
    return places, asked_old, asked_new
