"""Carries a model's processor files over to a result: no server loads a vision tower without them."""

import shutil
from pathlib import Path

from trainer.card.saved import PROCESSOR_FILES
from trainer.model.origin import Origin
from trainer.model.shards import file_of


def copy_processor(origin: Origin, folder: Path) -> None:
    for name in PROCESSOR_FILES if origin.vision else ():
        if file := file_of(origin.source, name) or file_of(origin.base, name):
            shutil.copyfile(file, folder / name)
