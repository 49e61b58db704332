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

from trainer.chat.parser import ResponseParser
from trainer.datasets.files import listing
from trainer.datasets.reader import RowReader
from trainer.datasets.rows import BrokenRow, DroppedRow, Row, counted
from trainer.datasets.schemas import Example
from trainer.datasets.split import hash_of, prompt_hash
from trainer.distributed import ranks
from trainer.errors import BadInput, Problem
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.generation import generate_answers
from trainer.inference.scoring.judge.client import JudgeClient, JudgeUnavailable
from trainer.inference.scoring.judge.prompts import Verdict
from trainer.inference.scoring.scores import ScoredAnswers, Scorer, judged_row
from trainer.local.finished import FinishedRun
from trainer.local.judge import checked_judge
from trainer.local.prompted import PromptedModel
from trainer.runs.comparison import ComparedAnswers, ModelComparison
from trainer.sizing.lengths import positions_of
from trainer.spec import Eval, Recipe
from trainer.spec.judge import JUDGE, KEY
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
        self.model = model = PromptedModel.of_run(run, run.moved_base)
        self.name, self.readings, self.tokenizer = model.name, readings, model.tokenizer
        origin, config = model.origin, model.origin.config.to_dict()
        self.lineage = RunRows(origin.source, config, origin.processors, self.tokenizer, scratch).inherited
        self.image_encoder: ImageEncoder | None = None
        self._positions, self._scratch = positions_of(config), scratch
        self._parser = ResponseParser(self.tokenizer)

    def examples(self) -> Iterator[tuple[Recipe, ReadExample]]:
        for recipe in self.readings:
            data = recipe.data
            if not self.model.form.data.system:  # An older run's is in its template.
                data = data.model_copy(update={"system": None})
            reader, (source,) = RowReader(data, recipe.task, "eval"), data.sources("eval")
            for file in listing(source.path, "eval", encoding=data.encoding_of(source)).files:
                yield from ((recipe, ReadExample(file.name, *each)) for each in reader.examples(file))
            if reader.problems:
                raise BadInput(*reader.problems)

    def questions(self, recipe: Recipe, read: ReadExample) -> list[Question]:
        if read.example.images and not self.image_encoder:
            processors, settings = self.model.origin.processors, self.model.settings.images.processor
            self.image_encoder = ImageEncoder.find(processors, self.tokenizer, settings, self._scratch)
            if not self.image_encoder:
                raise BadInput(Problem(f"has an image, and {self.name} takes none", "", *read[:2]))
        encoder = Encoder(
            self.tokenizer,
            recipe.task,
            train_on=recipe.data.train_on,
            options=self.model.options,
            image_encoder=self.image_encoder,
        )
        rules, example, record = RowRules(recipe, self._positions), read.example, read.record
        try:
            rules.encode(encoder, example, record, held_out=True)  # which refuses what can't be asked
            return questions_of(example, record, rules.for_questions(encoder, example), self._parser)
        except (BrokenRow, DroppedRow) as error:
            raise BadInput(Problem(f"{self.name} can't be asked this row: {error}", "", *read[:2])) from None

    def answer(self, scorer: Scorer, budget: TokenBudget) -> ScoredAnswers:
        ranks.say(f"{self.name} answers {counted(len(scorer.questions), 'question')}")
        answerer = self.model.load()
        answerer.image_encoder = self.image_encoder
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
            Scorer([score for score in settings.all_scores if score != JUDGE], questions, side.tokenizer)
            for side, questions in zip(sides, (asked_old, asked_new), strict=True)
        ]
        recipe = sides[1].readings[0].model_copy(update={"eval": settings})
        budget = TokenBudget.of(recipe, [*asked_old, *asked_new])
        judge = checked_judge(settings, new[0].folder, f"{counted(len(places), 'pair')} of answers")
        before, after = (
            side.answer(scorer, budget) if sample else scorer.score([])
            for side, scorer in zip(sides, scorers, strict=True)
        )
    names = [name for name in scorers[1].figures if name in before.values]
    verdicts = _preferences(judge, asked_new, before, after) if judge else [None] * len(places)
    if judge:
        before.values[JUDGE] = [1 - each.value if each else None for each in verdicts]
        after.values[JUDGE] = [each.value if each else None for each in verdicts]
        names.insert(settings.all_scores.index(JUDGE), JUDGE)
    answers = []
    for index, (place, question) in enumerate(zip(places, asked_new, strict=True)):
        scores = {}
        for name in names:
            first, last = before.values[name][index], after.values[name][index]
            if first is not None and last is not None:
                scores[name] = first, last
        texts = question.prompt_text, str(question.reference or ""), before.answers[index].text
        reason = verdict.reason if (verdict := verdicts[index]) else ""
        answers.append(
            ComparedAnswers(place, question.prompt_hash, *texts, after.answers[index].text, scores, reason)
        )
    cut_off = sum(each.cut_off for each in before.answers), sum(each.cut_off for each in after.answers)
    unchecked = [side.name for side in sides if not side.lineage.complete]
    judged = JUDGE if judge else None
    return ModelComparison(old[0].name, new[0].name, names, answers, seen, unseen, cut_off, unchecked, judged)


def _preferences(
    judge: JudgeClient, questions: list[Question], old: ScoredAnswers, new: ScoredAnswers
) -> list[Verdict | None]:
    texts = ([answer.text for answer in side.answers] for side in (old, new))
    try:
        return judge.prefer(list(map(judged_row, questions)), *texts)
    except JudgeUnavailable as error:
        raise BadInput(Problem(f"{error}; compare again, which keeps its verdicts so far", KEY)) from None


def _sample(old: Contender, new: Contender, most: int) -> tuple[list[_SampledRow], int, int]:
    """Returns rows that neither run has seen, chosen by a hash, and the numbers of seen and unseen rows."""
    known = np.unique(
        np.concatenate([old.lineage.trained, old.lineage.chose, new.lineage.trained, new.lineage.chose])
    )
    heap, copies = list[_SampledRow](), Counter[int]()
    seen = unseen = 0
    for first, last in zip_longest(old.examples(), new.examples()):
        if not (first and last and first[1][:2] == last[1][:2]):
            message = f"{old.name} and {new.name} read other rows from it; give one row a record"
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
            message = f"{old.name} and {new.name} are asked for other turns of this row"
            raise BadInput(Problem(message, "", *read[:2]))
        shared: dict[str, Any] = {"row": number, "prompt_hash": prompt_hash(read.example)}
        for first, last in zip(firsts, lasts, strict=True):
            places.append(f"{read.file}:{read.line}" if read.line else read.file)
            asked_old.append(replace(first, **shared, reference=last.reference, columns=last.columns))
            asked_new.append(replace(last, **shared))
    return places, asked_old, asked_new
