"""Runs one rank, `python -m trainer`, as the variables in `trainer.variables` direct."""

import gc
import os
import sys
import tempfile
import traceback
from collections.abc import MutableMapping
from importlib.metadata import version
from pathlib import Path

from trainer import quiet, variables
from trainer.distributed import interruption
from trainer.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_INTERRUPTED, BadInput
from trainer.runs.folder import RunFolder, Superseded, storage_fault

EXPANDABLE = "expandable_segments:True"  # Micro-batches differ in size, which would fragment fixed segments.
# Or offload's large blocks are rounded up to powers of two. They must not be cached either: torch 2.13 would
# hand one out again for a larger request.
EXACT_PINNED = "pinned_max_round_threshold_mb:128,pinned_max_cached_size_mb:128"


def main() -> int:
    environ = os.environ
    output = Path(environ[variables.OUTPUT])
    interruption.listen(output)
    if sys.platform == "linux":
        environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch puts large tensors in large pages
    set_cuda_variables(environ)
    quiet.no_chatter()
    quiet.no_progress_bars()
    try:
        folder = RunFolder(output, environ.get(variables.RUN), int(environ.get(variables.START, 0)))
        folder.description()  # which refuses a folder that isn't this run's
        if not folder.finished:
            _train(folder)
    except Exception as error:
        interruption.leave(*_ending(error))
    return 0


def set_cuda_variables(environ: MutableMapping[str, str]) -> None:
    """Sets those that CUDA, NCCL and torch's allocator read, before any of them has started."""
    if "PYTORCH_ALLOC_CONF" not in environ:
        is_recent = tuple(map(int, version("torch").split(".")[:2])) >= (2, 13)  # 2.11 refuses the second
        environ.setdefault(
            "PYTORCH_CUDA_ALLOC_CONF", f"{EXPANDABLE},{EXACT_PINNED}" if is_recent else EXPANDABLE
        )
    if int(environ.get("WORLD_SIZE", 1)) == 1:  # or transformers would use them all, with DataParallel
        environ["CUDA_VISIBLE_DEVICES"] = environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    # torch would abort a rank whose peer is lost, which counts as a failure. Our watchdog ends it instead.
    environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "0"


def _train(folder: RunFolder) -> None:
    """Imports the libraries only now, since they read the variables that `main` has set."""
    from trainer.distributed import ranks, watchdog

    os.environ["DS_ACCELERATOR"] = ranks.device().type  # DeepSpeed would guess, aloud
    from trainer.spec import Recipe

    recipe = Recipe.model_validate_json(os.environ[variables.RECIPE])
    if recipe.generates:
        from trainer.generate.run import run
    else:
        from trainer.train.run import run

    gc.freeze()  # The libraries call for full collections, and each would walk all that is imported.
    ranks.join()
    watchdog.start()
    scratch = Path(
        os.environ.get(variables.SCRATCH) or Path(tempfile.gettempdir(), f"tunestack-{os.getppid()}")
    )
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="rank-", dir=scratch, ignore_cleanup_errors=True) as own_scratch:
        run(recipe, folder, Path(own_scratch))
    ranks.leave()


def _ending(error: Exception) -> tuple[int, str]:
    """Returns the exit code, and the message."""
    if isinstance(error, BadInput):
        return EXIT_BAD_INPUT, str(error)
    if isinstance(error, interruption.Interrupted | Superseded):
        return EXIT_INTERRUPTED, str(error)
    if storage_fault(error):
        message = f"the storage failed, so the run stops; it resumes from its last checkpoint: {error}"
        return EXIT_INTERRUPTED, message
    if isinstance(error, RuntimeError):
        from trainer.distributed import out_of_memory, ranks

        if ending := out_of_memory.ending(error):
            return ending
        if ranks.lost_a_peer(error):
            return EXIT_INTERRUPTED, f"the run stops, because another rank has gone: {error}"
    return EXIT_FAILED, traceback.format_exc().rstrip()


if __name__ == "__main__":
    sys.exit(main())
