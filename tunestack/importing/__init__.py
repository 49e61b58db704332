"""Converts another tool's configuration into an experiment, with a note for each key that is left behind."""

from pathlib import Path

from trainer.errors import BadInput, Problem
from tunestack.importing import axolotl, llama_factory, manifest, trl
from tunestack.importing.draft import Draft, Imported
from tunestack.importing.tool_config import Launch, ToolConfig, read_documents


def import_file(path: Path, devices: int | None = None, dataset_dir: Path | None = None) -> Imported:
    draft = Draft(path)
    documents = read_documents(path)
    if any("apiVersion" in document.values for document in documents):
        launch = manifest.find_launch(documents, draft)
    elif len(documents) == 1:
        launch = Launch(draft.track(documents[0]))
    else:
        raise BadInput(Problem("holds several YAML documents; import one at a time", file=str(path)))
    launch.devices = devices or launch.devices
    tool = launch.tool or _tool(launch.config, path)
    if tool == "llama-factory":
        llama_factory.convert(launch, draft, dataset_dir)
    elif dataset_dir:
        whose = "Axolotl" if tool == "axolotl" else "TRL"
        raise BadInput(f"--dataset-dir is for LLaMA-Factory's files, and this is {whose}'s; remove it")
    elif tool == "axolotl":
        axolotl.convert(launch, draft)
    else:
        trl.convert(launch, draft)
    return draft.finish()


def _tool(config: ToolConfig, path: Path) -> str:
    if "base_model" in config.values and "model_name_or_path" not in config.values:
        return "axolotl"
    if config.values.keys() & {"stage", "finetuning_type", "cutoff_len", "dataset", "template"}:
        return "llama-factory"
    if config.values.keys() & {"model_name_or_path", "dataset_name"}:
        return "trl"
    message = (
        "has no model_name_or_path or base_model; give a LLaMA-Factory or TRL YAML file, Axolotl's, "
        "or a manifest that runs one"
    )
    raise BadInput(Problem(message, file=str(path)))
