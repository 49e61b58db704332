"""Names the files that an export writes."""

from dataclasses import dataclass
from pathlib import Path

from trainer.errors import BadInput, Problem
from trainer.local.finished import FinishedRun
from trainer.runs.folder import EXPORT


@dataclass(frozen=True)
class Outputs:
    """The paths that an export writes: the model's file, and those that may go beside it."""

    model: Path

    @classmethod
    def choose(cls, run: FinishedRun, output: Path | None, quantize: str | None) -> "Outputs":
        """`output` is the model's file if it ends in .gguf, and else the folder for it."""
        target = output or run.folder.path / EXPORT
        if target.suffix != ".gguf":
            target /= f"model-{quantize}.gguf" if quantize else "model.gguf"
        if '"' in target.name or not target.name.isprintable():
            raise BadInput(Problem("has a name that a Modelfile can't hold; choose a plain one", "--output"))
        outputs = cls(target)
        run.require_free(target, outputs.modelfile, outputs.projector)
        return outputs

    @property
    def modelfile(self) -> Path:
        return self.model.with_suffix(".Modelfile")

    @property
    def projector(self) -> Path:
        return self.model.with_name(f"mmproj-{self.model.name}")
