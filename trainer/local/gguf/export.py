"""Exports a finished run as a GGUF file, once llama-server is seen to give it the trained tokens."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trainer.card.saved import Prompting
from trainer.chat.tokenizer import load_plain_tokenizer
from trainer.datasets.rows import counted
from trainer.errors import BadInput
from trainer.local.finished import FinishedRun
from trainer.local.gguf import check, vocabulary
from trainer.local.gguf.chat_template import as_trained, served_tokenizer
from trainer.local.gguf.convert import LlamaCpp, Projector
from trainer.local.gguf.held_out import HeldOutRows
from trainer.local.gguf.layout import CannotFollow
from trainer.local.gguf.modelfile import modelfile
from trainer.local.gguf.outputs import Outputs
from trainer.local.gguf.prompts import Prompt, Prompter
from trainer.local.gguf.server import serving
from trainer.model.origin import find_origin
from trainer.runs.folder import MODEL_CARD, read_json
from trainer.sources.locations import ModelSource, resolve_model

SPARE_TOKENS = 256  # of the context, beyond the longest prompt and its answer
IMAGE_TOKENS = 4096  # more for each image, of which llama.cpp may make more tokens


@dataclass(frozen=True)
class ExportOptions:
    """The options of `tunestack export` that decide what is converted and scored."""

    quantize: str | None
    base: str | None
    """The base model's place, if it has moved."""
    max_rows: int | None
    """The most scored rows that the file answers."""


@dataclass(frozen=True)
class Converted:
    """A run's GGUF files before they are checked, with what they should do."""

    file: Path
    projector: Projector | None
    prompter: Prompter
    stops: list[int]


def export_gguf(
    run: FinishedRun, model: Path, llama: LlamaCpp, outputs: Outputs, options: ExportOptions
) -> None:
    """`model` is a temporary folder with the run's whole model. The files are built beside it."""
    held_out = HeldOutRows(run)
    converted = _convert(run, held_out, model, llama, options)
    prompter, projector, tokenizer = converted.prompter, converted.projector, converted.prompter.tokenizer
    asked = [prompter.of_question(question) for question in held_out.questions]
    prompts = list(asked)
    if not any(prompt.messages for prompt in asked):
        prompts += prompter.probes()
    if own_tokens := run.settings.special_tokens:
        prompts.append(prompter.of_tokens(own_tokens))
    longest = max(len(prompt.tokens) + IMAGE_TOKENS * len(prompt.images) for prompt in prompts)
    command = llama.server_command(converted.file, projector)
    with serving(command, longest + held_out.room + SPARE_TOKENS, model.with_name("server.log")) as server:
        check.require_same_tokens(server, tokenizer, prompts)
        within = tokenizer.convert_tokens_to_ids(list(own_tokens))
        check.require_same_stops(server, tokenizer, converted.stops, within)
        print(_checked(prompts))
        _write(converted, outputs, prompts, max(len(each.tokens) for each in prompts) + held_out.room)
        for line in held_out.compare(server, tokenizer, asked, options.max_rows):
            print(line)
    command = llama.server_command(outputs.model, projector and replace(projector, file=outputs.projector))
    print(f"To serve OpenAI's API on this machine: {shlex.join([*command, '--port', '8080'])}")


def _convert(
    run: FinishedRun, held_out: HeldOutRows, model: Path, llama: LlamaCpp, options: ExportOptions
) -> Converted:
    (model / MODEL_CARD).unlink(missing_ok=True)  # or the converter copies from it
    tokenizer = load_plain_tokenizer(ModelSource(str(model)), run.settings.trust_remote_code)
    vocabulary.complete_files(model, tokenizer, _start_of(run, options.base))
    name = vocabulary.model_name(run.description.run or run.folder.path.absolute().name, tokenizer)
    prompting = Prompting.of(run.settings, held_out.folder)
    projector = _projector(run, llama, model, tokenizer, name, prompting.images)
    tokenizer, system = as_trained(tokenizer, (run.description.recipe.get("data") or {}).get("system"))
    tools = [tool for question in held_out.questions for tool in question.tools]
    arguments, padding = prompting.template_arguments, projector.padding if projector else None
    served = served_tokenizer(tokenizer, system, arguments, tools, padding)
    stops = vocabulary.stops_of(model, tokenizer)
    overrides = vocabulary.overrides_for(served, stops, run.settings.special_tokens)
    # A merge is in fp32 where the run's precision would lose the adapter's update.
    is_widened = run.is_adapter and (read_json(model / "config.json") or {}).get("dtype") == "float32"
    precision = "fp32" if is_widened else run.description.precision
    file = llama.convert_model(model, name, overrides, precision, options.quantize)
    return Converted(file, projector, Prompter(tokenizer, served, system, arguments), stops)


def _start_of(run: FinishedRun, base: str | None) -> ModelSource | None:
    """Returns an adapter's base, or the model that a whole one began as, if that is still there."""
    with suppress(BadInput, OSError):
        if run.is_adapter:
            adapter = str(run.folder.model.absolute())
            return find_origin(adapter, run.settings.trust_remote_code, base=base).base
        if first := run.description.recipe.get("model"):
            return resolve_model(first, run.description.model_revision)
    return None


def _projector(
    run: FinishedRun, llama: LlamaCpp, model: Path, tokenizer: Any, name: str, needed: bool
) -> Projector | None:
    """A run that trained on no images is as it was scored without one."""
    if not (read_json(model / "config.json") or {}).get("vision_config"):
        return None
    try:
        return llama.convert_projector(model, tokenizer, name, run.description.precision)
    except (BadInput, SystemExit) as error:
        if needed or isinstance(getattr(error, "code", None), int):
            raise
        cause = str(error).splitlines()[-1].partition(";")[0].removeprefix("error: ")
        print(f"The file takes only text, as the run's rows did: {cause}.")
    return None


def _checked(prompts: Sequence[Prompt]) -> str:
    said = f"llama-server gives the model the trained tokens of {counted(len(prompts), 'prompt')}."
    if rewritten := sum(prompt.rewritten for prompt in prompts):
        said += (
            f" The template takes {rewritten:,} of them only as training rewrote them: see `tunestack data`."
        )
    return said


def _write(converted: Converted, outputs: Outputs, prompts: Sequence[Prompt], context: int) -> None:
    files, prompter = {converted.file: outputs.model}, converted.prompter
    if converted.projector:
        files[converted.projector.file] = outputs.projector
    # Ollama loads few families' projectors, so it gets one only if the run needs it.
    names = [target.name for target in files.values()][: 2 if any(each.images for each in prompts) else 1]
    try:
        written = modelfile(names, prompter.served, prompter.system, converted.stops, prompts, context)
    except CannotFollow as cause:
        print(f"No Modelfile is written, since Ollama can't follow this chat template: {cause}.")
    else:
        converted.file.with_name("Modelfile").write_text(written.text, encoding="utf-8")
        files[converted.file.with_name("Modelfile")] = outputs.modelfile
        if written.without_tools:
            print(
                f"The Modelfile takes no tools, since Ollama can't follow them here: {written.without_tools}."
            )
    for file, target in files.items():
        file.rename(target)
        size = "for Ollama" if target == outputs.modelfile else f"{target.stat().st_size / 1e6:,.0f} MB"
        print(f"Wrote {target} ({size})")
