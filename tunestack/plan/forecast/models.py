"""Finds the model that a run starts from, wherever it is stored, and sizes it without its weights."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stacks.config.run import Parent, Run
from stacks.config.target import Target
from stacks.workloads.volumes import BUCKETS
from trainer.errors import Problem
from trainer.location import BucketPath, Location, RunModelPath
from trainer.runs.folder import ADAPTER_CONFIG, MODEL, run_path
from trainer.sizing.images import VisionTower
from trainer.sizing.lengths import UNLIMITED, positions_of, width_of
from trainer.sizing.model_shape import ModelShape, UnknownShape
from trainer.sizing.parameters import continuing, with_adapter
from trainer.spec.training import ALL_LINEAR, target_problems
from tunestack.plan.forecast.model_files import (
    BucketModelFiles,
    FolderModelFiles,
    HubModelFiles,
    ModelFiles,
    RemoteService,
    measure,
)
from tunestack.plan.forecast.model_files import NoForecast as NoForecast


@dataclass(frozen=True)
class SizedModel:
    """What the forecast knows of a model: its sizes, its tokenizer and its processor."""

    shape: ModelShape
    stored_bytes: int
    tokenizer: Path | None
    tower: VisionTower | None = None
    """None if it takes no images."""
    processor: dict[str, Any] = field(default_factory=dict, compare=False)
    """The settings of its processor and of its image processor, together."""
    hub_id: str | None = None
    """Set if its weights come from the hub."""
    positions: int = UNLIMITED
    width: int | None = None
    """The hidden size that the pod will find in its config, and choose a learning rate by."""


class ModelFinder:
    """Finds and sizes runs' models, each once. `runs` are those that may be named before they finish."""

    def __init__(self, *, offline: bool = False, runs: Iterable[Run] = ()) -> None:
        self._hub, self._google = RemoteService("the hub", offline), RemoteService("Google", offline)
        self._runs = {f"run://{run.id}": run for run in runs}
        self._found: dict[str, SizedModel | NoForecast] = {}
        # Each keeps its copies of small files for as long as it lives.
        self._buckets: list[BucketModelFiles] = []

    def of(self, run: Run, target: Target | None = None) -> SizedModel:
        """Returns the run's model. A child's is its pipeline's base model, or the largest that it may be."""
        return self._named(str(run.experiment.model), run.parent, run, target)

    def at(self, location: str) -> SizedModel:
        """Returns the model in a folder, given by its absolute path, or in a bucket or on the hub."""
        return self._stored(location, location)

    def rewarding(self, run: Run, target: Target | None = None) -> tuple[SizedModel, ...]:
        """Returns the base model of each of the run's reward models."""
        names = run.experiment.reward_models
        return tuple(self._named(name, run.reward_parents.get(name), run, target) for name in names)

    def _named(self, name: str, parent: Parent | None, run: Run, target: Target | None) -> SizedModel:
        earlier = parent.runs if parent else [self._runs[name]] if name in self._runs else []
        if not earlier:
            return self._stored(self._location(name, run, target), name)
        if not all(each.experiment.uses_trainer for each in earlier):
            raise NoForecast("it starts from a script's model, whose size isn't known")
        results = (self._result(each, target) for each in earlier)
        return max(
            results, key=lambda m: (m.shape.parameters, m.shape.adapter.rank if m.shape.adapter else 0)
        )

    def _result(self, run: Run, target: Target | None) -> SizedModel:
        model = self.of(run, target)
        processor = model.processor | run.experiment.images.processor
        return replace(model, shape=continuing(run.experiment, model.shape), processor=processor)

    def _location(self, name: str, run: Run, target: Target | None) -> str:
        """Returns a folder's absolute path, a gs:// URL or a hub id."""
        if name in run.inputs:
            return str(run.inputs[name].path.absolute())
        if isinstance(parsed := Location.parse(name), RunModelPath):
            folder = f"{run_path(parsed.path)}/{MODEL}"
            if (run.root / folder).is_dir():
                return str((run.root / folder).absolute())
            if target and target.on_gke:
                return f"gs://{target.bucket}/{folder}"
        return name

    def _stored(self, location: str, name: str) -> SizedModel:
        if location not in self._found:
            self._found[location] = NoForecast(f"the adapter '{name}' is its own base")
            try:
                self._found[location] = self._read(self._files_at(location), name)
            except NoForecast as reason:
                self._found[location] = reason
            except UnknownShape as reason:
                self._found[location] = NoForecast(f"the size of '{name}' is unknown: {reason}")
            except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                cause = str(error).partition("\n")[0]
                self._found[location] = NoForecast(f"the files of '{name}' can't be read: {cause}")
        if isinstance(found := self._found[location], NoForecast):
            raise found
        return found

    def _files_at(self, location: str) -> ModelFiles:
        if location.startswith(f"{BUCKETS}/"):  # as an adapter that was trained in a pod names its base
            location = f"gs://{location.removeprefix(f'{BUCKETS}/')}"
        parsed = Location.parse(location)
        if isinstance(parsed, BucketPath):
            self._buckets.append(BucketModelFiles(parsed, self._google))
            return self._buckets[-1]
        if parsed.hub_model:
            return HubModelFiles(location, *parsed.hub_model, self._hub)
        if parsed.is_remote:
            raise NoForecast(f"the size of '{location}' is unknown until the run starts and reads its config")
        return FolderModelFiles(Path(location).expanduser())

    def _read(self, files: ModelFiles, name: str) -> SizedModel:
        if (config := _json(files, "config.json")) is not None:
            shape, stored = measure(config, files)
            tower = VisionTower.of(config) if config.get("vision_config") else None
            hub_id = files.model if isinstance(files, HubModelFiles) else None
            # transformers fills in an omitted size, but the pod doesn't look for one named `d_model`.
            width = width_of(config) or (None if "d_model" in config else shape.hidden)
            positions = positions_of(config)
            model = SizedModel(shape, stored, None, tower, hub_id=hub_id, positions=positions, width=width)
        elif adapter := _json(files, ADAPTER_CONFIG):
            base = "@".join(filter(None, (adapter["base_model_name_or_path"], adapter.get("revision"))))
            model = self._stored(base, base)
            model = replace(model, shape=with_adapter(model.shape, adapter))
        else:
            raise NoForecast(f"'{name}' has no config.json")
        with suppress(NoForecast):
            model = replace(model, tokenizer=files.file("tokenizer.json") or model.tokenizer)
            for file in ("preprocessor_config.json", "processor_config.json") if model.tower else ():
                stated = _json(files, file) or {}
                model = replace(model, processor=model.processor | stated.get("image_processor", {}) | stated)
        return model


def _json(files: ModelFiles, name: str) -> dict[str, Any] | None:
    if not (file := files.file(name)):
        return None
    return content if isinstance(content := json.loads(file.read_bytes()), dict) else {}


def wrong_targets(run: Run, models: ModelFinder) -> list[Problem]:
    experiment, layers = run.experiment, None
    folder = run.inputs.get(str(experiment.model))
    adapter = folder and (folder.path / ADAPTER_CONFIG).is_file()  # which brings its own targets
    if run.parent:
        adapter = any(each.experiment.method != "full" for each in run.parent.runs)
    if not experiment.uses_trainer or experiment.lora.targets == (ALL_LINEAR,) or adapter:
        return []
    with suppress(NoForecast):
        if (shape := models.of(run).shape).adapter:
            return []
        layers = shape.layer_names()
    return [
        replace(p, file=f"experiment {run.name}") for p in target_problems(experiment.lora.targets, layers)
    ]
