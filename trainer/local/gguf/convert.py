"""Converts a model's folder into GGUF files with llama.cpp's programs."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from trainer.errors import BadInput
from trainer.local.gguf.server import LAST_LINES
from trainer.sources.locations import ModelSource
from trainer.tokenize.image_encoder import ImageEncoder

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


@dataclass(frozen=True)
class Projector:
    """The second GGUF file of a model that sees."""

    file: Path
    padding: tuple[str, str]
    """The white space that the processor puts before and after an image."""
    options: list[str]
    """For llama-server."""


@dataclass(frozen=True)
class LlamaCpp:
    """An installation of llama.cpp: its converter, its quantiser and its server."""

    prefix: Path

    def convert_model(
        self, model: Path, name: str, overrides: Overrides, precision: str, kind: str | None
    ) -> Path:
        """Returns the file, which is beside the folder `model`. `kind` is the weights' type."""
        first = kind if kind in BY_THE_CONVERTER else TYPES[precision]
        converted, quantized = model.with_name("converted.gguf"), model.with_name("quantized.gguf")
        print(f"Converting to GGUF, in {first}")
        self._convert(model, converted, overrides, "--outtype", first, f"--model-name={name}")
        if kind in (None, first):
            return converted
        print(f"Quantising to {kind}")
        _run(
            "quantiser", [str(self.prefix / "bin/llama-quantize"), str(converted), str(quantized), str(kind)]
        )
        converted.unlink()
        return quantized

    def convert_projector(self, model: Path, tokenizer: Any, name: str, precision: str) -> Projector:
        """Has images cut up as the processor does. A tower loses much by quantising, so it keeps its type."""
        encoder = ImageEncoder.find([ModelSource(str(model))], tokenizer, {}, model)
        if not encoder:
            raise BadInput("the model has no processor of images")
        text, images = tokenizer.decode(encoder.blank["input_ids"]), encoder.processor.image_processor
        padding = text[: len(text) - len(text.lstrip())], text[len(text.rstrip()) :]
        whole = getattr(images, "do_image_splitting", None) is False  # Tiles of no size are no tiles.
        overrides = Overrides({"clip.vision.preproc_image_size": 0} if whole else {})
        file, kind = model.with_name("mmproj.gguf"), TYPES[precision]
        print(f"Converting the projector, in {kind}")
        self._convert(model, file, overrides, "--mmproj", "--outtype", kind, f"--model-name={name}")
        return Projector(file, padding, _size_options(images))

    def server_command(self, model: Path, projector: Projector | None) -> list[str]:
        seeing = ["--mmproj", str(projector.file), *projector.options] if projector else []
        return [str(self.prefix / "bin/llama-server"), "--model", str(model), *seeing, "--temp", "0"]

    def _convert(self, model: Path, target: Path, overrides: Overrides, *options: str) -> None:
        file, script = target.with_suffix(".json"), self.prefix / "bin/convert_hf_to_gguf.py"
        file.write_text(json.dumps(asdict(overrides)))
        search = os.pathsep.join(filter(None, [str(self.prefix / "python"), os.environ.get("PYTHONPATH")]))
        python = [sys.executable, "-P", str(Path(__file__).with_name("run_converter.py")), str(file)]
        converter = [str(script), str(model), "--outfile", str(target), *options]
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


def _size_options(images: Any) -> list[str]:
    """Qwen's processors bound an image's pixels, and llama.cpp its tokens."""
    size = dict(getattr(images, "size", None) or {})
    if not (getattr(images, "merge_size", None) and {"shortest_edge", "longest_edge"} <= size.keys()):
        return []
    pixels = (images.patch_size * images.merge_size) ** 2  # of one token
    fewest, most = (str(max(1, size[key] // pixels)) for key in ("shortest_edge", "longest_edge"))
    return ["--image-min-tokens", fewest, "--image-max-tokens", most]
