"""Reads the questions that a finished run has stored, each with what the run answered."""

import base64
import io
import json
import zipfile
from collections import defaultdict, deque
from typing import Any

from trainer.datasets.images import RowImage
from trainer.local.finished import FinishedRun
from trainer.runs.changes import Line
from trainer.runs.folder import MARKER, PREDICTIONS_JSONL, QUESTIONS, ROWS, parse_json
from trainer.runs.schema import number
from trainer.tokenize.dataset import IMAGES
from trainer.tokenize.questions import Question


class StoredQuestions:
    """The questions that a finished run has stored, and what it answered."""

    def __init__(self, run: FinishedRun) -> None:
        self.run, self.folder = run, run.folder.path / ROWS
        self.questions: list[Question] = []
        if (self.folder / MARKER).is_file():
            self.questions = [Question(**each) for each in json.loads((self.folder / QUESTIONS).read_bytes())]

    def image(self, name: str) -> str:
        """Returns a question's image as training saw it, upright and on white, for a request."""
        content, png = zipfile.Path(self.folder / IMAGES, name).read_bytes(), io.BytesIO()
        RowImage(name, content).decode().save(png, "PNG", compress_level=1)
        return base64.b64encode(png.getvalue()).decode()

    def scored(self, most: int | None) -> dict[int, Line]:
        """Returns the run's prediction for the questions of up to `most` rows, by the question's index."""
        file = self.run.folder.path / PREDICTIONS_JSONL
        lines = map(parse_json, file.read_bytes().splitlines() if file.is_file() else ())
        return self.answered(list(filter(None, lines)), most)

    def answered(self, predictions: list[Any], most: int | None) -> dict[int, Line]:
        lines = defaultdict[Any, deque[Line]](deque)
        for line in predictions:
            lines[number(line.get("row")), str(line.get("prompt")), str(line.get("reference"))].append(line)
        found = {}
        for index, question in sorted(enumerate(self.questions), key=lambda pair: pair[1].row):
            texts = question.prompt_text, str(question.reference or "")
            if same := lines[question.row + 1, *texts] or lines[None, *texts]:
                found[index] = same.popleft()
        # The questions are stored in random order, so the first of them are a fair sample.
        indices = [index for index in sorted(found) if is_reported(self.questions[index])] or sorted(found)
        rows = set(list(dict.fromkeys(self.questions[index].row for index in indices))[:most])
        return {index: found[index] for index in indices if self.questions[index].row in rows}


def is_reported(question: Question) -> bool:
    return not (question.trained or question.chooses)
