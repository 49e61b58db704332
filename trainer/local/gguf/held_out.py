"""Answers a run's scored rows with its GGUF file, and sets the file's scores beside the run's own."""

import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import fmean
from typing import Any

from trainer.datasets.rows import counted
from trainer.errors import BadInput
from trainer.inference.scoring.budget import TokenBudget
from trainer.inference.scoring.built_in import SCORES
from trainer.inference.scoring.generation import PROGRESS_SECONDS
from trainer.inference.scoring.judge.client import JudgeClient
from trainer.inference.scoring.scores import ScoredAnswers, Scorer
from trainer.local.gguf.check import text_of
from trainer.local.gguf.prompts import Prompt
from trainer.local.gguf.server import LlamaServer, Rejected
from trainer.local.judge import checked_judge
from trainer.local.stored_questions import StoredQuestions, is_reported
from trainer.runs.changes import Line, values_of
from trainer.spec import Recipe
from trainer.spec.evaluation import score_name
from trainer.spec.judge import JUDGE
from trainer.tokenize.questions import Question


class HeldOutRows(StoredQuestions):
    """The rows that a run was scored on, for its GGUF file to answer."""

    @cached_property
    def room(self) -> int:
        """The tokens that an answer may take: no fewer than scoring gave."""
        if not isinstance(self.run.settings, Recipe):
            return 0
        return max(
            TokenBudget.of(self.run.settings, self.questions).tokens, self.run.result.get("max_new_tokens", 0)
        )

    def compare(
        self, server: LlamaServer, tokenizer: Any, prompts: Sequence[Prompt], most: int | None
    ) -> list[str]:
        """Returns the lines to show. `prompts` are those of the questions, and `most` limits the rows."""
        scored = self.scored(most)
        if not scored:
            if self.run.result.get("scores") and most != 0:
                return ["The run stored none of the rows that it was scored on, so the file has no score."]
            return []
        questions, lines = [self.questions[index] for index in scored], list(scored.values())
        scorer, unscored = self._scorer(questions, tokenizer)
        rows = len({question.row for question in questions})
        print(f"Answering {counted(rows, 'scored row')} with the file")
        completions, lengths, shown = [], [], time.monotonic()
        for index in scored:
            try:
                reply = server.complete(
                    self._prompt(server, self.questions[index], prompts[index]), self.room
                )
            except Rejected as error:
                return [f"The file has no score, since llama-server refused {prompts[index].name}: {error}"]
            lengths.append((reply["tokens_evaluated"], len(self.questions[index].prompt_ids)))
            tokens, stopped = reply["tokens"], reply["stop_type"] == "eos"
            completions.append([*tokens[:-1], scorer.parser.stop_ids[0]] if stopped else tokens)
            if time.monotonic() - shown > PROGRESS_SECONDS:
                print(f"answered {len(completions):,} of {len(scored):,}")
                shown = time.monotonic()
        return [*_side_by_side(scorer.score(completions), questions, lines), *unscored, *_of_images(lengths)]

    def _prompt(self, server: LlamaServer, question: Question, prompt: Prompt) -> Any:
        """The chat endpoint is known to make these tokens, but gives back none of an answer's."""
        if not question.images:
            return question.prompt_ids
        return {
            "prompt_string": text_of(server, prompt),
            "multimodal_data": list(map(self.image, question.images)),
        }

    def _scorer(self, questions: list[Question], tokenizer: Any) -> tuple[Scorer, list[str]]:
        """Also returns why it lacks any of the run's scores, such as one whose file isn't on this machine."""
        stated = {score_name(score): score for score in self.run.settings.eval.all_scores}
        usable, unscored, judge = [], [], None
        for name in dict.fromkeys(figure.partition(".")[0] for figure in self.run.result.get("scores", ())):
            try:
                if name == JUDGE and "judged_by" in self.run.result:
                    judge = self._judge(len(questions))
                elif name not in stated and name not in SCORES:
                    raise BadInput("the run doesn't record its function's file")
                Scorer([stated.get(name, name)], questions, tokenizer, judge)
                usable.append(stated.get(name, name))
            except BadInput as error:
                unscored.append(f"{name}: the file has no score: {error}")
        scorer = Scorer(usable, questions, tokenizer, judge)
        scorer.outlasts_judge = True
        return scorer, unscored

    def _judge(self, answers: int) -> JudgeClient | None:
        settings = self.run.settings.eval
        if not settings.judge or settings.judge.identity != self.run.result["judged_by"]:
            raise BadInput("the run doesn't record the judge that `tunestack score` asked")
        asking = settings.model_copy(update={"scores": (JUDGE,)})
        return checked_judge(asking, self.run.folder, counted(answers, "answer"))


def _of_images(lengths: list[tuple[int, int]]) -> Iterator[str]:
    """`lengths` has each prompt's tokens in llama.cpp and in training, which only images can set apart."""
    if differing := [pair for pair in lengths if pair[0] != pair[1]]:
        served, trained = max(differing, key=lambda pair: abs(pair[0] - pair[1]))
        yield (
            "llama.cpp sizes and frames images by its own code, which changes "
            f"{counted(len(differing), 'prompt')}: at most to {served:,} tokens, from {trained:,}"
        )


def _side_by_side(file: ScoredAnswers, questions: list[Question], lines: list[Line]) -> Iterator[str]:
    rows = counted(len({question.row for question in questions}), "row")
    rows += "" if is_reported(questions[0]) else ", which aren't held out"
    for name, values in file.values.items():
        pairs = [(value, values_of(line, name)[1]) for value, line in zip(values, lines, strict=True)]
        if both := [pair for pair in pairs if None not in pair]:
            own, runs = (fmean(side) for side in zip(*both, strict=True))
            yield f"{name}: {own:.4f} for the file, {runs:.4f} for the run, on {rows}"
    if unreadable := file.unreadable(range(len(lines))):
        yield f"{JUDGE}: {unreadable:,} of the file's verdicts can't be read, and are left out"
    yield from (f"{name}: the file has no score: {error}" for name, error in file.errors.items())
    same = sum(answer.text == line.get("after") for answer, line in zip(file.answers, lines, strict=True))
    yield f"{same:,} of the file's {counted(len(lines), 'answer')} are the run's own, word for word"
    if cut_off := sum(answer.cut_off for answer in file.answers):
        yield f"{cut_off:,} of them ran out of room"
