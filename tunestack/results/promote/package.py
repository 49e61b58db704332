"""Gathers and describes a result's files as an environment stores them, merging its adapter if need be."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.local.finished import FinishedRun
from trainer.local.servable import ServableRun, write_check
from trainer.runs import fingerprints
from trainer.runs import folder as run_folder
from trainer.runs.benchmarks import BENCHMARKS_JSON, benchmark_changes
from trainer.runs.folder import files_in, in_parallel, read_json
from trainer.runs.ranking import LOSS, REWARD
from trainer.runs.verdict import Verdict
from trainer.spec import promoted
from trainer.spec.promoted import (
    BASE,
    CHECK_JSON,
    MERGED,
    RUN,
    AdapterOnBase,
    Checksum,
    ModelSize,
    PromotedModel,
)
from tunestack.plan.forecast.models import ModelFinder, NoForecast
from tunestack.results.whole_model import merge_run

RECORDS = run_folder.RUN_JSON, run_folder.RESULT_JSON, run_folder.METRICS_JSONL
MEASUREMENTS = run_folder.PREDICTIONS_JSONL, BENCHMARKS_JSON
WEIGHTS = ".bin", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth", ".safetensors"


@dataclass(frozen=True)
class Package:
    """A model that is ready to be stored: its record, and where each of its files is on this machine."""

    model: PromotedModel
    files: dict[str, Path]


class Packager:
    """The maker of one run's package for a GPU pool or a CPU pool."""

    def __init__(self, run: FinishedRun, scratch: Path, *, on_gpu: bool) -> None:
        if not re.fullmatch(promoted.RUN_ID, run.name):
            raise BadInput(f"{run.name} has no run's id to pin it by; train it with `tunestack run`")
        self.run, self.scratch, self.servable = run, scratch, ServableRun(run)
        if not on_gpu:
            self.servable.require_cpu_engine()
        self.servable.require_tools(on_gpu=on_gpu)
        self.why_merged = self.servable.why_merged(on_gpu=on_gpu)
        self.draft = self._described()
        """The record without its files, which is enough to tell whether the model fits."""

    def package(self) -> Package:
        files, changes = (
            self._of_run() | self._of_base() | {CHECK_JSON: self.scratch / CHECK_JSON},
            dict[str, Any](),
        )
        if self.why_merged:
            print(f"The adapter is merged first, since {self.why_merged}.")
            merge_run(self.run, merged := self.scratch / MERGED, self.run.moved_base)
            files |= {f"{MERGED}/{name}": merged / name for name in _visible(merged)}
            if (read_json(merged / "config.json") or {}).get("dtype") == "float32":
                changes["precision"] = "fp32"
        changes["files"] = in_parallel(lambda name: Checksum.of(files[name]), sorted(files))
        return Package(self.draft.model_copy(update=changes), files)

    def _of_run(self) -> dict[str, Path]:
        folder = self.run.folder.path
        names = [name for name in (*RECORDS, *MEASUREMENTS) if (folder / name).is_file()]
        names += [
            f"{part}/{name}"
            for part in (run_folder.MODEL, run_folder.ROWS)
            for name in _visible(folder / part)
        ]
        return {f"{RUN}/{name}": folder / name for name in names if not name.startswith(run_folder.RESUMING)}

    def _of_base(self) -> dict[str, Path]:
        """Leaves out a base on the hub, and weights in other formats than the one that is loaded."""
        origin = self.servable.origin
        if not origin.adapter or origin.hub_id:
            return {}
        folder = Path(origin.base.path)
        loaded = fingerprints.weight_files(lambda name: folder / name if (folder / name).is_file() else None)
        files = (file for file in folder.glob("[!.]*") if file.is_file())
        return {f"{BASE}/{file.name}": file for file in files if file.suffix not in WEIGHTS or file in loaded}

    def _described(self) -> PromotedModel:
        run, servable, result = self.run, self.servable, self.run.record.judged
        origin, check, verdict = servable.origin, servable.check(), Verdict.of(result)
        adapter = None
        if origin.adapter and not self.why_merged:
            adapter = AdapterOnBase(
                rank=origin.adapter.r, hub_id=origin.hub_id, revision=origin.base.revision
            )
        figures = {
            name: each["after"] for name, each in run.record.figures().items() if name not in (LOSS, REWARD)
        }
        weights = run.description.model_files or fingerprints.of_model(run.folder.model)
        return PromotedModel.model_validate(
            {
                "format": 1,
                "run": run.name,
                "weights": hashlib.sha256(json.dumps(weights, sort_keys=True).encode()).hexdigest()[:32],
                "served": MERGED if self.why_merged else f"{RUN}/{run_folder.MODEL}",
                "adapter": adapter,
                "precision": run.description.precision,
                "takes_fp16": servable.takes_fp16,
                "trust_remote_code": run.settings.trust_remote_code,
                "template_arguments": servable.prompted.options,
                "parsers": servable.parsers,
                "is_chat": all("messages" in each.request for each in check.answers),
                "size": self._size(write_check(check, self.scratch / CHECK_JSON)),
                "verdict": verdict and verdict.outcome,
                "scores": {name: value for name, value in figures.items() if value is not None},
                "scored_rows": result.get("scored_rows", 0),
                "benchmarks": {
                    each.name: {"before": each.before, "after": each.after, "finding": each.finding}
                    for each in benchmark_changes(result)
                },
                "checked_answers": len(check.answers),
            }
        )

    def _size(self, longest: int) -> ModelSize:
        origin = self.servable.origin
        place = (
            f"{origin.hub_id}@{origin.base.revision}"
            if origin.hub_id
            else str(Path(origin.base.path).absolute())
        )
        try:
            shape = ModelFinder().at(place).shape
        except NoForecast as reason:
            raise BadInput(f"can't tell whether {self.run.name} fits a replica: {reason}") from None
        return ModelSize(
            parameters=shape.parameters,
            cached_values=shape.cached_values,
            heads=shape.heads,
            key_heads=getattr(origin.config.get_text_config(), "num_key_value_heads", None) or shape.heads,
            positions=self.servable.positions,
            longest=longest,
        )


def _visible(folder: Path) -> list[str]:
    return [name for name in files_in(folder) if "/." not in f"/{name}"]
