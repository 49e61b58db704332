"""Shows the vLLM command in the card of a whole model that we have just written."""

import shlex
from pathlib import Path

from trainer.model.vllm import SERVE_HERE
from trainer.run_folder import MODEL_CARD


def serving_hint(folder: Path) -> str:
    card = (folder / MODEL_CARD).read_text(encoding="utf-8")
    if options := card.partition(f"```sh\n{SERVE_HERE}")[2].partition("\n```")[0]:
        return f"To serve it with vLLM:\nvllm serve {shlex.quote(str(folder))}{options}"
    return f"{folder / MODEL_CARD} shows how to use it."
