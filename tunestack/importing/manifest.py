"""Finds the training job in a Kubernetes manifest of any kind that runs TRL, Axolotl or LLaMA-Factory."""

import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from stacks.config.document import Document
from trainer.errors import BadInput, Problem
from tunestack.importing import sharding
from tunestack.importing.command_line import ToolCommand, find_call
from tunestack.importing.draft import Draft, carry_variable
from tunestack.importing.tool_config import Launch, parse_document

COPIES = ("replicas", "parallelism", "numNodes")
ACCELERATE_FILES = ("config_file", "accelerate_config")


@dataclass(frozen=True)
class Container:
    """A container in a Kubernetes manifest, with the training tool's call that it makes."""

    document: Document
    key: str
    values: dict[str, Any]
    pod: dict[str, Any]
    copies: int
    call: ToolCommand


def find_launch(documents: list[Document], draft: Draft) -> Launch:
    containers = [
        each for document in documents for each in _containers(document, "", document.values, {}, 1)
    ]
    if not containers:
        message = (
            "no container's command runs `trl sft`, `dpo`, `kto`, `reward` or `grpo`, "
            "`axolotl train` or `llamafactory-cli train`"
        )
        fix = "import the tool's own YAML file instead, or name your own program as an experiment's `script`"
        raise BadInput(Problem(f"{message}; {fix}", file=str(draft.path)))
    first = containers[0]
    if any(other.document is not first.document for other in containers):
        raise BadInput(Problem("holds several training jobs; import one at a time", file=str(draft.path)))
    files = {name: textwrap.dedent(text) for name, text in first.call.files.items()}
    for document in documents:
        if document.values.get("kind") == "ConfigMap" and isinstance(document.values.get("data"), dict):
            files |= {name: str(text) for name, text in document.values["data"].items()}
        elif document is not first.document:
            other = draft.track(_part(document, "", {}))
            other.leave(str(document.values.get("kind")), "the environment's file provides what a run needs")

    container = draft.track(_part(first.document, first.key, first.values))
    pod = {key: value for key, value in first.pod.items() if key != "containers"}
    draft.track(_part(first.document, first.key.rsplit(".", 2)[0], pod))
    for block, values in _blocks_above(first):
        draft.track(_part(first.document, block, values))
    for entry in _variables(first.values):
        carry_variable(str(entry["name"]), entry.get("value"), container, "env", draft)
    for name in first.call.variables.keys() - {entry["name"] for entry in _variables(first.values)}:
        container.leave("command", f"the shell's variable {name}; add it to env_vars if the trainer needs it")

    launch = Launch(container, first.call.tool, first.call.task, files=files)
    options = dict(first.call.options)
    launcher = first.call.launcher | {
        key: options.pop(key)
        for key in ("num_processes", "num_machines", *ACCELERATE_FILES)
        if key in options
    }
    stated_nodes = _count(launcher.pop("nnodes", launcher.pop("num_machines", None)))
    nodes = stated_nodes or sum(each.copies for each in containers)
    launch.devices = _devices(first, nodes, launcher, launch, draft)
    draft.set("compute.nodes", nodes if nodes > 1 else None, container, "resources")
    for key in launcher:
        container.note("command", f"--{key}: not carried over: processes are started as `compute` says")
    for key in ("name", "command", "args", "env", "numNodes", "numProcPerNode"):
        container.values.pop(key, None)
    launch.config = draft.track(_settings(options, launch, draft))
    return launch


def _containers(
    document: Document, key: str, value: Any, pod: dict[str, Any], copies: int
) -> Iterator[Container]:
    if isinstance(value, list):
        for index, each in enumerate(value):
            yield from _containers(document, f"{key}.{index}", each, pod, copies)
    elif isinstance(value, dict):
        for name in COPIES:
            copies *= _count(value.get(name)) or 1
        words = [
            str(word)
            for part in ("command", "args")
            if isinstance(value.get(part), list)
            for word in value[part]
        ]
        variables = {
            str(entry["name"]): str(entry["value"]) for entry in _variables(value) if "value" in entry
        }
        if call := find_call(words, variables):
            yield Container(document, key, value, pod, copies, call)
            return
        pod = value if "containers" in value else pod
        for name, each in value.items():
            if name != "initContainers":
                yield from _containers(document, f"{key}.{name}".lstrip("."), each, pod, copies)


def _blocks_above(container: Container) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields the job's own plain settings, such as its deadline, from the blocks that lead to the pod."""
    value: Any = container.document.values
    parts = container.key.split(".")
    for depth, part in enumerate(parts):
        if value is container.pod:
            return
        if depth and isinstance(value, dict):
            used = (part, "metadata", "name", "completions", "completionMode", *COPIES)
            yield ".".join(parts[:depth]), {key: each for key, each in value.items() if key not in used}
        value = value[int(part) if isinstance(value, list) else part]


def _part(document: Document, key: str, values: dict[str, Any]) -> Document:
    """Returns some keys of one block as a document of their own."""
    lines = {name: line for name in values if (line := document.lines.get(f"{key}.{name}"))}
    return replace(document, values=values, lines=lines)


def _variables(container: dict[str, Any]) -> list[dict[str, Any]]:
    entries = container.get("env")
    return [e for e in entries if isinstance(e, dict) and "name" in e] if isinstance(entries, list) else []


def _count(value: Any) -> int | None:
    return int(value) if isinstance(value, str) and value.isdecimal() and len(value) < 7 else None


def _devices(
    container: Container, nodes: int, launcher: dict[str, Any], launch: Launch, draft: Draft
) -> int | None:
    """Counts the devices: as the launcher is told, else as accelerate's file says, else by the GPUs."""
    config = launch.config
    script = str([config.values.get("command"), config.values.get("args")])
    written = next((str(launcher.pop(key)) for key in ACCELERATE_FILES if key in launcher), None)
    found = sharding.side_file(written, launch, draft) if written else None
    if written and not found:
        sharding.from_name(written, config, "command", draft)
    of_accelerate = sharding.from_accelerate(found[1] if found else script, config, "command", draft)

    told = [_count(launcher.pop(key, None)) for key in ("num_processes", "np", "n")]
    on_each = [_count(launcher.pop(key, None)) for key in ("nproc_per_node", "num_gpus")]
    on_each += [
        _count(container.call.variables.get("NPROC_PER_NODE")),
        _count(config.values.get("numProcPerNode")),
    ]
    gpus = _gpus(container.values.get("resources") or container.values.get("resourcesPerNode"))
    counts = [*told, *(count and count * nodes for count in on_each), of_accelerate, gpus and gpus * nodes]
    return next(filter(None, counts), None)


def _gpus(resources: Any) -> int | None:
    for block in resources.values() if isinstance(resources, dict) else ():
        for name, amount in block.items() if isinstance(block, dict) else ():
            if name.endswith("/gpu") and (count := _count(amount)):
                return count
    return None


def _settings(options: dict[str, Any], launch: Launch, draft: Draft) -> Document:
    """Returns the tool's YAML file, if it has one, overridden by the options of its command line."""
    container = launch.config
    written = options.pop("config", None)
    document = Document(container.document.file)
    if written:
        found = sharding.side_file(str(written), launch, draft)
        if not found:
            fix = "put it beside the manifest, or add its ConfigMap"
            raise BadInput(container.place("command", f"reads {written}, which was not found; {fix}"))
        document = parse_document(found[1], found[0])
    document.values |= options
    return document
