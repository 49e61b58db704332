"""Writes a finished run's whole model: merged into a new folder, or exported as a GGUF file."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

from stacks.toolchain.programs import LLAMA_CPP
from trainer.card.vllm import SERVE_HERE
from trainer.local.finished import FinishedRun, quiet_libraries
from trainer.local.gguf.outputs import Outputs
from trainer.local.staging import scratch_in
from trainer.runs.folder import MODEL_CARD


def merge_run(run: FinishedRun, target: Path, base: str | None, precision: str | None = None) -> None:
    # What a library prints would be taken for the result.
    with scratch_in(target.parent) as scratch, redirect_stdout(sys.stderr):
        quiet_libraries()
        from trainer.local.merge import merge

        error = merge(run.folder.model, run.settings, precision, scratch / "model", base)
        (scratch / "model").rename(target)
        print(f"The merged model's logits are within {max(error, 0.0001):.2%} of the adapter's.")


def serving_hint(folder: Path) -> str:
    card = (folder / MODEL_CARD).read_text(encoding="utf-8")
    if options := card.partition(f"```sh\n{SERVE_HERE}")[2].partition("\n```")[0]:
        return f"To serve it with vLLM:\nvllm serve {shlex.quote(str(folder))}{options}"
    return f"{folder / MODEL_CARD} shows how to use it."


def export_run(
    run: FinishedRun, outputs: Outputs, quantize: str | None, base: str | None, max_rows: int | None
) -> None:
    quiet_libraries()
    with scratch_in(outputs.model.parent) as scratch, redirect_stdout(sys.stderr):
        from trainer.local.gguf.convert import LlamaCpp
        from trainer.local.gguf.export import ExportOptions, export_gguf

        llama, model = LlamaCpp(LLAMA_CPP.prefix()), scratch / "model"
        if run.is_adapter:
            merge_run(run, model, base)
        else:
            model.mkdir()
            for file in run.folder.model.iterdir():
                (model / file.name).symlink_to(file.absolute())
        export_gguf(run, model, llama, outputs, ExportOptions(quantize, base, max_rows))
