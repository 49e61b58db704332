"""Merges a finished run's adapter into a new folder."""

import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path

from trainer.card.vllm import SERVE_HERE
from trainer.runs.folder import MODEL_CARD
from tunestack.results.finished import FinishedRun, quiet_libraries
from tunestack.results.staging import scratch_in


def merge_run(run: FinishedRun, target: Path, base: str | None, precision: str | None = None) -> None:
    # What a library prints would be taken for the result.
    with scratch_in(target.parent) as scratch, redirect_stdout(sys.stderr):
        quiet_libraries()
        from trainer.local.merge import merge

        error = merge(
            run.folder.model, run.settings, precision or run.description.precision, scratch / "model", base
        )
        (scratch / "model").rename(target)
        print(f"The merged model's logits are within {max(error, 0.0001):.2%} of the adapter's.")


def serving_hint(folder: Path) -> str:
    card = (folder / MODEL_CARD).read_text(encoding="utf-8")
    if options := card.partition(f"```sh\n{SERVE_HERE}")[2].partition("\n```")[0]:
        return f"To serve it with vLLM:\nvllm serve {shlex.quote(str(folder))}{options}"
    return f"{folder / MODEL_CARD} shows how to use it."
