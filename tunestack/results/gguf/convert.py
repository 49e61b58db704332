"""Converts a model's folder into GGUF files with llama.cpp's programs."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from stacks.toolchain.programs import LLAMA_CPP
from trainer.errors import BadInput
from tunestack.results.gguf.server import LAST_LINES

BY_THE_CONVERTER = "f32", "f16", "bf16", "q8_0"  # The others take llama-quantize as well.
TYPES = {"fp32": "f32", "fp16": "f16", "bf16": "bf16"}
# Words of the converter's errors, and what they mean.
UNSUPPORTED = {
    "is not supported": "this model's architecture",
    "BPE pre-tokenizer was not recognized": "this model's tokenizer",
}


@dataclass(frozen=True)
class Overrides:
    """The GGUF metadata that we set in place of the converter's guesses."""

    metadata: Mapping[str, bool | int | str] = field(default_factory=dict)
    shown_tokens: Sequence[int] = ()
    """Those that an answer must show, even if they look like control tokens."""


def convert_model(model: Path, name: str, overrides: Overrides, precision: str, kind: str | None) -> Path:
    """Returns the file, which is beside the folder `model`. `kind` is the weights' type."""
    first = kind if kind in BY_THE_CONVERTER else TYPES[precision]
    converted, quantized = model.with_name("converted.gguf"), model.with_name("quantized.gguf")
    print(f"Converting to GGUF, in {first}")
    _convert(model, converted, overrides, "--outtype", first, f"--model-name={name}")
    if kind in (None, first):
        return converted
    print(f"Quantising to {kind}")
    _run("quantiser", [str(LLAMA_CPP.program("llama-quantize")), str(converted), str(quantized), str(kind)])
    converted.unlink()
    return quantized


def convert_projector(model: Path, name: str, overrides: Overrides, precision: str) -> Path:
    """Returns the file of the vision tower and its projector. They lose much by quantising, so they don't."""
    projector = model.with_name("mmproj.gguf")
    print(f"Converting the projector, in {TYPES[precision]}")
    _convert(model, projector, overrides, "--mmproj", "--outtype", TYPES[precision], f"--model-name={name}")
    return projector


def _convert(model: Path, target: Path, overrides: Overrides, *options: str) -> None:
    tools, file = LLAMA_CPP.prefix(), target.with_suffix(".json")
    file.write_text(json.dumps(asdict(overrides)))
    search = os.pathsep.join(filter(None, [str(tools / "python"), os.environ.get("PYTHONPATH")]))
    python = [sys.executable, "-P", str(Path(__file__).with_name("run_converter.py")), str(file)]
    converter = [str(tools / "bin/convert_hf_to_gguf.py"), str(model), "--outfile", str(target), *options]
    _run("converter", [*python, *converter], PYTHONPATH=search)


def _run(what: str, command: list[str], **variables: str) -> None:
    done = subprocess.run(
        command, env=os.environ | variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    if not done.returncode:
        return
    last = done.stdout.decode(errors="replace").strip().splitlines()[-LAST_LINES:]
    for words, unknown in UNSUPPORTED.items():
        if last and words in last[-1]:
            cause = "has no projector for this model" if "--mmproj" in command else f"doesn't know {unknown}"
            raise BadInput(f"llama.cpp {cause}; serve it with vLLM or transformers instead")
    failure = f"error: llama.cpp's {what} failed with status {done.returncode}; nothing was written"
    raise SystemExit("\n".join([*last, failure]))
