"""Makes CDKTF ready to import: import this before cdktf or a provider's bindings."""

import importlib.util
import json
import os
import sys
from pathlib import Path

from stacks.toolchain.programs import NODE


def _register_lazily(package: str) -> None:
    """Skips a provider's `__init__`, which takes twenty seconds to import its hundreds of resources."""
    spec = importlib.util.find_spec(package)
    if spec and package not in sys.modules:
        sys.modules[package] = importlib.util.module_from_spec(spec)


if "JSII_NODE" not in os.environ:
    os.environ["JSII_NODE"] = str(NODE.program("node"))
os.environ.setdefault("JSII_SILENCE_WARNING_DEPRECATED_NODE_VERSION", "1")
_preload = json.dumps(str(Path(__file__).with_name("lazy_providers.cjs")), ensure_ascii=False)
os.environ["NODE_OPTIONS"] = f"{os.environ.get('NODE_OPTIONS', '')} --require {_preload}"
_register_lazily("cdktf_cdktf_provider_google")
_register_lazily("cdktf_cdktf_provider_kubernetes")
