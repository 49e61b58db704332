"""Keeps the libraries from saying what the user needn't know. Call these before they are imported."""

import logging
import os
import sys
import warnings

QUIET = {
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "TRANSFORMERS_VERBOSITY": "error",
}


def no_chatter() -> None:
    for name, value in QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
    # On some CPUs it looks for an optional kernel when it is imported, and advises trust_remote_code.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def no_progress_bars() -> None:
    for name in "HF_DATASETS_DISABLE_PROGRESS_BARS", "HF_HUB_DISABLE_PROGRESS_BARS":
        os.environ.setdefault(name, "1")
