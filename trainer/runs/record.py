"""Reads a run folder, wherever it is, into typed values, and finds the files in it that are damaged.

Any file may be missing, cut off, or written by a script.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from trainer.errors import BadInput, Problem
from trainer.runs import answers, billed_time, folder, schema
from trainer.runs.causes import curve_of
from trainer.runs.changes import stored_test, unit_of, values_of
from trainer.runs.ending import Ending
from trainer.runs.folder import METRICS_JSONL, PREDICTIONS_JSONL, RESULT_JSON, RUN_JSON, parse_json
from trainer.runs.noise import PairedTest
from trainer.runs.ranking import LOSS, REWARD, block, caveats, metric_of, value_of
from trainer.runs.schema import number, numbers
from trainer.runs.verdict import Verdict, with_verdict

RECENT_BYTES = 2**15
LATEST_TIME = 2**37  # in Unix seconds; a date can't be much later
WHEN = "before", "after"
Figure = dict[str, float | None]  # `before` and `after` training


class RunFiles(Protocol):
    """The files of one run folder: on this machine, in a bucket or on a claim. Its `str` says where."""

    def sizes(self, folder: str = "") -> dict[str, int]:
        """Returns the size in bytes of each file under `folder`, by its path in the run folder."""

    def read(self, name: str, last: int | None = None) -> bytes:
        """Returns all of a file, or its `last` bytes; nothing if there is no such file."""

    def age(self, name: str) -> float | None:
        """Returns the seconds since a file was last written, or None if there is no such file."""


@dataclass(frozen=True)
class LocalFiles:
    """The files of a run folder on a disk, or on a mount."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def sizes(self, folder: str = "") -> dict[str, int]:
        files = filter(Path.is_file, (self.path / folder).rglob("*"))
        return {file.relative_to(self.path).as_posix(): file.stat().st_size for file in files}

    def read(self, name: str, last: int | None = None) -> bytes:
        def once() -> bytes:
            with suppress(FileNotFoundError), (self.path / name).open("rb") as file:
                file.seek(max(0, os.fstat(file.fileno()).st_size - last) if last else 0)
                return file.read()
            return b""

        return folder.reopening(once)

    def age(self, name: str) -> float | None:
        with suppress(FileNotFoundError):
            return time.time() - (self.path / name).stat().st_mtime
        return None


class TrainingResult(dict[str, Any]):
    """The content of result.json: a finished run's totals, held-out figures and verdict."""

    @property
    def score_names(self) -> list[str]:
        return list(block(self, "scores"))

    @property
    def held_out(self) -> dict[str, Any]:
        """The counts and the fingerprints of the held-out rows."""
        return block(self, "held_out")

    @property
    def answers(self) -> dict[str, float]:
        """Of `task: generate`: how many answers were kept for training, and how many not for each reason."""
        return numbers(block(self, "answers"))

    @property
    def stopped_early(self) -> bool:
        return bool(self.get("stopped_early"))

    @property
    def best_step(self) -> int | None:
        """The step that `eval.best` kept."""
        step = number(block(self, "best").get("step"))
        return None if step is None else int(step)

    @property
    def score_tests(self) -> dict[str, PairedTest]:
        """The paired test of each score, between before and after training."""
        tests = block(self, "score_tests")
        return {name: test for name in tests if (test := stored_test(block(tests, name)))}

    @property
    def note(self) -> str:
        """Says how the run ended, which step it kept, what became of its rows, and which scores failed."""
        if self.answers:
            return answers.summary(self.answers)
        parts = ["eval.patience stopped it early"] if self.stopped_early else []
        if self.best_step is not None:
            parts.append(f"it kept step {self.best_step}, the best by {self['best'].get('by')}")
        lines = ["; ".join(parts), *caveats(self)]
        for why in block(self, "score_errors").values():
            lines.append(f"{why}; correct it, and use `tunestack score`")
        return "\n".join(filter(None, lines))


@dataclass(frozen=True)
class Prediction:
    """One held-out question with its answers before and after training: a line of predictions.jsonl."""

    prompt: str
    reference: str
    before: str
    after: str
    line: dict[str, Any]
    unit: Hashable
    """Equal for the questions of one held-out row."""

    def values(self, score: str) -> tuple[float | None, float | None]:
        """Returns the row's score before and after training."""
        return values_of(self.line, score)


@dataclass
class RunRecord:
    """What a run folder says about its run, each file read once. With no `files`, it says nothing."""

    files: RunFiles | None
    _texts: dict[tuple[str, int | None], bytes] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def at(cls, path: Path) -> RunRecord:
        return cls(LocalFiles(path))

    @cached_property
    def description(self) -> folder.Description:
        """Empty if run.json is missing or cut off. Refuses one that is no run's, or of a newer format."""
        found = folder.Description(self._object(RUN_JSON) or {})
        if found:
            found.require_known_format(str(self.files))
        return found

    @cached_property
    def result(self) -> TrainingResult | None:
        """None unless the run has finished."""
        found = self._object(RESULT_JSON)
        return None if found is None else TrainingResult(found)

    @cached_property
    def judged(self) -> TrainingResult:
        """The result with its verdict, which an earlier release's lacks. Empty if there is no result."""
        result = self.result
        if result is None or Verdict.of(result) or result.answers:
            return result or TrainingResult()
        if not result.score_names:
            return TrainingResult(with_verdict(result, []))
        curve = curve_of(self._lines(METRICS_JSONL), block(result, "best").get("step"))
        return TrainingResult(with_verdict({**result, "curve": curve}, self._lines(PREDICTIONS_JSONL)))

    @cached_property
    def ending(self) -> Ending | None:
        return Ending.parse(self._object(folder.ENDED_JSON))

    @cached_property
    def starts(self) -> list[folder.StartRecord]:
        """The starts whose records can be read, oldest first."""
        names = sorted(name for name in self._log_folder if name.startswith(folder.START_PREFIX))
        starts = filter(None, (folder.StartRecord.parse(self._object(name)) for name in names))
        return [start for start in starts if 0 <= start.began <= start.began + start.seconds < LATEST_TIME]

    @cached_property
    def billed_seconds(self) -> dict[str, float] | None:
        """The seconds of all starts by phase. An unfinished run's run.json lacks those of a live start."""
        stated, recorded = self.description.get(billed_time.BILLED_SECONDS), {}
        if self.result is None:
            starts, phases = map(self._by_start, (folder.START_PREFIX, billed_time.PHASES_PREFIX))
            recorded = billed_time.split(starts, phases)
        return billed_time.seconds_by_phase(recorded.get(billed_time.BILLED_SECONDS, stated))

    @cached_property
    def logs(self) -> dict[str, int]:
        """The size of each log file, by its name."""
        return {name: size for name, size in self._log_folder.items() if name.endswith(folder.LOG_SUFFIX)}

    @property
    def run(self) -> str | None:
        """The id of the run that the folder belongs to, whatever its format."""
        stated = folder.Description(self._object(RUN_JSON) or {}).run
        return stated or next((start.run for start in self.starts), None)

    @property
    def alive(self) -> bool:
        """Whether the last start's launcher still has a heartbeat."""
        if not self.starts or (last := self.starts[-1]).exit_code is not None:
            return False
        return time.time() - last.began - last.seconds < folder.HEARTBEAT_TIMEOUT_SECONDS

    @property
    def total_steps(self) -> int | None:
        """The steps that the run has taken if it has finished, and else those that it plans."""
        return int((numbers(self.description) | numbers(self.result)).get("steps", 0)) or None

    @cached_property
    def metrics(self) -> list[dict[str, float]]:
        return self._steps(None)

    @cached_property
    def recent_metrics(self) -> list[dict[str, float]]:
        return self._steps(RECENT_BYTES)

    def predictions(self, choosing: bool | None = False) -> list[Prediction]:
        """Returns the rows of the reported figures, or those that are `choosing`, or with None both."""
        rows = []
        for position, text in enumerate(self._read(PREDICTIONS_JSONL).splitlines()):
            line = parse_json(text) or {}
            if not {"prompt", *WHEN} <= line.keys() or line.get("trained") is True:
                continue
            if choosing in (None, line.get("chooses") is True):
                prompt, reference, before, after = (str(line.get(key, "")) for key in schema.TEXTS)
                rows.append(Prediction(prompt, reference, before, after, line, unit_of(line, position)))
        return rows

    def figures(self) -> dict[str, Figure]:
        """Returns the held-out loss, reward and scores: the result's, or else the latest evaluation's."""
        result, figures = self.result or TrainingResult(), {}
        for name in LOSS, REWARD, *result.score_names:
            figures[name] = {when: number(value_of(result, name, when)) for when in WHEN}
        if not result.held_out and figures[LOSS]["after"] is None and (line := self._latest_evaluation()):
            prefix = metric_of("")
            scores = [key.removeprefix(prefix) for key in line if key.startswith(prefix)]
            for name in LOSS, REWARD, *scores:
                figures.setdefault(name, dict.fromkeys(WHEN))["after"] = line.get(metric_of(name))
        for name in LOSS, REWARD:
            if figures[name] == dict.fromkeys(WHEN):
                del figures[name]
        return figures

    def checked(self, name: str, types: Any) -> dict[str, Any]:
        """Returns a JSON object on this machine, or {} if there is no such file. Refuses a damaged one."""
        file = Path(str(self.files), name)
        with folder.refusing_unreadable(file):
            content = self._object(name)
        if content is None and self._exists(name):
            raise BadInput(Problem(f"{folder.NO_OBJECT}; {folder.RESTORE}", file=str(file)))
        folder.require_types(content or {}, types, file)
        return content or {}

    def damage(self, check_recipe: Callable[[Any], Iterable[Problem]], whole: bool = False) -> list[Problem]:
        """Returns the first problem of each file. Unless `whole`, only the latest metrics are read.

        A script may write what it likes, so its files are never damaged.
        """
        try:
            if self.description.is_script:
                return []
        except BadInput as error:  # of a newer format, or of no run
            return error.problems
        found = {
            RUN_JSON: self._damaged_object(RUN_JSON, schema.DESCRIPTION)
            or check_recipe(self.description.recipe),
            RESULT_JSON: self._damaged_object(RESULT_JSON, schema.RESULT),
            METRICS_JSONL: self._damaged_lines(
                METRICS_JSONL, schema.STEP, "step", None if whole else RECENT_BYTES
            ),
        }
        if self.result and self.result.score_names:
            types = schema.PREDICTION | dict.fromkeys(self.result.score_names, schema.SCORE)
            found[PREDICTIONS_JSONL] = self._damaged_lines(PREDICTIONS_JSONL, types, "after", None)
        problems, where = [], str(self.files).rstrip("/")
        for name, each in found.items():
            if first := next(iter(each), None):
                message = f"{first.message}; correct it, or {folder.RESTORE}"
                problems.append(replace(first, message=message, file=f"{where}/{name}"))
        return problems

    def _damaged_object(self, name: str, types: Any) -> list[Problem]:
        """A start that is killed as it writes may leave the file cut off, and then the next one mends it."""
        if (content := self._object(name)) is not None:
            wrong = schema.misfit(content, types)
            return [Problem(wrong)] if wrong else []
        ended_well = self.result is not None or (self.starts and self.starts[-1].exit_code == 0)
        return [Problem(folder.NO_OBJECT)] if ended_well and self._exists(name) else []

    def _damaged_lines(self, name: str, types: Any, needed: str, last: int | None) -> Iterator[Problem]:
        """Reads the `last` bytes, or all. An unfinished run's last line may be half written."""
        text = self._read(name, last) if self.description else b""  # or else it may be a script's
        lines, is_tail = text.splitlines(), len(text) == last
        if self.result is None and not text.endswith(b"\n"):
            lines = lines[:-1]
        for position, line in enumerate(lines, 1):
            if not line.strip() or (is_tail and position == 1):
                continue
            if (content := parse_json(line)) is None:
                wrong: str | None = folder.NO_OBJECT
            else:
                wrong = schema.misfit(content, types) if needed in content else f"{needed} is missing"
            if wrong:
                yield Problem(wrong, line=None if is_tail else position)

    def _latest_evaluation(self) -> dict[str, float] | None:
        evaluations = [line for line in self.recent_metrics if metric_of(LOSS) in line]
        data = block(self.description.recipe, "data")
        if not evaluations and (data.get("eval") or data.get("eval_fraction")):  # worth the whole file
            evaluations = [line for line in self.metrics if metric_of(LOSS) in line]
        return evaluations[-1] if evaluations else None

    @cached_property
    def _log_folder(self) -> dict[str, int]:
        return self.files.sizes(f"{folder.LOGS}/") if self.files else {}

    def _by_start(self, prefix: str) -> dict[int, Any]:
        numbered = {name.removeprefix(prefix).removesuffix(".json"): name for name in self._log_folder}
        return {int(number): self._object(name) for number, name in numbered.items() if number.isdecimal()}

    def _steps(self, last: int | None) -> list[dict[str, float]]:
        return [line for line in map(numbers, self._lines(METRICS_JSONL, last)) if "step" in line]

    def _lines(self, name: str, last: int | None = None) -> list[dict[str, Any]]:
        return list(filter(None, map(parse_json, self._read(name, last).splitlines())))

    def _object(self, name: str) -> dict[str, Any] | None:
        return parse_json(self._read(name))

    def _exists(self, name: str) -> bool:
        return bool(self.files and (self._read(name) or self.files.age(name) is not None))

    def _read(self, name: str, last: int | None = None) -> bytes:
        if (name, last) not in self._texts:
            self._texts[name, last] = self.files.read(name, last) if self.files else b""
        return self._texts[name, last]
