"""One rank of a run: `python -m trainer`, told what to do by the variables in `trainer.variables`."""

import errno
import os
import sys
import tempfile
import warnings
from pathlib import Path

from trainer import interruption, variables
from trainer.errors import EXIT_BAD_INPUT, EXIT_INTERRUPTED, BadInput
from trainer.recipe import Recipe
from trainer.run_folder import RunFolder

STORAGE_FAULTS = {errno.EDQUOT, errno.EIO, errno.ENOSPC, errno.ENOTCONN, errno.ESTALE}
QUIET = {
    "DATASETS_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
}


def main() -> int:
    interruption.listen()
    folder = RunFolder(Path(os.environ[variables.OUTPUT]))
    if folder.finished:
        return 0
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")

    from trainer import ranks  # after the variables above, which the libraries read when imported

    os.environ["DS_ACCELERATOR"] = ranks.device().type  # DeepSpeed would guess, aloud
    from trainer.run import run

    try:
        ranks.join()
        recipe = Recipe.model_validate_json(os.environ[variables.RECIPE])
        scratch = Path(os.environ.get(variables.SCRATCH) or tempfile.gettempdir())
        scratch.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="rank-", dir=scratch) as own_scratch:
            run(recipe, folder, Path(own_scratch))
    except BadInput as error:
        print(error, file=sys.stderr)  # on every rank: the first to exit may end the others
        return EXIT_BAD_INPUT
    except interruption.Interrupted as reason:
        ranks.say(str(reason))
        return EXIT_INTERRUPTED
    except OSError as error:
        if error.errno not in STORAGE_FAULTS:
            raise
        print(
            f"the storage failed, so the run stops; it resumes from its last checkpoint: {error}",
            file=sys.stderr,
        )
        return EXIT_INTERRUPTED
    except RuntimeError as error:
        if not ranks.lost_a_peer(error):
            raise
        print(f"rank {ranks.rank()} stops, because another rank has gone: {error}", file=sys.stderr)
        return EXIT_INTERRUPTED
    ranks.leave()
    return 0


if __name__ == "__main__":
    sys.exit(main())
