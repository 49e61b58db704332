"""Starts `transformers serve` on a promoted model: `cpu_engine FOLDER NAME [OPTION...]`.

That server knows a model only by its path, and samples as its folder says. So it gets a folder called NAME,
of links to the model's files, whose defaults are greedy as scoring was.
"""

import os
import shutil
import sys
from pathlib import Path

from trainer.runs.folder import read_json, write_json

GENERATION_CONFIG = "generation_config.json"
KEPT = "bos_token_id", "eos_token_id", "pad_token_id"
# Without sampling, the server would ignore the temperature that a request states.
GREEDY = {"do_sample": True, "temperature": 1e-6, "top_k": 0}


def link_greedily(source: Path, view: Path, max_length: int) -> None:
    shutil.rmtree(view, ignore_errors=True)
    view.mkdir()
    for file in source.iterdir():
        if file.name != GENERATION_CONFIG:
            (view / file.name).symlink_to(file.absolute())
    stated = read_json(source / GENERATION_CONFIG) or {}
    kept = {key: stated[key] for key in KEPT if key in stated}
    write_json(view / GENERATION_CONFIG, kept | GREEDY | {"max_new_tokens": max_length})  # or else 1,024


if __name__ == "__main__":
    folder, name, *options = sys.argv[1:]
    Path("models").mkdir(exist_ok=True)
    link_greedily(Path(folder), Path("models", name), int(options[options.index("--max-model-len") + 1]))
    os.chdir("models")
    os.execv(
        sys.executable, [sys.executable, "-P", "-m", "transformers.cli.transformers", "serve", name, *options]
    )
