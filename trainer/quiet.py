"""Keeps the libraries from saying what is known to be harmless. Call these before they are imported.

Any other warning is shown, since it may be the only sign that a run learns the wrong thing.
"""

import logging
import os
import sys
import warnings
from functools import partial

QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}
# Each logger, with words from a message that our own arguments cause.
HARMLESS = {"trl.trainer.grpo_trainer": "You passed `model_init_kwargs`"}  # they are for the reference model
HARMLESS_WARNINGS = (
    (".* is deprecated", FutureWarning),  # of one library to another, and repeated at every step
    (r"Detected call of `lr_scheduler\.step", UserWarning),  # a resumed run winds its schedule forward
    ("fan_in_fan_out is set to", UserWarning),  # PEFT sets it for each layer
    ("All adapters are already merged", UserWarning),  # into FSDP's shards, one layer at a time
)


def no_chatter() -> None:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    for pattern, category in () if sys.warnoptions else HARMLESS_WARNINGS:
        warnings.filterwarnings("ignore", pattern, category)
    for name, words in HARMLESS.items():
        logging.getLogger(name).addFilter(partial(_lacks, words))
    # On some CPUs it looks for an optional kernel when it is imported, and advises trust_remote_code.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def _lacks(words: str, record: logging.LogRecord) -> bool:
    return words not in str(record.msg)


def no_progress_bars() -> None:
    for name in "HF_DATASETS_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_PROGRESS_BARS":
        os.environ.setdefault(name, "1")
