"""Opens a finished run on this machine, and checks it before its model is used."""

import os
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import yaml
from pydantic import ValidationError

from trainer import quiet
from trainer.card.card import settings_of
from trainer.errors import BadInput, Problem
from trainer.local.staging import remove_abandoned
from trainer.runs import integrity
from trainer.runs.folder import (
    ADAPTER_CONFIG,
    ANSWERS_JSONL,
    EXPORT,
    MERGED,
    MODEL_CARD,
    RESTORE,
    RESULT_JSON,
    RUN_JSON,
    Description,
    RunFolder,
)
from trainer.runs.record import RunRecord, TrainingResult
from trainer.runs.schema import RESULT
from trainer.runs.verdict import worse
from trainer.sources.locations import resolve_model
from trainer.spec import Settings
from trainer.spec.stored import recipe_in, unreadable

if TYPE_CHECKING:
    from huggingface_hub import ModelCard


@dataclass
class FinishedRun:
    """A finished run's folder on this machine."""

    folder: RunFolder
    moved_base: str | None = None
    """The place of its adapter's base, if that isn't where the adapter says."""

    @classmethod
    def at(cls, path: Path) -> "FinishedRun":
        """Checks the run's records, model and rows, and removes what a killed command left beside them."""
        run = cls.unchecked(path)
        integrity.require_model_intact(run.folder.model, run.description)
        integrity.require_rows_intact(run.folder)
        for folder in path, path / EXPORT:
            remove_abandoned(folder)
        return run

    @classmethod
    def unchecked(cls, path: Path) -> "FinishedRun":
        """Checks the records alone, which is enough to rank the run."""
        run = cls(RunFolder(path))
        for name in RUN_JSON, RESULT_JSON:
            run.record.checked(name, {})
        if not (run.folder.finished and "recipe" in run.description):
            raise BadInput(Problem("holds no finished training; `tunestack run` it first", file=str(path)))
        if run.description.generates:
            raise BadInput(f"{run.name} trained no model; its answers are in {path / ANSWERS_JSONL}")
        if run.description.is_by_trainer:
            recipe_in(run.description, run.folder)
        _ = run.result, run.settings
        return run

    @cached_property
    def record(self) -> RunRecord:
        return RunRecord.at(self.folder.path)

    @cached_property
    def description(self) -> Description:
        return self.folder.description()

    @cached_property
    def result(self) -> TrainingResult:
        return TrainingResult(self.record.checked(RESULT_JSON, RESULT))

    @cached_property
    def settings(self) -> Settings:
        try:
            return settings_of(self.description)
        except ValidationError as error:
            raise unreadable(error, self.folder) from None

    @cached_property
    def card(self) -> "ModelCard | None":
        """The model's card, unless it has none. People edit it, so it has no checksum."""
        return _read_card(self.folder.model / MODEL_CARD)

    def cards(self) -> dict[Path, "ModelCard"]:
        """Returns the cards in the run's folder, the model's and the merged model's, by their files."""
        files = (folder / MODEL_CARD for folder in (self.folder.model, self.folder.path / MERGED))
        return {file: card for file in files if (card := _read_card(file))}

    @property
    def name(self) -> str:
        return self.description.run or str(self.folder.path)

    @property
    def is_adapter(self) -> bool:
        return (self.folder.model / ADAPTER_CONFIG).is_file()

    def require_model(self) -> None:
        if not (self.is_adapter or (self.folder.model / "config.json").is_file()):
            message = "holds no model in transformers' format; save one there, or fetch the run again"
            raise BadInput(Problem(message, file=str(self.folder.model)))

    def require_base(self, model: str) -> None:
        """Refuses a model that hasn't the weights that the adapter was trained on."""
        if self.description.weights:
            from trainer.model.weights import require_same_weights

            require_same_weights(self.description, "base", resolve_model(model), "name a copy of those")

    def require_language_model(self) -> None:
        if self.settings.task_spec.is_reward_model:
            fix = "name it in a GRPO experiment's `rewards`, or load it as its README.md shows"
            raise BadInput(f"{self.name} is a reward model, which writes no text; {fix}")

    def require_no_worse(self) -> None:
        if why := worse(self.record.judged):
            raise BadInput(f"{self.name} is {why.rstrip('.')}; add --accept-worse to take it all the same")

    def require_free(self, *outputs: Path) -> None:
        if any(path.resolve().is_relative_to(self.folder.model.resolve()) for path in outputs):
            raise BadInput(Problem("is within the trained model; choose another place", "--output"))
        if taken := [path for path in outputs if os.path.lexists(path)]:
            message = "exists already; remove it, or choose another --output"
            raise BadInput(*(Problem(message, file=str(path)) for path in taken))

    def require_adapter_for(self, option: str) -> None:
        if not self.is_adapter:
            raise BadInput(Problem(f"is for an adapter, and {self.name} is a whole model; omit it", option))


def _read_card(file: Path) -> "ModelCard | None":
    from huggingface_hub import ModelCard

    if not file.is_file():
        return None
    try:
        return ModelCard(file.read_text(encoding="utf-8-sig"))
    except UnicodeError:
        message = "isn't UTF-8 text; save it as that"
    except (yaml.YAMLError, AttributeError, KeyError, TypeError, ValueError) as error:
        cause = " ".join(str(getattr(error, "problem", None) or error).split())
        message = f"the YAML at its top can't be read ({cause}); correct it, or {RESTORE}"
    raise BadInput(Problem(message, file=str(file)))


def quiet_libraries() -> None:
    """Call it before importing the trainer's last tier."""
    quiet.no_chatter()
    os.environ.setdefault("DS_ACCELERATOR", "cpu")  # DeepSpeed would guess, aloud
